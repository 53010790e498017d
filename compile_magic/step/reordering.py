"""Tell whether two of a step's statements may change places. In doubt they may not."""

from __future__ import annotations

import ast
import functools
import types
from collections import deque
from collections.abc import Collection, Iterable, Iterator

import torch

from compile_magic.fast.tensors import can_be_carried
from compile_magic.step.cutting import backward_in
from compile_magic.step.scopes import assigned_by, globals_read_by, globals_set_by
from compile_magic.step.surroundings import (
    ONLY_READING,
    Surroundings,
    called_name,
    identity_of,
    names_of,
    root_of,
    variable_of,
    variables_in,
)

_JUMPS = ast.Break | ast.Continue | ast.Return | ast.Raise | ast.Assert | ast.Yield | ast.Await
_OPAQUE = ast.FunctionDef | ast.ClassDef | ast.Import | ast.ImportFrom | ast.Delete | ast.Try
_OF_AUTOGRAD = ("grad", "backward", "register_hook", "retain_grad", "grad_fn", "requires_grad")
_OF_TENSORS = ("grad", "data", "requires_grad")
_OF_CONTAINERS = ("append", "extend", "insert", "update", "pop", "clear", "setdefault")
_OF_THE_MOMENT = ("time", "datetime", "timeit", "torch.cuda", "torch.profiler", "torch.random")
"""The modules whose functions mean something else at another point of the step."""


