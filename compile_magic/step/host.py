"""What a training step keeps on the host: its counters, indexes, schedulers and some optimizers."""

from __future__ import annotations

import ast
import functools
import math
from collections.abc import Iterator
from typing import Any

import torch

from compile_magic.fast.graph_optimizers import is_served_optimizer
from compile_magic.state.reach import is_array
from compile_magic.step.cutting import names_in
from compile_magic.step.surroundings import (
    Surroundings,
    called_name,
    variable_of,
    variables_in,
)

_FOR_NUMBERS = id(min), id(max), id(abs), id(int), id(float), id(math)


def _changing_numbers(nodes: Iterator[ast.AST]) -> set[str]:
    """What some code sets to more than a constant or a tensor's size."""
    found = set()
    for node in nodes:
        if isinstance(node, ast.For | ast.AugAssign):
            found.update(names_in([node.target], ast.Store))
        elif isinstance(node, ast.Assign) and any(variables_in(node.value, for_sizes=False)):
            found.update(names_in(node.targets, ast.Store))
    return found


class Host:
    def __init__(self, around: Surroundings) -> None:
        self.around = around
        loops = (node for node in ast.walk(around.code) if isinstance(node, ast.For | ast.While))
        changing = _changing_numbers(part for loop in loops for part in ast.walk(loop))
        self.counters = {n for n in changing if isinstance(around.values.get(n), int | float)}
        """The numbers that a loop changes. Each new value would need a graph of its own."""
        self._worked_out: set[str] = set()
        """A function's own variables that it sets to such numbers."""
        for node in filter(self.only_works_out_a_number, ast.walk(around.code)):
            self._worked_out |= set(names_in([node], ast.Store)).intersection(around.unknown)

    def _is_number(self, variable: ast.expr) -> bool:
        is_known = type(self.around.value(variable)) in (int, float)
        return is_known or variable_of(variable) in self._worked_out

    def is_only_numbers(self, node: ast.AST) -> bool:
        """Whether it reads nothing else, as ``min(1.0, step / 100)`` and ``x.size(0)`` do."""
        others = (own for own in variables_in(node, for_sizes=False) if not self._is_number(own))
        return all(id(self.around.value(own)) in _FOR_NUMBERS for own in others)

    def only_works_out_a_number(self, node: ast.AST) -> bool:
        value = node.value if isinstance(node, ast.Assign) else None
        return bool(value and any(variables_in(value)) and self.is_only_numbers(value))

    def is_coefficient(self, name: str) -> bool:
        """Whether a variable holds a float, as far as can be told."""
        return isinstance(self.around.values.get(name), float) or name in self._worked_out

    def is_array_on_the_host(self, name: str) -> bool:
        value = self.around.values.get(name)
        is_tensor = isinstance(value, torch.Tensor) and value.is_cpu and torch.cuda.is_initialized()
        return is_tensor or is_array(value)

    @functools.cached_property
    def _cycled(self) -> list[Any]:
        """The optimizers whose momentum a scheduler changes at each step."""
        kinds = torch.optim.lr_scheduler.OneCycleLR, torch.optim.lr_scheduler.CyclicLR
        found = (own for own in self.around.values.values() if issubclass(type(own), kinds))
        return [own.optimizer for own in found if own.cycle_momentum]

    def _keeps_state_on_the_host(self, value: Any) -> bool:
        if isinstance(value, torch.optim.Optimizer):
            is_torchs = type(value).__module__.startswith("torch.")
            return value in self._cycled or (is_torchs and not is_served_optimizer(value))
        kinds = torch.optim.lr_scheduler.LRScheduler, torch.optim.swa_utils.AveragedModel
        return isinstance(value, kinds)

    def is_index_on_the_host(self, variable: ast.expr) -> bool:
        name = variable_of(variable) or ""
        is_list = isinstance(self.around.value(variable), list)
        return is_list or name in self.counters or self.is_array_on_the_host(name)

    def steps_on_the_host(self, call: ast.Call) -> bool:
        """Whether it is a call of a scheduler, or of an optimizer that a graph cannot follow."""
        holders = [getattr(call.func, "value", call), *call.args]
        is_named_so = called_name(call) == "step" and "sched" in ast.unparse(call.func).lower()
        values = map(self.around.value, holders)
        return is_named_so or any(map(self._keeps_state_on_the_host, values))
