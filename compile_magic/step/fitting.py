"""Tell whether a statement, as it is typed, can be in a CUDA graph, and what it must be passed."""

from __future__ import annotations

import ast
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto

import torch

from compile_magic.state.iterators import is_consumable
from compile_magic.state.nested import holds_tensor
from compile_magic.step.arithmetic import operands_in
from compile_magic.step.cutting import Place, backward_in, names_in, place_of
from compile_magic.step.host import Host, comes_from_the_host, draws_on_the_host, is_copy
from compile_magic.step.reordering import Effects
from compile_magic.step.scopes import assigned_by
from compile_magic.step.surroundings import (
    called_name,
    names_of,
    root_of,
    variable_of,
    variables_in,
)

_WAITING = ("item", "tolist", "cpu", "numpy", "synchronize", "print", "next")
_CONVERTING = ("float", "int", "bool")
_TRAINING = ("backward", "zero_grad", "step", "unscale_", "train", "eval", "retain_grad")
_MOST_TO_COPY = 1 << 22
"""Of a larger tensor, such as a data set, a graph is passed only the part that it reads."""
_NOT_ALWAYS_ONCE = (
    *(ast.IfExp, ast.BoolOp, ast.Lambda),
    *(ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp),
)


class NeedsTheHost(Exception):
    pass


class Passed(Enum):
    AS_IT_IS = auto()
    AS_A_DICT = auto()


class Use(Enum):
    ARITHMETIC = auto()
    INDEX = auto()
    OTHER = auto()


@dataclass
class Fit:
    """How a statement goes into a graph."""

    assigned: set[str]
    """The variables that are sure to be the graph's own after it."""
    passed: dict[Place, Passed] = field(default_factory=dict)
    """The values that are made before the graph, and passed to it."""
    copies: bool = False
    """Whether it moves one of the graph's own variables to a device, where that may be already."""
    uses: set[tuple[str, Use]] = field(default_factory=set)
    """The variables from outside that the rest of it reads."""