class Effects:
    """What one statement reads and changes. ``own`` are the variables that the step has made."""

    def __init__(self, statement: ast.stmt, own: Collection[str], around: Surroundings) -> None:
        self._statement, self._own, self._around = statement, set(own), around
        self._parts = list(ast.walk(statement))
        self._calls = [part for part in self._parts if isinstance(part, ast.Call)]
        self._variables = list(variables_in(statement))
        stored = [own for own in self._variables if _is_stored(own)]
        self.assigns = {n for n in names_of(stored) if "." in n} | set(assigned_by([statement]))
        self.changes = names_of(self._changed())
        """The variables whose values it may change in place."""
        self.reads = names_of(own for own in self._variables if own not in stored) | self.changes

    def _changed(self) -> Iterator[ast.expr]:
        for part in self._parts:
            if isinstance(part, ast.AugAssign):
                yield root_of(part.target)
            elif isinstance(part, ast.Attribute | ast.Subscript) and not variable_of(part):
                yield from [root_of(part)] if isinstance(part.ctx, ast.Store) else ()
            elif isinstance(part, ast.Call) and self._may_change_its_owner(part):
                yield root_of(part.func)

    def _may_change_its_owner(self, call: ast.Call) -> bool:
        owner = root_of(call.func)
        value = self._around.value(owner)
        if owner is call.func or isinstance(value, types.ModuleType | torch.nn.Module):
            return False
        name = called_name(call)
        if variable_of(owner) in self._own:
            return name.endswith("_") or name in _OF_CONTAINERS
        return name.endswith("_") or not (hasattr(torch.Tensor, name) or name in ONLY_READING)

    @functools.cached_property
    def _open_calls(self) -> list[ast.Call]:
        """Those of models and functions, which may change whatever they can reach."""
        return [call for call in self._calls if not self._around.keeps_its_arguments(call)]

    @functools.cached_property
    def _reached_by_callees(self) -> list[object]:
        callees = (self._around.value(call.func) for call in self._open_calls)
        return [found for callee in callees for found in self._around.reached_from(callee)]

    @functools.cached_property
    def _assigned_unseen(self) -> set[str]:
        return globals_set_by(self._reached_by_callees)

    def may_change(self, variable: ast.expr) -> bool:
        """Whether it may, itself or by way of a callee, as a model's hook fills a dict."""
        if variable_of(variable) in self._around.with_views(self.changes) | self._assigned_unseen:
            return True
        reached = self._around.reached_from(self._around.value(variable))
        return bool(_containers_among(reached) & _containers_among(self._reached_by_callees))

    @functools.cached_property
    def _lent(self) -> set[str]:
        """The variables that it passes to code which may change them in place."""
        if backward_in(self._statement):
            return set()
        given = (own for call in self._open_calls for own in (*call.args, *call.keywords))
        parts = (part for own in given for part in _parts_of(own) if not self._is_a_setting(part))
        return self._around.with_views(names_of(map(root_of, parts)))

    def _is_a_setting(self, node: ast.expr) -> bool:
        """Such as ``args.max_norm``: a number, by way of which nothing can be changed."""
        root = root_of(node)
        is_known = self._around.is_known(root) and variable_of(root) not in self._own
        return is_known and type(self._around.value(node)) in (bool, int, float, str)

    @functools.cached_property
    def _open_containers(self) -> set[int]:
        """The ids of those that its callees can reach, or are passed."""
        given = (self._around.values.get(name) for name in self._lent - self._own)
        reached = (found for value in given for found in self._around.reached_from(value))
        return _containers_among([*self._reached_by_callees, *reached])

    @functools.cached_property
    def _read_for_values(self) -> set[str]:
        return names_of(variables_in(self._statement, for_sizes=False))

    def _outside(self) -> list[ast.expr]:
        """The uses of variables that neither the step nor this statement has made."""
        bound = {own.arg for own in self._parts if isinstance(own, ast.arg)}
        bound |= names_of(self._variables) - self.reads
        loops = (own for own in self._parts if isinstance(own, ast.comprehension | ast.For))
        bound |= names_of(part for loop in loops for part in ast.walk(loop.target))
        return [own for own in self._variables if variable_of(own) not in self._own | bound]

    def _may_be_state(self, variable: ast.expr) -> bool:
        """For one whose value is not known: whether it is used as no tensor could be."""
        name = variable_of(variable)
        for node in ast.walk(self._around.code):
            if isinstance(node, ast.Call) and variable_of(node.func) == name:
                return True
            if isinstance(node, ast.Attribute) and variable_of(node.value) == name:
                if node.attr in _OF_AUTOGRAD or not hasattr(torch.Tensor, node.attr):
                    return True
        return self._around.leads_to_weights(variable)

    def _is_of_the_moment(self, call: ast.Call) -> bool:
        callee, owner = self._around.value(call.func), self._around.value(root_of(call.func))
        homes = getattr(callee, "__module__", None), getattr(owner, "__name__", None)
        is_setting = owner is torch and any(
            isinstance(part, ast.Expr) and part.value is call for part in self._parts
        )
        return is_setting or any(home in _OF_THE_MOMENT for home in homes)

    @property
    def _uses_autograd(self) -> bool:
        return any(getattr(own, "attr", None) in _OF_AUTOGRAD for own in self._parts)

    @functools.cached_property
    def is_fixed(self) -> bool:
        """Whether it may leave the step, or has to do with the weights, autograd or the clock."""
        if self._uses_autograd or any(isinstance(own, _JUMPS | _OPAQUE) for own in self._parts):
            return True
        around = self._around
        return any(map(self._is_of_the_moment, self._calls)) or any(
            around.leads_to_weights(own) if around.is_known(own) else self._may_be_state(own)
            for own in self._outside()
        )

    @functools.cached_property
    def _reached(self) -> list[object]:
        values = map(self._around.value, self._outside())
        return [found for value in values for found in self._around.reached_from(value)]

    @functools.cached_property
    def _read_unseen(self) -> set[str]:
        """The globals that the functions which it calls read."""
        return globals_read_by(self._reached)

    def _changes_what_is_reached_by(self, other: Effects) -> bool:
        changed = [self._around.value(own) for own in self._changed()]
        changed += [self._around.values.get("self") for name in self.assigns if "." in name]
        is_shared = not {*map(identity_of, changed)}.isdisjoint(map(identity_of, other._reached))
        return is_shared or not self.assigns.isdisjoint(other._read_unseen)

    def _writes_to_a_tensor_of(self, other: Effects) -> bool:
        changed = filter(torch.is_tensor, map(self._around.value, self._changed()))
        return not {*map(identity_of, changed)}.isdisjoint(map(identity_of, other._reached))

    def _is_disturbed_by(self, other: Effects) -> bool:
        is_changed = self._around.with_views(other.changes) & self._read_for_values
        return bool(
            is_changed
            or other.assigns & (self.assigns | self._read_unseen)
            or other._assigned_unseen & (self.reads | self.assigns | self._read_unseen)
            or other._open_containers & _containers_among(self._reached)
        )

    def passes(self, work: Effects, *, is_earlier: bool) -> bool:
        """Whether this line for the host may go to the other side of some ``work`` for the device.

        Work may assign what an earlier line reads: the caller keeps that under another name.
        """
        if _clears_gradients(self._statement) and not is_earlier:
            return not (work._uses_autograd or any(map(work._may_train, work._calls)))
        if self._is_disturbed_by(work) or work._is_disturbed_by(self) or self.assigns & work.reads:
            return False
        if (not is_earlier and work.assigns & self.reads) or work._lent & self._read_for_values:
            return False
        is_entangled = self._changes_what_is_reached_by(work) or work._writes_to_a_tensor_of(self)
        return not (self.is_fixed or is_entangled)

    def unsettles(self, work: Effects) -> bool:
        """Whether it gives a new value to a global or an attribute that some ``work`` reads.

        What the work names itself can be passed to a graph, but not what its functions read, unless
        that is a tensor, which the graph carries.
        """
        if not isinstance(line := self._statement, ast.Assign | ast.AugAssign):
            return False
        if isinstance(line, ast.Assign) and isinstance(line.value, ast.Constant):
            return False
        set_here = [own for own in self._parts if isinstance(own, ast.expr) and _is_stored(own)]
        if all(map(can_be_carried, map(self._around.value, set_here))):
            return False
        functions = (own for own in work._reached if isinstance(own, types.FunctionType))
        read = {name for own in functions for name in own.__code__.co_names}
        read |= {own.attr for own in work._parts if isinstance(own, ast.Attribute)}
        is_named = any(getattr(own, "attr", None) in read - set(_OF_TENSORS) for own in set_here)
        is_global = not self.assigns.difference(self._around.unknown).isdisjoint(work._read_unseen)
        return is_global or (is_named and self._changes_what_is_reached_by(work))

    def _may_train(self, call: ast.Call) -> bool:
        """Whether a call is more than a forward pass, or might be."""
        is_forward = isinstance(self._around.value(call.func), torch.nn.Module)
        return called_name(call) == "step" or not (
            is_forward or self._around.keeps_its_arguments(call)
        )


def _is_stored(node: ast.AST) -> bool:
    return isinstance(getattr(node, "ctx", None), ast.Store)


def _containers_among(values: Iterable[object]) -> set[int]:
    """Their ids. An object's attributes count as a dict."""
    return {id(own) for own in values if issubclass(type(own), dict | list | set | deque)}


def _parts_of(argument: ast.AST) -> Iterator[ast.expr]:
    """The values that an argument passes."""
    if isinstance(argument, ast.keyword | ast.Starred | ast.Tuple | ast.List | ast.Dict):
        for part in ast.iter_child_nodes(argument):
            yield from _parts_of(part)
    elif isinstance(argument, ast.expr):
        yield argument


def _clears_gradients(statement: ast.stmt) -> bool:
    call = statement.value if isinstance(statement, ast.Expr) else None
    return isinstance(call, ast.Call) and called_name(call) == "zero_grad"
