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


def _draws_rows(call: ast.Call) -> bool:
    """Whether it draws indexes with torch, and names no device for them."""
    has_device = any(keyword.arg == "device" for keyword in call.keywords)
    return called_name(call) in ("randint", "randperm") and not has_device


def _calls_in(node: ast.AST) -> Iterator[ast.Call]:
    return (part for part in ast.walk(node) if isinstance(part, ast.Call))


def _counts_on_the_host(optimizer: torch.optim.Optimizer) -> bool:
    weights = (weight for group in optimizer.param_groups for weight in group["params"])
    devices = {weight.device for weight in weights}
    states = (own for own in optimizer.state.values() if isinstance(own, dict))
    counts = [group.get("step") for group in optimizer.param_groups]
    return any(
        own.device not in devices if isinstance(own, torch.Tensor) else isinstance(own, int | float)
        for own in (*counts, *(value for state in states for value in state.values()))
    )


def _is_over_groups(node: ast.AST) -> bool:
    """Whether it is a loop over an optimizer's parameter groups, or assigns with them at hand."""
    head = node.iter if isinstance(node, ast.For) else node
    is_of_the_kind = isinstance(node, ast.For | ast.Assign | ast.AugAssign)
    return is_of_the_kind and any(getattr(n, "attr", "") == "param_groups" for n in ast.walk(head))


def _set_in(code: ast.AST) -> Iterator[Any]:
    """The keys of parameter groups to which it assigns more than a constant."""
    for line in (own for node in filter(_is_over_groups, ast.walk(code)) for own in ast.walk(node)):
        is_worked_out = isinstance(line, ast.Assign) and any(variables_in(line.value))
        if is_worked_out or isinstance(line, ast.AugAssign):
            items = (own for own in ast.walk(line) if isinstance(own, ast.Subscript))
            stored = (own.slice for own in items if isinstance(own.ctx, ast.Store))
            yield from (key.value for key in stored if isinstance(key, ast.Constant))


def _is_a_scheduler(value: Any) -> bool:
    return any(kind.__name__.endswith("Scheduler") for kind in type(value).__mro__)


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

    def _calls_made_by(self, call: ast.Call) -> list[ast.Call]:
        """Those in the function that it calls, if that is the user's and has no weights."""
        tree = source_of(callee := self.around.value(call.func))
        return list(_calls_in(tree)) if tree and not self.around.has_weights(callee) else []

    def loads_data(self, call: ast.Call) -> bool:
        """Whether it is of a function such as ``get_batch``, which brings data from the host."""
        if any(map(self.around.leads_to_weights, call.args)):
            return False
        inner = self._calls_made_by(call)
        return any(
            comes_from_the_host(own) or draws_on_the_host(own) or _draws_rows(own) for own in inner
        )

    def _may_draw(self, node: ast.AST) -> bool:
        """Whether it assigns what comes of the host's random numbers."""
        calls = list(_calls_in(node)) if isinstance(node, ast.Assign) else []
        inner = (own for call in calls for own in self._calls_made_by(call))
        return any(map(draws_on_the_host, (*calls, *inner)))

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

    @functools.cached_property
    def _cycled(self) -> list[Any]:
        """The optimizers whose momentum a scheduler changes at each step."""
        kinds = torch.optim.lr_scheduler.OneCycleLR, torch.optim.lr_scheduler.CyclicLR
        found = (own for own in self.around.values.values() if issubclass(type(own), kinds))
        return [own.optimizer for own in found if own.cycle_momentum]

    @functools.cached_property
    def _set_by_hand(self) -> set[Any]:
        """The settings of optimizers that the code changes, or a function that it calls."""
        callees = (self.around.value(call.func) for call in _calls_in(self.around.code))
        trees = (source_of(getattr(callee, "__func__", callee)) for callee in callees)
        return {key for tree in (self.around.code, *filter(None, trees)) for key in _set_in(tree)}

    def _is_scheduled(self, optimizer: torch.optim.Optimizer) -> bool:
        schedulers = filter(_is_a_scheduler, self.around.values.values())
        return any(getattr(own, "optimizer", None) is optimizer for own in schedulers)

    def _cannot_be_followed(self, optimizer: torch.optim.Optimizer) -> bool:
        """Another library's goes into a graph as any code does, with its rate as a constant."""
        optimizer = vars(optimizer).get("optimizer", optimizer)  # accelerate wraps it
        changing = self._set_by_hand.intersection(optimizer.defaults)
        if type(optimizer).__module__.startswith("torch."):
            is_steady = changing <= {"lr"} and optimizer not in self._cycled
            return not (is_steady and is_served_optimizer(optimizer))
        return bool(changing) or _counts_on_the_host(optimizer) or self._is_scheduled(optimizer)

    def _keeps_state_on_the_host(self, value: Any) -> bool:
        if isinstance(value, torch.optim.Optimizer):
            return self._cannot_be_followed(value)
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