class _Reading:
    """Goes through one statement, and raises NeedsTheHost at the first part that does.

    ``is_once`` says whether a part is run just once whenever the statement is.
    """

    def __init__(
        self, host: Host, fit: Fit, so_far: Sequence[Effects], recorded: Collection[Place]
    ) -> None:
        self._host, self._around, self.fit = host, host.around, fit
        self._so_far, self._recorded = so_far, recorded
        self._loop_variables: set[str] = set()
        self._uses: dict[ast.AST, Use] = {}

    def _reads_own(self, node: ast.AST, *, for_sizes: bool = True) -> bool:
        return not self.fit.assigned.isdisjoint(names_of(variables_in(node, for_sizes=for_sizes)))

    def _reads_a_tensor(self, node: ast.AST) -> bool:
        read = list(variables_in(node, for_sizes=False))
        is_own = self._reads_own(node, for_sizes=False)
        return is_own or any(isinstance(self._around.value(own), torch.Tensor) for own in read)

    def _is_made_on_the_host(self, node: ast.expr) -> bool:
        if isinstance(node, ast.Call):
            return comes_from_the_host(node)
        if not isinstance(node, ast.Subscript) or not isinstance(node.ctx, ast.Load):
            return False
        whole = self._around.value(node.value)
        is_large = isinstance(whole, torch.Tensor) and whole.numel() > _MOST_TO_COPY
        indexes = variables_in(node.slice, for_sizes=False)
        return is_large or any(map(self._host.is_index_on_the_host, indexes))

    def _is_part_of_a_batch(self, node: ast.expr) -> bool:
        """Such as ``batch["x"]``. The rest of the batch may be text that is new at each step."""
        if not (isinstance(node, ast.Subscript) and isinstance(node.value, ast.Name)):
            return False
        around = self._around
        is_batch = not around.is_known(node.value) or holds_tensor(around.value(node.value))
        is_key = isinstance(getattr(node.slice, "value", None), str)
        return is_batch and is_key and isinstance(node.ctx, ast.Load)

    def _passes(self, node: ast.expr, how: Passed = Passed.AS_IT_IS) -> bool:
        """Have a value made before the graph, if that is the same."""
        if self._reads_own(node):
            return False
        for variable in (
            () if place_of(node) in self._recorded else variables_in(node, for_sizes=False)
        ):
            if self._around.is_known(variable) and self._around.leads_to_weights(variable):
                return False
            if any(earlier.may_change(variable) for earlier in self._so_far):
                return False
        self.fit.passed[place_of(node)] = how
        return True

    def _call(self, call: ast.Call) -> None:
        name, is_function = called_name(call), isinstance(call.func, ast.Name)
        is_wait = is_function and name in _CONVERTING and any(map(self._reads_a_tensor, call.args))
        is_copied_in = is_copy(call) and not self._reads_own(call)
        self.fit.copies |= is_copy(call)
        if draws_on_the_host(call) and not self._reads_own(call.func):
            raise NeedsTheHost
        if not self._reads_own(call) and self._host.loads_data(call):
            raise NeedsTheHost
        if name in _WAITING or is_wait or is_copied_in or self._host.steps_on_the_host(call):
            raise NeedsTheHost

    def _must_be_harmless(self, node: ast.AST) -> None:
        """For what a plain repeat does not run, and so nothing guards or puts back."""
        for part in ast.walk(node):
            if isinstance(part, ast.Attribute | ast.Subscript) and isinstance(part.ctx, ast.Store):
                raise NeedsTheHost
            if isinstance(part, ast.Call) and not self._around.keeps_its_arguments(part):
                raise NeedsTheHost
            value = self._around.value(part) if isinstance(part, ast.expr) else None
            if is_consumable(value) or isinstance(value, torch.utils.data.DataLoader):
                raise NeedsTheHost

    def _note_uses_in(self, node: ast.AST) -> None:
        if isinstance(node, ast.Subscript):
            self._uses[node.slice] = Use.INDEX
        operands = operands_in(node, self._around.values, self._host.is_only_numbers)
        self._uses |= dict.fromkeys(operands, Use.ARITHMETIC)

    def expression(self, node: ast.AST, *, is_once: bool, parent: ast.AST | None = None) -> None:
        if isinstance(node, ast.expr) and is_once:
            is_unpacked = isinstance(parent, ast.keyword) and parent.arg is None
            value = self._around.value(node) if is_unpacked else None
            if isinstance(value, Mapping) and type(value) is not dict:
                if self._passes(node, Passed.AS_A_DICT):
                    return
            is_wanted = self._is_made_on_the_host(node) or self._is_part_of_a_batch(node)
            if (is_wanted or place_of(node) in self._recorded) and self._passes(node):
                return
        if isinstance(node, ast.expr) and place_of(node) in self._recorded:
            self._must_be_harmless(node)
        if isinstance(node, ast.Await | ast.Yield | ast.YieldFrom):
            raise NeedsTheHost
        if isinstance(node, ast.Call):
            self._call(node)
        is_read = isinstance(getattr(node, "ctx", None), ast.Load)
        if isinstance(node, ast.Name) and is_read and node.id not in self.fit.assigned:
            if not (self._around.is_known(node) or node.id in self._around.unknown):
                raise NeedsTheHost  # in a branch that has never run
            self.fit.uses.add((node.id, self._uses.get(node, Use.OTHER)))
        self._note_uses_in(node)
        outside = set(self.fit.assigned)
        if isinstance(node, _NOT_ALWAYS_ONCE):
            self.fit.assigned.update(names_in(getattr(node, "generators", ()), ast.Store))
            self.fit.assigned.update(own.arg for own in ast.walk(node) if isinstance(own, ast.arg))
        elif isinstance(node, ast.NamedExpr):
            self.fit.assigned.add(node.target.id)
        for child in ast.iter_child_nodes(node):
            is_always = is_once and not isinstance(node, _NOT_ALWAYS_ONCE)
            self.expression(child, is_once=is_always, parent=node)
        if isinstance(node, _NOT_ALWAYS_ONCE):
            self.fit.assigned = outside

    def _changes_a_tensor(self, target: ast.expr) -> bool:
        """Or else a container that the graph makes, as opposed to the program's own state."""
        root = root_of(target)
        if variable_of(root) in self._loop_variables:
            return any(getattr(part, "attr", None) in ("grad", "data") for part in ast.walk(target))
        is_tensor = isinstance(self._around.value(root), torch.Tensor) and root is not target
        return is_tensor or variable_of(root) in self.fit.assigned

    def _assignment(self, node: ast.Assign | ast.AugAssign, *, is_once: bool) -> None:
        self._note_uses_in(node)
        self.expression(node.value, is_once=is_once)
        for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
            for part in ast.walk(target):
                if not isinstance(getattr(part, "ctx", None), ast.Store):
                    continue
                if isinstance(part, ast.Attribute | ast.Subscript):
                    if not self._changes_a_tensor(part):
                        raise NeedsTheHost
                    self.expression(part, is_once=False)
                elif isinstance(node, ast.AugAssign) and not self._reads_own(part):
                    raise NeedsTheHost
        self.fit.assigned.update(assigned_by([node]))

    def _works_on_the_device(self, call: ast.Call) -> bool:
        """For a call whose result is not used. Any other logs, or the like."""
        name, root = called_name(call), root_of(call.func)
        if name in _TRAINING or name.endswith("_") or variable_of(root) in self.fit.assigned:
            return True
        outside = (own for own in (call.func, *call.args) if not self._reads_own(own))
        return any(map(self._around.leads_to_weights, outside)) or (
            not self._around.is_known(root) and "scaler" in ast.unparse(root)
        )

    def _test(self, test: ast.expr, *, is_once: bool) -> None:
        """One that holds at some steps and not at others, as ``step % 4 == 0``, needs the host."""
        if self._reads_a_tensor(test) or any(isinstance(n, ast.Mod) for n in ast.walk(test)):
            raise NeedsTheHost
        parts = (own for own in ast.walk(test) if isinstance(own, ast.Name | ast.Attribute))
        counts = any(type(self._around.value(own)) is int for own in parts)
        if not (is_once and counts and isinstance(test, ast.Compare) and self._passes(test)):
            self.expression(test, is_once=False)

    def _branches(self, node: ast.If) -> None:
        before, after = self.fit.assigned, []
        for branch in (node.body, node.orelse):
            self.fit.assigned = set(before)
            for statement in branch:
                self.statement(statement, is_once=False)
            after.append(self.fit.assigned)
        self.fit.assigned = after[0] & after[1]
        inside = set(ast.walk(node))
        elsewhere = (own for own in ast.walk(self._around.code) if own not in inside)
        given = {name for name, _ in self.fit.uses}
        if names_of(elsewhere) & (after[0] ^ after[1]) - given:
            raise NeedsTheHost  # the function could not always return it

    def statement(self, node: ast.stmt, *, is_once: bool) -> None:
        if node.lineno in self._around.recorded_lines:
            raise NeedsTheHost
        if is_once and not self._reads_own(node) and self._host.only_works_out_a_number(node):
            raise NeedsTheHost
        if node.lineno in self._around.untimed_lines and not hasattr(node, "body"):
            if isinstance(node, ast.Expr):
                raise NeedsTheHost
            self._must_be_harmless(node)
        if isinstance(node, ast.Assign | ast.AugAssign):
            self._assignment(node, is_once=is_once)
        elif isinstance(node, ast.Expr):
            if isinstance(node.value, ast.Call) and not self._works_on_the_device(node.value):
                raise NeedsTheHost
            self.expression(node.value, is_once=is_once)
        elif isinstance(node, ast.Assert):
            self._test(node.test, is_once=False)
        elif isinstance(node, ast.If):
            self._test(node.test, is_once=is_once)
            self._branches(node)
        elif isinstance(node, ast.With):
            for item in node.items:
                self.expression(item.context_expr, is_once=False)
            self.fit.assigned.update(names_in(node.items, ast.Store))
            for statement in node.body:
                self.statement(statement, is_once=is_once)
        elif isinstance(node, ast.For) and not node.orelse and not _has_backward(node):
            self.expression(node.iter, is_once=False)
            self._loop_variables.update(names := names_in([node.target], ast.Store))
            self.fit.assigned.update(names)
            for statement in node.body:
                self.statement(statement, is_once=False)
        elif not isinstance(node, ast.Pass):
            raise NeedsTheHost


def _has_backward(node: ast.stmt) -> bool:
    return any(backward_in(own) for own in ast.walk(node) if isinstance(own, ast.stmt))


def fit_of(
    statement: ast.stmt,
    host: Host,
    own: Collection[str],
    so_far: Sequence[Effects],
    recorded: Collection[Place],
) -> Fit | None:
    """None if it needs the host.

    ``own`` are the graph's variables before it, and ``so_far`` the effects of the graph's lines up
    to this one. ``recorded`` are the places of the values that a repeat takes from the plain run.
    """
    reading = _Reading(host, fit := Fit(set(own)), so_far, recorded)
    try:
        reading.statement(statement, is_once=True)
    except NeedsTheHost:
        return None
    fixed = (n for n, use in fit.uses if not (use is Use.ARITHMETIC and host.is_coefficient(n)))
    return fit if host.counters.isdisjoint(fixed) else None
