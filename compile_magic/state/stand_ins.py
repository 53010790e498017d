"""What stands in for the user's iterators. The guard records these like the user's objects."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NoReturn

import torch

from compile_magic.errors import StepError
from compile_magic.state.nested import tensors_in

MOST_ITEMS, MOST_BYTES = 1000, 2**30


class StandIn:
    def __iter__(self) -> Any:
        return self


class Tripwire(StandIn):
    """Stands in for an iterator, and raises if the step takes an item from it."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __next__(self) -> NoReturn:
        raise StepError(
            f"The step takes items from the iterator {self._name!r}, so repeating it would use "
            "up your data. Take the item outside and pass it in, as in: "
            f"train_step(next({self._name}))"
        )


class Taken:
    """The items that the plain run took from one iterator."""

    def __init__(self, iterator: Iterator[Any]) -> None:
        self.iterator = iterator
        self.items: list[Any] | None = []
        """The items in order; None once there are too many to keep."""
        self.ran_out, self._bytes = False, 0
        self.is_over = False
        """Whether the cell has ended, so that a stand-in which its code kept notes no more."""

    def add(self, item: Any) -> None:
        self._bytes += sum(tensor.numel() * tensor.element_size() for tensor in tensors_in(item))
        if self.items is None or len(self.items) >= MOST_ITEMS or self._bytes > MOST_BYTES:
            self.items = None
        else:
            self.items.append(item)


class Noting(StandIn):
    """Passes an iterator's items on, and keeps them."""

    def __init__(self, taken: Taken) -> None:
        self._taken = taken

    def __next__(self) -> Any:
        try:
            item = next(self._taken.iterator)
        except StopIteration:
            self._taken.ran_out = True
            raise
        if not self._taken.is_over:
            self._taken.add(item)
        return item

    def __getattr__(self, name: str) -> Any:
        return getattr(self._taken.iterator, name)


class Replaying(StandIn):
    """Gives the same items again. It ends only if the original did."""

    def __init__(self, name: str, items: list[Any], ran_out: bool) -> None:
        self.name = name
        self._items, self._ran_out, self._position = items, ran_out, 0

    def __next__(self) -> Any:
        return _outside_any_graph(self._advance)()

    def _advance(self) -> Any:
        if self._ran_out and self._position >= len(self._items):
            raise StopIteration
        self._position += 1
        return self._items[(self._position - 1) % len(self._items)]


def _outside_any_graph(function: Any) -> Any:
    """Keep a function out of any graph, as Dynamo cannot trace the real iterator either."""
    return torch.compiler.disable(function) if torch.compiler.is_compiling() else function
