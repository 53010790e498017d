"""Where the code to paste belongs, and what the step's variables are called there."""

from __future__ import annotations

import ast
import types
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from compile_magic.cell.instrument import names_written
from compile_magic.loop.keeping import Caller
from compile_magic.loop.places import Scope, statements_in
from compile_magic.step.source import Source


@dataclass(frozen=True)
class Home:
    scope: Scope
    line: int
    """That of the statement which the code goes before."""
    renamed: Mapping[str, str] = field(default_factory=dict)

    def spelled(self, code: str) -> str:
        """One line of code, with the names that its variables have here."""
        source = Source(code)
        names = [node for node in ast.walk(ast.parse(code)) if isinstance(node, ast.Name)]
        for node in sorted(names, key=lambda node: -node.col_offset):
            if node.id in self.renamed:
                source = source.with_lines(node, node, [self.renamed[node.id]])
        return source.text


def _assigned_in(body: list[ast.stmt]) -> set[str]:
    return {name for node in statements_in(body) for name in names_written(node)}


def _outer_name(name: str, inner: Caller, outer: Caller) -> str | None:
    """What the caller calls the same object, if it had the object before it made the call."""
    scope = inner.place.scope
    if not scope.is_function or name in _assigned_in(scope.node.body):
        return None
    if name not in inner.own:
        declared = (n.names for n in ast.walk(scope.module) if isinstance(n, ast.Global))
        is_same = outer.module is inner.module and outer.variables.get(name) is inner.module[name]
        return name if is_same and not any(name in names for names in declared) else None
    holders = [key for key, value in outer.variables.items() if value is inner.own[name]]
    return next((key for key in [name, *holders] if key in holders and key[0] != "_"), None)


def home_of(lines: Iterable[str], callers: Sequence[Caller], *, runs_afresh: bool) -> Home:
    """The outermost place that has all the objects which some lines name.

    In a script, which ``runs_afresh``, an attribute of ``self`` may not exist before the call.
    """
    nodes = [node for line in lines for node in ast.walk(ast.parse(line))]
    used = [node for node in nodes if isinstance(node, ast.Name)]
    caller, variables = callers[0], callers[0].variables
    renamed = {
        node.id: node.id
        for node in used
        if node.id in variables and not isinstance(variables[node.id], types.ModuleType)
    }
    stays = any(isinstance(n.ctx, ast.Store) and n.id in caller.own for n in used)
    for outer in () if stays or (runs_afresh and "self" in renamed) else callers[1:]:
        names = {key: _outer_name(name, caller, outer) for key, name in renamed.items()}
        if None in names.values() or (runs_afresh and "self" in names.values()):
            break
        caller, renamed = outer, {key: name or key for key, name in names.items()}
    scope, line = caller.place.scope, caller.place.line
    for loop in caller.place.loops:
        is_hot = caller is callers[0] and loop == caller.place.loops[0]
        if not is_hot and _assigned_in([loop.node]) & set(renamed.values()):
            break
        line = loop.node.lineno
    return Home(scope, line, {key: name for key, name in renamed.items() if key != name})
