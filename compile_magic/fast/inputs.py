"""A graph's copies of its tensor arguments, and what a call does to them."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch

from compile_magic.fast.reads import Snapshot
from compile_magic.fast.tensors import memory_id
from compile_magic.fast.watching import Label

OnTensors = Callable[[Sequence[torch.Tensor]], Any]
"""Makes a call with these in place of the tensors among its arguments."""


def _takes_gradient(tensor: torch.Tensor) -> bool:
    return tensor.requires_grad and tensor.is_leaf


class Inputs:
    """Make it before a watched call, and ``note_effects`` after that."""

    def __init__(self, tensors: Sequence[torch.Tensor], state: Snapshot) -> None:
        self.copies: list[torch.Tensor] = []
        self._state_memory = set(map(memory_id, state.tensors))
        self._written_state: set[int] = set()
        self._written: list[int] = []
        """The places of the arguments whose values a call changes."""
        self._leaves_before = [n for n, own in enumerate(tensors) if _takes_gradient(own)]
        self._leaves_after: list[int] = []
        self._given: list[torch.Tensor] = []
        """What the latest call was passed."""
        self._gradients: dict[int, torch.Tensor | None] = {}
        """By place, what the latest call left on the copies that are leaves."""

    def note_effects(self, tensors: Sequence[torch.Tensor], written: Collection[Label]) -> None:
        self._written_state = {memory for kind, memory in written if kind == "state"}
        self._written = [place for kind, place in written if kind == "argument"]
        self._leaves_after = [n for n, own in enumerate(tensors) if _takes_gradient(own)]

    def can_stand_in_for(self, tensors: Sequence[torch.Tensor]) -> bool:
        """Not if a copy would miss a write, or a gradient, that comes by way of another name."""
        memory = list(map(memory_id, tensors))
        for place in self._written:
            if memory.count(memory[place]) > 1 or memory[place] in self._state_memory:
                return False
        if self._leaves_after and len(set(map(id, tensors))) < len(tensors):
            return False
        return self._written_state.isdisjoint(memory)

    def passed_to(self, function: OnTensors) -> Any:
        given = list(self.copies)
        for place in {*self._leaves_before, *self._leaves_after}:  # each call has leaves of its own
            given[place] = given[place].detach().requires_grad_(place in self._leaves_before)
        result, self._given = function(given), given
        self._gradients = {place: given[place].grad for place in self._leaves_after}
        return result

    def place_of(self, value: Any) -> int | None:
        """Which argument a part of the latest call's result is, if it is one."""
        return next((n for n, own in enumerate(self._given) if own is value), None)

    def hand_back(self, tensors: Sequence[torch.Tensor]) -> None:
        """Do to a call's own arguments what it did to the copies."""
        for place in self._written:
            tensors[place].detach().copy_(self.copies[place])
        for place, gradient in self._gradients.items():
            leaf = tensors[place].requires_grad_()
            if gradient is not None:
                leaf.grad = gradient.detach() + (0 if leaf.grad is None else leaf.grad)
