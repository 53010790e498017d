"""Choose which of a step's calls to check: all while that costs little, and then a spread."""

from __future__ import annotations

import collections
import contextlib
import time
from collections.abc import Collection, Iterator
from typing import Any

import torch

from compile_magic.runtime.ranks import Ranks
from compile_magic.state.nested import tensors_in

SPARE_S = 2.5
"""What checking the first step's calls may take, beyond what the step itself does."""
_MOST_NEW_SHAPES = 6
CallNumber = tuple[str, int]
"""A target's name, and which of its calls in a step is meant, from 1."""


def _is_in_spread(number: int, step: int) -> bool:
    """Whether a call is always checked: 1 to 4 and powers of two, or in a later step 1 and 2."""
    return number <= 2 if step > 1 else number <= 4 or not number & (number - 1)


def _shapes(args: Any, kwargs: dict[str, Any]) -> tuple[Any, ...]:
    found = tensors_in([*args, *kwargs.values()])
    return torch.is_grad_enabled(), *((t.dtype, t.is_nested or t.shape) for t in found)


class Sampler:
    """Picks calls to check, numbered from 1 per target and step. ``needed`` are always picked."""

    def __init__(
        self,
        ranks: Ranks,
        spare_s: float = SPARE_S,
        needed: Collection[int] = (),
        only: CallNumber | None = None,
    ) -> None:
        self._ranks, self._spare_s, self._needed, self._only = ranks, spare_s, needed, only
        self.numbers: collections.Counter[str] = collections.Counter()
        self._shapes: set[tuple[Any, ...]] = set()
        self._new_shapes = self._step = 0
        self._start_s: float | None = None
        self._checking_s = 0.0
        self.made = self.chosen = 0
        """How many calls the first step made, and how many of them were chosen."""

    def next_step(self) -> None:
        self._step += 1
        self.numbers.clear()

    @contextlib.contextmanager
    def checking(self) -> Iterator[None]:
        start_s = time.perf_counter()
        try:
            yield
        finally:
            self._checking_s += time.perf_counter() - start_s

    def start_counting(self) -> None:
        """Start the clock after the first call is judged, as it pays for what others reuse."""
        if self._start_s is None:
            self._start_s, self._checking_s = time.perf_counter(), 0.0

    def _has_time(self) -> bool:
        """Whether checking has used less than the spare time plus half the step's own time."""
        if self._step > 1 or not self._spare_s:
            return False
        if self._start_s is None:
            return True
        own_s = time.perf_counter() - self._start_s - self._checking_s
        return self._checking_s < self._spare_s + own_s / 2

    @property
    def is_leading_up(self) -> bool:
        """Whether the only call that is to be checked has yet to come."""
        return self._only is not None and self.numbers[self._only[0]] < self._only[1]

    def chooses(self, target: str, args: Any, kwargs: dict[str, Any], *, is_crowded: bool) -> bool:
        """Whether to check this call. ``is_crowded`` means there is room only for the spread."""
        self.numbers[target] += 1
        if self._only is not None:
            return (target, self.numbers[target]) == self._only
        number, shapes = self.numbers[target], (target, *_shapes(args, kwargs))
        is_due = _is_in_spread(number, self._step) or (self._step == 1 and number in self._needed)
        is_due = is_due or (not is_crowded and self._has_time())
        is_new = shapes not in self._shapes and self._new_shapes < _MOST_NEW_SHAPES
        if chosen := self._ranks.any(is_due or is_new):
            self._new_shapes += not is_due
            self._shapes.add(shapes)
        if self._step == 1:
            self.made, self.chosen = self.made + 1, self.chosen + chosen
        return chosen
