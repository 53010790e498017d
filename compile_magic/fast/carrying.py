"""Carry a tensor that is new at each call, but lies in an attribute or a global, through a graph.

A hidden state, a running mean that is assigned anew and a stored attention map are such. Each is
copied in as an argument is, and copied out as a result is.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from compile_magic.fast.arguments import Arguments, Passing
from compile_magic.fast.installing import MISSING, Function, holding, put
from compile_magic.fast.reads import Slot, Snapshot
from compile_magic.fast.tensors import can_be_carried, parts_of

_CALLS_FOR_A_GRAPH = 8
"""State that is replaced again within this many calls would never be replayed."""


class Replaced:
    """Learns which of a function's tensors are replaced so often that they must be carried."""

    def __init__(self, device_type: str) -> None:
        self._device_type = device_type
        self.to_carry: set[str] = set()
        """Their paths."""
        self._latest: dict[str, int] = {}
        """By path, the number of the last call before which one was replaced."""

    def _is_like(self, old: Any, new: Any) -> bool:
        """One that grows, as a cache does, would need a graph for each size."""
        if not (can_be_carried(old) and can_be_carried(new)):
            return False
        shapes = [[part.shape for part in parts_of(own)] for own in (old, new)]
        is_on_device = all(part.device.type == self._device_type for part in parts_of(new))
        return shapes[0] == shapes[1] and is_on_device

    def _between(self, before: Snapshot, after: Snapshot) -> set[str]:
        found = set()
        for path in before.slots.keys() & after.slots.keys() - self.to_carry:
            (old_table, old), (table, new) = before.slots[path], after.slots[path]
            if table is old_table and new is not old and self._is_like(old, new):
                found.add(path)
        return found

    def by_a_call(self, before: Snapshot, after: Snapshot) -> bool:
        """Compare the state before a call with that after it. Says whether more is now carried."""
        self.to_carry |= (paths := self._between(before, after))
        return bool(paths)

    def before_call(self, number: int, before: Snapshot, after: Snapshot) -> bool:
        """The same, for what was replaced between two calls."""
        paths = self._between(before, after)
        known = paths & self._latest.keys()
        often = {path for path in known if number - self._latest[path] <= _CALLS_FOR_A_GRAPH}
        self._latest |= dict.fromkeys(paths, number)
        self.to_carry |= often
        return bool(often)


def _without_history(value: Any) -> Any:
    """Its backward pass is over, and a graph takes no argument that has had one."""
    if type(value) is tuple:
        return tuple(map(_without_history, value))
    return value if value.grad_fn is None else value.detach()


class CarryingArguments(Arguments):
    """A call's arguments, after the values of some ``slots``.

    A call with these gives its result along with the slots' new values, for ``stored``.
    """

    def __init__(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], passing: Passing, slots: list[Slot]
    ) -> None:
        self._slots = slots
        self._values = [_without_history(table[name]) for table, name in slots]
        super().__init__((self._values, *args), kwargs, passing)

    def _call(self, function: Function, values: list[Any], /, *args: Any, **kwargs: Any) -> Any:
        with holding((*slot, value) for slot, value in zip(self._slots, values, strict=True)):
            result = function(*args, **kwargs)
            return result, [table.get(name, MISSING) for table, name in self._slots]

    def passed_to(self, function: Function, tensors: Sequence[torch.Tensor] | None = None) -> Any:
        return super().passed_to(functools.partial(self._call, function), tensors)

    def stored(self, call: Callable[[], Any]) -> Any:
        """Make a call, put the new values in their slots, and give the function's own result."""
        result, values = call()
        for slot, old, new in zip(self._slots, self._values, values, strict=True):
            was, now = parts_of(old), parts_of(new)
            if (
                type(new) is not type(old)
                or len(was) != len(now)
                or any(map(operator.is_not, was, now))
            ):
                put(*slot, new)
        return result
