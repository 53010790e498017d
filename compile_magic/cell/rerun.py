"""Run a cell again with a variable overridden, and leave no trace of having done so."""

from __future__ import annotations

import ast
import contextlib
import copy
import gc
import re
import sys
from collections.abc import Iterator
from typing import Any

import torch

from compile_magic.barrier.standing import around, standing
from compile_magic.barrier.threads import Started
from compile_magic.cell.plain_run import PlainRun
from compile_magic.compiler.dynamo.frames import import_compiler
from compile_magic.compiler.dynamo.switches import eagerly
from compile_magic.compiler.indexes import on_a_gpu_checking_indexes
from compile_magic.errors import SettingsError, unknown
from compile_magic.runtime import interrupts
from compile_magic.runtime.quiet import silence
from compile_magic.settings import Settings
from compile_magic.settings.values import Swept
from compile_magic.state import iterators
from compile_magic.state.guard import StateGuard
from compile_magic.state.modes import Modes
from compile_magic.state.reach import Variables, reachable
from compile_magic.step.definition import Step

_OWN_SCOPE = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda)


def _top_level(node: ast.AST) -> Iterator[ast.AST]:
    yield node
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, _OWN_SCOPE):
            yield from _top_level(child)


def _stores(node: ast.AST) -> list[ast.Name]:
    names = (part for part in _top_level(node) if isinstance(part, ast.Name))
    return [name for name in names if isinstance(name.ctx, ast.Store)]


def _overridden(tree: ast.Module, name: str, last_line: int | None) -> ast.Module:
    """A copy of the cell that never assigns ``name`` and stops after the step, before any save."""
    tree = copy.deepcopy(tree)
    tree.body = [s for s in tree.body if last_line is None or s.lineno <= last_line]
    for node in _top_level(tree):
        if isinstance(node, ast.Assign | ast.AnnAssign | ast.NamedExpr):
            for target in _stores(node):
                if target.id == name:
                    target.id = "__overridden__"
    return tree


def _resolved(value: Any) -> Any:
    """The object that a swept value such as ``"torch.float16"`` names, or else the value itself."""
    found = re.fullmatch(r"torch\.(\w+)", value) if isinstance(value, str) else None
    return getattr(torch, found[1], value) if found else value


def _assign(scope: dict[str, Any], contents: dict[str, Any]) -> None:
    for name in scope.keys() - contents.keys():
        del scope[name]
    scope.update(contents)


@contextlib.contextmanager
def _figures_apart() -> Iterator[None]:
    """For a block, send plots to a figure of their own, which is never shown."""
    pyplot: Any = sys.modules.get("matplotlib.pyplot")
    before = pyplot.get_fignums() if pyplot else []
    current = pyplot.gcf().number if before else None
    if before:
        pyplot.figure()
    try:
        yield
    finally:
        for number in set(pyplot.get_fignums() if pyplot else ()) - set(before):
            pyplot.close(number)
        if current is not None and pyplot.fignum_exists(current):
            pyplot.figure(current)


class Reruns:
    """Reruns a cell for each value of a sweep.

    Make it before the plain run: each rerun starts from the variables as they were then.
    """

    def __init__(
        self, plain: PlainRun, swept: Swept, namespace: dict[str, Any], local: dict[str, Any]
    ) -> None:
        self._plain, self._swept, self._namespace, self._local = plain, swept, namespace, local
        self._scopes = [namespace] if local is namespace else [namespace, local]
        self._before = [dict(scope) for scope in self._scopes]
        self._last_line: int | None = None
        self._flags = 0
        tree = plain.cell.tree
        names = (node for node in ast.walk(tree) if isinstance(node, ast.Name))
        self._read = {node.id for node in names if isinstance(node.ctx, ast.Load)}
        self._written = {node.id for node in _stores(tree)}
        self._refuse_what_cannot_work()

    def _values_read(self) -> dict[str, Any]:
        return {k: v for scope in self._before for k, v in scope.items() if k in self._read}

    def _refuse_what_cannot_work(self) -> None:
        name, values = self._swept.name, self._values_read()
        functions = (v for v in reachable(values.values()) if isinstance(v, Variables))
        if name not in self._read and not any(name in variables.names for variables in functions):
            numbers = {k for k, v in values.items() if isinstance(v, int | float | str)}
            nearest = unknown("variable", name, (self._written & self._read) | numbers)
            raise SettingsError(f"--sweep needs a variable that the cell reads. {nearest}")
        for node in _top_level(self._plain.cell.tree):
            if isinstance(node, ast.For) and any(n.id == name for n in _stores(node.target)):
                raise SettingsError(f"The cell's loop sets {name}. Sweep another variable.")
        for key, value in values.items():
            if key not in self._written and iterators.is_consumable(value):
                raise SettingsError(
                    f"A sweep reruns the cell, which would use up the iterator {key!r}. Take the "
                    "item in an earlier cell, and slice it in this one."
                )

    def execute_plain(self, flags: int = 0) -> None:
        """Run the cell as typed. If nothing defines the variable, it borrows the first value."""
        name, self._flags = self._swept.name, flags
        borrows = name not in self._written and not any(name in scope for scope in self._scopes)
        if borrows:
            self._local[name] = _resolved(self._swept.values[0])
        try:
            self._plain.execute(flags)
        finally:
            if borrows:
                self._local.pop(name, None)

    def find_step(self, settings: Settings) -> None:
        """Learn from the plain run where the step ends."""
        if settings.inputs is None:
            with self._plain.step(settings) as step:
                self._last_line = max((line.number for line in step.lines), default=None)

    @contextlib.contextmanager
    def step_at(self, value: Any, settings: Settings) -> Iterator[Step]:
        cell, roots = self._plain.cell, list(self._values_read().values())
        tree = _overridden(cell.tree, self._swept.name, self._last_line)
        with contextlib.ExitStack() as stack:
            stack.enter_context(interrupts.deferred())
            stack.enter_context(Modes.current().applied())
            import_compiler()
            barrier = stack.enter_context(standing(self._plain.own_run))
            stack.callback(gc.collect)  # what the rerun made may write when it is freed
            for scope in self._scopes:
                stack.callback(_assign, scope, dict(scope))
            stack.enter_context(StateGuard([], roots)).save_everything()
            for scope, before in zip(self._scopes, self._before, strict=True):
                _assign(scope, before)
            self._local[self._swept.name] = _resolved(value)
            named = (Variables(scope, frozenset(self._read)) for scope in self._scopes)
            stack.enter_context(around(barrier, reachable(named)))
            rerun = PlainRun(cell.source, cell.filename, self._namespace, self._local, tree)
            # A function that the user compiled must not recompile for our shapes.
            no_iterators = iterators.protected(self._values_read().items(), {})
            stack.callback(barrier.tool(Started).end)
            with (
                eagerly(),
                silence(),
                _figures_apart(),
                no_iterators,
                barrier.new_path(),
                on_a_gpu_checking_indexes(),
            ):
                interrupts.allowed(lambda: rerun.execute(self._flags))
            yield stack.enter_context(rerun.step(settings))
