"""Pass a number that changes as a tensor, so that a new value needs no new graph."""

from __future__ import annotations

import inspect
from collections.abc import Collection
from typing import Any

import torch

from compile_magic.fast.installing import Function


class Coefficients:
    """The float arguments of a function that may be tensors. Each is one from its first change."""

    def __init__(self, function: Function, names: Collection[str]) -> None:
        parameters = list(inspect.signature(function).parameters) if names else []
        if unknown := [name for name in names if name not in parameters]:
            raise TypeError(f"varying names {unknown[0]!r}, but the parameters are {parameters}.")
        self._keys: list[int | str] = [*names, *map(parameters.index, names)]
        self._first: dict[int | str, float] = {}
        self._changed: set[int | str] = set()

    def give_up(self) -> bool:
        """Leave them as they are from now on. Says whether any was a tensor."""
        if had_tensors := bool(self._changed):
            self._keys, self._changed = [], set()
        return had_tensors

    def put_in(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], device: torch.device | None
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """A call's arguments, with those that have changed as tensors on the ``device``."""
        for key in self._keys:
            value = args[key] if isinstance(key, int) and key < len(args) else kwargs.get(str(key))
            if not isinstance(value, float):
                continue
            if self._first.setdefault(key, value) != value:
                self._changed.add(key)
            if key in self._changed and device is not None:
                tensor = torch.full((), value, device=device)
                if isinstance(key, int):
                    args = (*args[:key], tensor, *args[key + 1 :])
                else:
                    kwargs = {**kwargs, key: tensor}
        return args, kwargs
