"""Tell the optimizers that a CUDA graph cannot follow, whose steps must stay outside it."""

from __future__ import annotations

import ast
import functools
from collections.abc import Iterator
from typing import Any

import torch

from compile_magic.fast.graph_optimizers import is_served_optimizer
from compile_magic.step.redefinable import source_of_callee
from compile_magic.step.surroundings import Surroundings, variables_in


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


class HostOptimizers:
    def __init__(self, around: Surroundings) -> None:
        self._around = around

    @functools.cached_property
    def _cycled(self) -> list[Any]:
        """The optimizers whose momentum a scheduler changes at each step."""
        kinds = torch.optim.lr_scheduler.OneCycleLR, torch.optim.lr_scheduler.CyclicLR
        found = (own for own in self._around.values.values() if issubclass(type(own), kinds))
        return [own.optimizer for own in found if own.cycle_momentum]

    @functools.cached_property
    def _set_by_hand(self) -> set[Any]:
        """The settings of optimizers that the code changes, or a function that it calls."""
        callees = (
            self._around.value(call.func)
            for call in ast.walk(self._around.code)
            if isinstance(call, ast.Call)
        )
        trees = map(source_of_callee, callees)
        return {key for tree in (self._around.code, *filter(None, trees)) for key in _set_in(tree)}

    def _is_scheduled(self, optimizer: torch.optim.Optimizer) -> bool:
        schedulers = filter(_is_a_scheduler, self._around.values.values())
        return any(getattr(own, "optimizer", None) is optimizer for own in schedulers)

    def _cannot_be_followed(self, optimizer: torch.optim.Optimizer) -> bool:
        """Another library's goes into a graph as any code does, with its rate as a constant."""
        optimizer = vars(optimizer).get("optimizer", optimizer)  # accelerate wraps it
        changing = self._set_by_hand.intersection(optimizer.defaults)
        if type(optimizer).__module__.startswith("torch."):
            is_steady = changing <= {"lr"} and optimizer not in self._cycled
            return not (is_steady and is_served_optimizer(optimizer))
        return bool(changing) or _counts_on_the_host(optimizer) or self._is_scheduled(optimizer)

    def keeps_state(self, value: Any) -> bool:
        """Whether it is an optimizer, a scheduler or an average whose step needs the host."""
        if isinstance(value, torch.optim.Optimizer):
            return self._cannot_be_followed(value)
        kinds = torch.optim.lr_scheduler.LRScheduler, torch.optim.swa_utils.AveragedModel
        return isinstance(value, kinds)
