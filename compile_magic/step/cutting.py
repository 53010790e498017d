"""Cut some of a step's lines out as a function, and put a call of it in their place."""

from __future__ import annotations

import ast
import re
import textwrap
import types
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from compile_magic.step.definition import Call
from compile_magic.step.functions import code_of
from compile_magic.step.scopes import assigned_by, read_after, read_by

_LONGEST_NAME = 24
Place = tuple[int, int, int, int]
"""The line and column at which a node starts, and those at which it ends."""
Typed = Callable[[ast.expr], str | None]
"""How the user typed a value that the new function must be passed; None for anything else."""


@dataclass(frozen=True)
class Cut:
    name: str
    parameters: list[str]
    arguments: list[ast.expr]
    body: list[ast.stmt]
    usage: str
    """The line that calls it, as the user is to type it."""
    unset: tuple[str, ...]
    """The globals that the lines set, and that this call does not."""

    def _rows(self, comments: Mapping[int, str]) -> Iterator[str]:
        """A comment goes above its statement. One at the very end stays with the call."""
        line, last = self.body[0].lineno, max(own.end_lineno or 0 for own in self.body)
        for statement in self.body:
            end = min((statement.end_lineno or 0) + 1, last)
            yield from (comments[number] for number in range(line, end) if number in comments)
            yield ast.unparse(statement)
            line = max(line, end)

    def call(self, scope: dict[str, Any], filename: str, comments: Mapping[int, str]) -> Call:
        """``comments`` are by the number of the line that it was cut from."""
        text = textwrap.indent("\n".join(self._rows(comments)), "    ")
        definition = f"def {self.name}({', '.join(self.parameters)}):\n{text}"
        code = code_of(self.name, self.parameters, self.body, filename)
        return Call(self.name, types.FunctionType(code, scope), definition, unset=self.unset)


def names_in(nodes: Iterable[ast.AST], kind: type[ast.expr_context]) -> list[str]:
    found = (part for node in nodes for part in ast.walk(node))
    return list({n.id: 0 for n in found if isinstance(n, ast.Name) and isinstance(n.ctx, kind)})


def place_of(node: Any) -> Place:
    return node.lineno, node.col_offset, node.end_lineno, node.end_col_offset


def placed_at(node: ast.AST, text: str) -> ast.stmt:
    """A new statement, all of whose parts have a node's place."""
    for part in ast.walk(made := ast.parse(text).body[0]):
        ast.copy_location(part, node)
    return made


def encloses(outer: ast.AST, inner: ast.AST) -> bool:
    """Whether one node starts within the text of another."""
    return place_of(outer)[:2] <= place_of(inner)[:2] < place_of(outer)[2:]


def mark_passed(node: ast.expr, typed: str, name: str = "") -> ast.expr:
    """Have a value worked out before any function that is cut around it, and passed to that.

    ``name`` is for its parameter, which is otherwise named after how it is ``typed``.
    """
    vars(node).update(passed_as=typed, parameter=name)
    return node


def is_passed(node: ast.AST) -> bool:
    return "passed_as" in vars(node)


def blocks_in(body: list[ast.stmt]) -> Iterator[list[ast.stmt]]:
    yield body
    for statement in body:
        if isinstance(statement, ast.With | ast.For | ast.While | ast.If):
            yield from blocks_in(statement.body)


def backward_in(statement: ast.stmt) -> ast.Call | None:
    call = statement.value if isinstance(statement, ast.Expr | ast.Return) else None
    is_it = isinstance(call, ast.Call) and getattr(call.func, "attr", None) == "backward"
    return call if is_it and isinstance(call, ast.Call) else None


def losses_in(lines: list[ast.stmt]) -> list[str]:
    """The variables that their backward passes start from."""
    statements = (statement for block in blocks_in(lines) for statement in block)
    return names_in(filter(None, map(backward_in, statements)), ast.Load)


def _name_for(expression: str) -> str:
    """Its words, or where those are many, the ones before its first call's arguments, or fewer."""
    expression = expression.removeprefix("list(")
    texts = expression, (callee := expression.partition("(")[0]), callee.rpartition(".")[2]
    names = (re.sub(r"\W+", "_", text).strip("_") for text in texts)
    return next((name for name in names if len(name) <= _LONGEST_NAME), "")


