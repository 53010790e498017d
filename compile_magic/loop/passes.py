"""The time that each line of a loop takes, pass by pass."""

from __future__ import annotations

import collections
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from compile_magic.report.model import PartKind

BETWEEN_RUNS = 0
"""Stands for the line of all that happens from one run of the loop to the next."""
_LEAST_SETTLED = 3


@dataclass
class _Stretch:
    lines_s: dict[int, float] = field(default_factory=lambda: collections.defaultdict(float))
    loading_s: dict[int, float] = field(default_factory=lambda: collections.defaultdict(float))
    """By line, the time inside a ``DataLoader``, which is not in ``lines_s``."""

    @property
    def time_s(self) -> float:
        return sum(self.lines_s.values()) + sum(self.loading_s.values())


class Passes:
    """A run of a loop is first seen during a pass, so that pass counts with the gap before it."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock, self._since_s, self._line = clock, clock(), BETWEEN_RUNS
        self._open, self._is_pass = _Stretch(), False
        self._whole: list[_Stretch] = []
        self._gaps: list[_Stretch] = []
        self._first_settled = 0
        self._in_whole_runs = 0
        self.runs = 0
        """How many runs of the loop have ended."""
        self.settled_s = 0.0

    def __len__(self) -> int:
        return len(self._whole)

    @property
    def settled(self) -> int:
        """How many passes were timed since the last one that we disturbed."""
        return max(len(self._whole) - self._first_settled, 0)

    def disturb(self) -> None:
        self._first_settled, self.settled_s = len(self._whole) + 1, 0.0

    def at(self, line: int) -> None:
        now_s = self._clock()
        self._open.lines_s[self._line] += now_s - self._since_s
        self._since_s, self._line = now_s, line

    def loaded(self, time_s: float) -> None:
        self._open.loading_s[self._line] += time_s
        self._since_s += time_s

    def next_pass(self, line: int) -> None:
        self.at(line)
        if self._is_pass:
            self._whole.append(self._open)
            self.settled_s += self._open.time_s if self.settled else 0.0
        elif self.runs > len(self._gaps):
            self._gaps.append(self._open)
        self._open, self._is_pass = _Stretch(), True

    def lose_pass(self) -> None:
        self._is_pass = False

    def end_run(self) -> None:
        self.at(BETWEEN_RUNS)
        self._is_pass, self.runs = False, self.runs + 1
        self._in_whole_runs = self.seen

    def _counted(self) -> list[_Stretch]:
        return self._whole[self._first_settled if self.settled >= _LEAST_SETTLED else 0 :]

    @property
    def counted(self) -> int:
        return len(self._counted())

    @property
    def seen(self) -> int:
        """With those that were seen only in part."""
        return len(self._whole) + self.runs

    def share_with(self, line: int) -> float:
        """The share of the passes that reached a line."""
        return sum(line in stretch.lines_s for stretch in self._counted()) / self.counted

    def mean_s(self, kinds: Mapping[int, PartKind]) -> dict[tuple[PartKind, int], float]:
        """A pass's mean time by kind and line, with its share of the gaps between runs."""
        counted = self._counted()
        found: dict[tuple[PartKind, int], float] = collections.defaultdict(float)
        for stretch in counted:
            for line, time_s in stretch.lines_s.items():
                found[kinds.get(line, "other"), line] += time_s / len(counted)
            for line, time_s in stretch.loading_s.items():
                found["data", line] += time_s / len(counted)
        if self._gaps:
            per_run = self._in_whole_runs / self.runs
            shares: dict[PartKind, Callable[[_Stretch], dict[int, float]]] = {
                "data": lambda stretch: stretch.loading_s,
                "other": lambda stretch: stretch.lines_s,
            }
            for kind, times_s in shares.items():
                gap_s = sum(sum(times_s(gap).values()) for gap in self._gaps) / len(self._gaps)
                pass_s = sum(sum(times_s(one).values()) for one in counted) / len(counted)
                found[kind, BETWEEN_RUNS] = max(gap_s - pass_s, 0.0) / per_run
        return found
