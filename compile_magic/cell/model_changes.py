"""Notice which of a model's attributes a line changes, as a reset of its hidden state does."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

from compile_magic.fast.tensors import parts_of

Attribute = tuple[int, str]
"""A module's id, and a name."""
_WATCHED_TURNS = 3
"""At the first, there may be nothing to reset yet."""


def _is_a_whole_module(value: Any) -> bool:
    """One whose class forgot ``super().__init__()`` must fail in the user's own line."""
    return issubclass(type(value), torch.nn.Module) and "_modules" in vars(value)


def _has_history(value: Any) -> bool:
    return any(type(part) is torch.Tensor and part.grad_fn is not None for part in parts_of(value))


def _attributes_of(models: list[torch.nn.Module]) -> dict[Attribute, tuple[Any, bool]]:
    modules = (module for model in models for module in model.modules())
    return {
        (id(module), name): (value, _has_history(value))
        for module in modules
        for name, value in (*vars(module).items(), *module._buffers.items())
    }


class ModelChanges:
    """What one statement does to the models among the ``values`` that it reads."""

    def __init__(self, values: Iterable[Any]) -> None:
        self._models = [own for own in values if _is_a_whole_module(own)]
        self.changed: set[Attribute] = set()
        self.with_history: set[Attribute] = set()
        """Those of them in which it leaves a part of a backward pass."""
        self.cuts_in_place = False
        """Whether it drops a tensor's history with ``detach_``, which nothing can put back."""
        self.moves_a_float = False
        """Whether it gives another value to one, as it would to a temperature that it anneals."""
        self._turns = 0
        self._before: dict[Attribute, tuple[Any, bool]] | None = None

    def begin(self) -> None:
        """Call it before each of the statement's turns, and ``end`` after."""
        self._turns += 1
        if self._models and self._turns <= _WATCHED_TURNS:
            self._before = _attributes_of(self._models)

    def end(self) -> None:
        if (before := self._before) is None:
            return
        self._before = None
        for key, (value, has_history) in _attributes_of(self._models).items():
            is_replaced = key not in before or before[key][0] is not value
            if is_replaced or before[key][1] != has_history:
                self.cuts_in_place |= not (is_replaced or has_history)
                self.changed.add(key)
                old = before[key][0] if key in before else None
                self.moves_a_float |= type(old) is type(value) is float and old != value
                self.with_history.update([key] if has_history else [])