class _Parameters(ast.NodeTransformer):
    """Replaces what the statements take from outside by parameters."""

    def __init__(self, typed: Typed, taken: Collection[str]) -> None:
        self._typed, self._taken = typed, taken
        self.own: set[str] = set()
        """The variables that the statements are sure to have assigned."""
        self.found: dict[str, tuple[str, ast.expr]] = {}
        """By its text as typed, each parameter's name and argument."""
        self.inputs: set[str] = set()
        """The variables that the arguments read."""
        self.is_out_of_order = False
        """Whether an argument reads a variable that the statements must first have assigned."""

    def _branches(self, node: ast.If) -> ast.If:
        node.test, before, after = self.visit(node.test), self.own, []
        for branch in (node.body, node.orelse):
            self.own = set(before)
            branch[:] = map(self.visit, branch)
            after.append(self.own)
        self.own = after[0] & after[1]
        return node

    def _statement(self, node: ast.stmt) -> ast.stmt:
        binders = ast.comprehension | ast.For | ast.withitem
        for part in (part for part in ast.walk(node) if isinstance(part, binders)):
            bound = part.optional_vars if isinstance(part, ast.withitem) else part.target
            self.own.update(names_in(filter(None, [bound]), ast.Store))
        if isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
            self.visit(ast.copy_location(ast.Name(node.target.id, ast.Load()), node))
        self.generic_visit(node)
        self.own.update(names_in([node], ast.Store))
        return node

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, ast.stmt):
            return self._branches(node) if isinstance(node, ast.If) else self._statement(node)
        is_own = isinstance(node, ast.Name) and node.id in self.own
        if not isinstance(node, ast.expr) or is_own:
            return super().visit(node)
        if (text := vars(node).get("passed_as") or self._typed(node)) is None:
            return super().visit(node)
        read = read_by(text)
        self.inputs |= read
        self.is_out_of_order |= not read.isdisjoint(self.own)
        if text not in self.found:
            name = _name_for(text)
            used = {*self._taken, *(name for name, _ in self.found.values())}
            if not text.isidentifier() and (name in used or not name.isidentifier()):
                name = f"value_{len(self.found)}"
            name = vars(node).get("parameter") or (text if text.isidentifier() else name)
            self.found[text] = name, node
        return ast.copy_location(ast.Name(self.found[text][0], ast.Load()), node)


def has_untimed_among(lines: Sequence[ast.stmt], around: ast.AST) -> bool:
    """Whether a statement of the user's that is not timed, such as a print, lies among these."""
    own, end = _starts_in(lines), place_of(lines[-1])[2:]
    first = min(own)
    return any(first <= start < end for start in _starts_in([around]) - own)


def _starts_in(nodes: Iterable[ast.AST]) -> set[tuple[int, int]]:
    parts = (part for node in nodes for part in ast.walk(node))
    return {(part.lineno, part.col_offset) for part in parts if isinstance(part, ast.stmt)}


def cut_lines(
    block: list[ast.stmt],
    span: slice,
    name: str,
    stand_in: str,
    typed: Typed,
    around: ast.AST,
    wanted: Collection[str] = (),
) -> Cut | None:
    """Replace a ``span`` of a block with a call of ``stand_in``.

    It gives the variables that the rest of the code ``around`` reads, and the ``wanted`` ones.
    None if its arguments could not be worked out before the call, or a result might not be set.
    """
    lines = block[span]
    last = lines[-1].end_lineno or lines[-1].lineno
    parameters = _Parameters(typed, names_in([around], ast.Load) + names_in(lines, ast.Store))
    for line in lines:
        parameters.visit(line)
    if parameters.is_out_of_order:
        return None
    read, assigned = {*read_after(lines, around, parameters.inputs), *wanted}, assigned_by(lines)
    if not {*parameters.own, *parameters.found}.issuperset(read.intersection(assigned)):
        return None  # only one branch sets it
    results = ", ".join(name for name in assigned if name in read)
    are_globals = isinstance(around, ast.Module)

    def at_the_end(text: str) -> Any:
        return ast.increment_lineno(ast.parse(text).body[0], last - 1)

    assigning = f"{results} = " if results else ""
    block[span] = [use := at_the_end(f"{assigning}{stand_in}()")]
    use.value.args = [argument for _, argument in parameters.found.values()]
    return Cut(
        name,
        [name for name, _ in parameters.found.values()],
        use.value.args,
        [*lines, at_the_end(f"return {results}")] if results else lines,
        f"{assigning}{name}({', '.join(parameters.found)})",
        tuple(own for own in assigned if are_globals and own not in read),
    )
