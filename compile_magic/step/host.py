"""What a training step keeps on the host: its counters, indexes, schedulers and some optimizers."""

from __future__ import annotations

import ast
import math
from collections.abc import Callable, Iterator

import torch

from compile_magic.state.reach import is_array
from compile_magic.step.cutting import names_in
from compile_magic.step.host_optimizers import HostOptimizers
from compile_magic.step.redefinable import source_of
from compile_magic.step.surroundings import (
    Surroundings,
    called_name,
    variable_of,
    variables_in,
)

_FOR_NUMBERS = id(min), id(max), id(abs), id(int), id(float), id(math)
_FROM_THE_HOST = ("tensor", "as_tensor", "from_numpy", "Tensor", "FloatTensor", "LongTensor")


def is_copy(call: ast.Call) -> bool:
    """Whether it moves a tensor to a device."""
    text = ", ".join(map(ast.unparse, [*call.args, *call.keywords])).lower()
    is_move = called_name(call) == "to" and any(word in text for word in ("dev", "cuda", "gpu"))
    return is_move or called_name(call) == "cuda"


def comes_from_the_host(call: ast.Call) -> bool:
    """Whether it gives a tensor of the host's values."""
    is_constant = all(isinstance(own, ast.Constant) for own in call.args)
    return is_copy(call) or (called_name(call) in _FROM_THE_HOST and not is_constant)


def draws_on_the_host(call: ast.Call) -> bool:
    """Whether it draws Python's or NumPy's random numbers."""
    return "random" in ast.unparse(call.func).split(".")[:2]


def _brings_data(call: ast.Call) -> bool:
    has_device = any(keyword.arg == "device" for keyword in call.keywords)
    draws_rows = called_name(call) in ("randint", "randperm") and not has_device
    return draws_rows or comes_from_the_host(call) or draws_on_the_host(call)


def _calls_in(node: ast.AST) -> Iterator[ast.Call]:
    return (part for part in ast.walk(node) if isinstance(part, ast.Call))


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
        self.around, self._optimizers = around, HostOptimizers(around)
        loops = (node for node in ast.walk(around.code) if isinstance(node, ast.For | ast.While))
        changing = _changing_numbers(part for loop in loops for part in ast.walk(loop))
        nodes = list(ast.walk(around.code))
        changing |= _changing_numbers(node for node in nodes if isinstance(node, ast.AugAssign))
        self._drawn = _changing_numbers(filter(self._may_draw, nodes))
        changing |= {name for name in self._drawn if isinstance(around.values.get(name), float)}
        self.counters = {n for n in changing if isinstance(around.values.get(n), int | float)}
        """The numbers that change from step to step. Each value would need a graph of its own."""
        self._worked_out: set[str] = set()
        """A function's own variables that it sets to such numbers."""
        for node in filter(self.only_works_out_a_number, nodes):
            self._worked_out |= set(names_in([node], ast.Store)).intersection(around.unknown)

    def _calls_a_helper_that(self, does: Callable[[ast.Call], bool], call: ast.Call) -> bool:
        """Whether it calls a function of the user's that has no weights, and makes such a call."""
        tree = source_of(callee := self.around.value(call.func))
        does_so = tree is not None and any(map(does, _calls_in(tree)))
        return does_so and not self.around.has_weights(callee)

    def loads_data(self, call: ast.Call) -> bool:
        """Whether it is of a function such as ``get_batch``, which brings data from the host."""
        is_a_loader = self._calls_a_helper_that(_brings_data, call)
        return is_a_loader and not any(map(self.around.leads_to_weights, call.args))

    def _may_draw(self, node: ast.AST) -> bool:
        """Whether it assigns what comes of the host's random numbers."""
        return isinstance(node, ast.Assign) and any(
            draws_on_the_host(call) or self._calls_a_helper_that(draws_on_the_host, call)
            for call in _calls_in(node)
        )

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
        is_own = name in self._worked_out or (name in self._drawn and name in self.around.unknown)
        return is_own or isinstance(self.around.values.get(name), float)

    def is_array_on_the_host(self, name: str) -> bool:
        value = self.around.values.get(name)
        is_tensor = isinstance(value, torch.Tensor) and value.is_cpu and torch.cuda.is_initialized()
        return is_tensor or is_array(value)

    def is_index_on_the_host(self, variable: ast.expr) -> bool:
        name = variable_of(variable) or ""
        is_list = isinstance(self.around.value(variable), list)
        return is_list or name in self.counters or self.is_array_on_the_host(name)

    def steps_on_the_host(self, call: ast.Call) -> bool:
        """Whether it is a call of a scheduler, or of an optimizer that a graph cannot follow."""
        holders = [getattr(call.func, "value", call), *call.args]
        is_named_so = called_name(call) == "step" and "sched" in ast.unparse(call.func).lower()
        values = map(self.around.value, holders)
        return is_named_so or any(map(self._optimizers.keeps_state, values))
