"""How the processes of a distributed run agree. In a single process each answer is one's own."""

from __future__ import annotations

from typing import TypeVar

T = TypeVar("T")


class Ranks:
    """A run in one process. ``integrations.distributed.Peers`` overrides ``gather`` for several."""

    rank = 0
    size = 1

    def gather(self, value: T) -> list[T]:
        """Every rank's value, in rank order. All ranks must call this at the same points."""
        return [value]

    def leave_unless_all_fail(self, error: BaseException) -> None:
        """After an error that need not end a run, end it unless every rank has met an error too."""

    def align(self) -> None:
        """Wait for the others, so that no rank's sample holds another's reset."""
        self.gather(None)

    def any(self, flag: bool) -> bool:
        return any(self.gather(flag))

    def most(self, value: float) -> float:
        return max(self.gather(value))

    def first(self, value: T) -> T:
        """Rank 0's value."""
        return self.gather(value)[0]
