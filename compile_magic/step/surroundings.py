"""What is known of the code around a step's lines, and of its variables, without running any."""

from __future__ import annotations

import ast
import builtins
import functools
import inspect
import types
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from compile_magic.fast.tensors import is_dense_tensor, memory_id
from compile_magic.state.reach import reachable
from compile_magic.step.source import Source

_SIZES = ("shape", "size", "ndim", "dim", "numel", "dtype", "device")
ONLY_READING = ("items", "keys", "values", "get", "format", "entropy", "log_prob", "sample")
"""Methods of dicts, strings and distributions that change nothing."""


def value_of(node: ast.expr, variables: Mapping[str, Any]) -> Any:
    """What a dotted name leads to, if that can be told without running the user's code."""
    if isinstance(node, ast.Name):
        return variables.get(node.id, vars(builtins).get(node.id))
    if not isinstance(node, ast.Attribute) or (owner := value_of(node.value, variables)) is None:
        return None
    held = inspect.getattr_static(owner, node.attr, None)
    if held is None and isinstance(owner, torch.nn.Module):
        return {**owner._modules, **owner._parameters, **owner._buffers}.get(node.attr)
    return held.__get__(owner) if inspect.isfunction(held) and not inspect.ismodule(owner) else held


def called_name(call: ast.Call) -> str:
    """The last name in what is called: ``step`` for both ``step()`` and ``optimizer.step()``."""
    return getattr(call.func, "attr", None) or getattr(call.func, "id", "")


def variable_of(node: ast.AST) -> str | None:
    """The name of a variable. An attribute of ``self`` counts as one."""
    if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) == "self":
        return f"self.{node.attr}"
    return node.id if isinstance(node, ast.Name) else None


def root_of(node: ast.expr) -> ast.expr:
    """What a chain of attributes, items and calls starts from: ``h`` in ``h[0].data.add_(1)``."""
    while not variable_of(node) and isinstance(node, ast.Attribute | ast.Subscript | ast.Call):
        node = node.func if isinstance(node, ast.Call) else node.value
    return node


def variables_in(node: ast.AST, *, for_sizes: bool = True) -> Iterator[ast.expr]:
    """Each use of one. Without ``for_sizes``, not those that only ask for a size or a dtype."""
    is_length = isinstance(node, ast.Call) and called_name(node) == "len"
    if not for_sizes and (is_length or getattr(node, "attr", None) in _SIZES):
        return
    if isinstance(node, ast.expr) and variable_of(node):
        yield node
    else:
        for child in ast.iter_child_nodes(node):
            yield from variables_in(child, for_sizes=for_sizes)


def names_of(variables: Iterable[ast.AST]) -> set[str]:
    return set(filter(None, map(variable_of, variables)))


def identity_of(value: Any) -> int:
    """The same for tensors that share their memory."""
    return memory_id(value) if is_dense_tensor(value) else id(value)


def _is_trained(value: Any) -> bool:
    if isinstance(value, torch.nn.Module):
        return bool(value._parameters)
    is_weight = isinstance(value, torch.Tensor) and value.requires_grad and value.is_leaf
    return is_weight or isinstance(value, torch.amp.GradScaler)


@dataclass(frozen=True, kw_only=True)
class Surroundings:
    code: ast.AST
    """The cell, script or function that holds the lines, as it is typed."""
    source: Source
    """The text of the step's lines."""
    values: Mapping[str, Any]
    step_reads: Sequence[Any]
    """The values and functions that a repeat of the step starts from."""
    unknown: Collection[str] = ()
    """A function's own variables. A value under such a name is only a global's, and so a hint."""
    taken: Collection[str] = ()
    """The names that new code cannot have."""
    recorded_lines: Collection[int] = ()
    """The lines that a repeat does not run as they are typed."""
    untimed_lines: Collection[int] = ()
    """The lines that the user's code runs, and a repeat does not."""

    def value(self, node: ast.expr) -> Any:
        return value_of(node, self.values)

    def is_known(self, variable: ast.expr) -> bool:
        name = (variable_of(variable) or "").partition(".")[0]
        return name not in self.unknown and (name in self.values or hasattr(builtins, name))

    @functools.cached_property
    def _reached(self) -> dict[int, tuple[Any, list[Any]]]:
        return {}

    def reached_from(self, value: Any) -> list[Any]:
        if id(value) not in self._reached:
            found = [] if isinstance(value, types.ModuleType) else reachable([value])
            self._reached[id(value)] = value, found
        return self._reached[id(value)][1]

    @functools.cached_property
    def _held_by_models(self) -> set[int]:
        """The memory of their weights and buffers, and that of their optimizers."""
        reached = (found for own in self.step_reads for found in self.reached_from(own))
        holders = [o for o in reached if isinstance(o, torch.nn.Module | torch.optim.Optimizer)]
        found = reachable(holders, skip=lambda own: isinstance(own, types.FunctionType | type))
        return {identity_of(own) for own in found if isinstance(own, torch.Tensor)}

    def leads_to_weights(self, node: ast.expr) -> bool:
        """Whether a dotted name leads to anything that a training step changes, or a view of it."""
        return self.has_weights(self.value(node))

    def has_weights(self, value: Any) -> bool:
        reached = self.reached_from(value)
        tensors = (identity_of(own) for own in reached if isinstance(own, torch.Tensor))
        return any(map(_is_trained, reached)) or any(own in self._held_by_models for own in tensors)

    @functools.cached_property
    def _sharing(self) -> dict[str, set[str]]:
        groups: dict[str, set[str]] = {}
        for node in (own for own in ast.walk(self.code) if isinstance(own, ast.Assign)):
            root = root_of(node.value)
            if not (callable(value := self.value(root)) or isinstance(value, types.ModuleType)):
                names = names_of([root, *(v for own in node.targets for v in variables_in(own))])
                group = names.union(*(groups.get(name, ()) for name in names))
                groups |= dict.fromkeys(group, group)
        return groups

    def with_views(self, names: Collection[str]) -> set[str]:
        """With the variables that may share their memory, as after ``flat = out.view(-1)``."""
        return set(names).union(*(self._sharing.get(name, ()) for name in names))

    def keeps_its_arguments(self, call: ast.Call) -> bool:
        """Whether it is sure to: it is one of torch's own, or Python's, and not in place."""
        name, callee = called_name(call), self.value(call.func)
        if name.endswith("_") or any(own.arg in ("inplace", "out") for own in call.keywords):
            return False
        if isinstance(callee, torch.nn.Module):
            return type(callee).__module__ == torch.nn.MSELoss.__module__
        is_native_method = callee is None or hasattr(callee, "__objclass__")
        if isinstance(call.func, ast.Attribute) and is_native_method:  # or one of a new value
            return hasattr(torch.Tensor, name) or name in ONLY_READING
        package = str(getattr(callee, "__module__", None)).partition(".")[0]
        return package in ("torch", "builtins", "math")
