"""Build the function that repeats a step, from the cell's own statements.

Whatever does not depend on the model is replaced by the value that it had in the plain run: so
arguments are evaluated once, and no loader or iterator is touched again. The step's variables
are the function's locals, so the user's are never rebound.
"""

from __future__ import annotations

import ast
import builtins
import copy
import itertools
import textwrap
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeGuard

import torch

from compile_magic.cell.choose import Choice
from compile_magic.cell.instrument import (
    LOOPS,
    SIMPLE,
    TESTS,
    called_name,
    names_read,
    names_written,
    number,
    own_parts,
)
from compile_magic.cell.recorder import MOST_LOOP_ITEMS, CallSite, Recorder, arguments_of
from compile_magic.errors import StepError
from compile_magic.state.iterators import Tripwire, is_consumable
from compile_magic.state.nested import holds_tensor
from compile_magic.step.definition import Call, Line, RunStep, Step, as_input, is_state
from compile_magic.step.names import module_names


def _function(
    name: str, parameters: Sequence[str], body: list[ast.stmt], filename: str
) -> types.CodeType:
    definition: Any = ast.parse(f"def {name}({', '.join(parameters)}): pass").body[0]
    ast.increment_lineno(definition, body[0].lineno - 1)
    definition.body, definition.end_lineno = body, max(s.end_lineno or 0 for s in body)
    module = ast.fix_missing_locations(ast.Module([definition], []))
    consts = compile(module, filename, "exec", dont_inherit=True).co_consts
    return next(const for const in consts if isinstance(const, types.CodeType))


def _name(identifier: str, at: ast.AST) -> ast.Name:
    return ast.copy_location(ast.Name(identifier, ast.Load()), at)


def _changed_in_place(node: ast.stmt) -> set[str]:
    """``h`` for ``h[0] = 1``, ``h.scale = 2`` and ``h.relu_()``."""
    targets: list[ast.expr] = getattr(node, "targets", None) or [getattr(node, "target", node)]
    if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
        if called_name(node.value).endswith("_") or called_name(node.value) == "append":
            targets = [node.value.func]
    bases = set()
    for target in targets:
        inner = target
        while isinstance(inner, ast.Attribute | ast.Subscript):
            inner = inner.value
        if inner is not target and isinstance(inner, ast.Name):
            bases.add(inner.id)
    return bases


class Replay(ast.NodeTransformer):
    """Rewrites a copy of the step's statements, and gathers the values that they need."""

    def __init__(self, recorder: Recorder, choice: Choice, names: Mapping[str, Any]) -> None:
        loops = (node for node in recorder.cell.nodes if isinstance(node, ast.For))
        passing = {name for loop in loops for name in names_written(loop)}
        self._names = {name: value for name, value in names.items() if name not in passing}
        self._recorder, self._cell, self._choice = recorder, recorder.cell, choice
        self._core = {number(statement.node) for statement in choice.statements}
        self._sites = {number(site.node): site for site in choice.sites}
        self._work = set(self._sites) | (
            {number(choice.expression)} if choice.expression else set()
        )
        self._calls: list[Call] = []
        self._values: dict[str, Any] = {}
        self._series: dict[str, str] = {}
        self._notes: list[str] = []
        self._top = self._enclosing_block()
        self._span = [s for top in self._top for s in ast.walk(top) if self._ran(s)]
        self._live = self._live_names()
        self._kept = self._needed()

    def _ran(self, node: ast.AST) -> TypeGuard[ast.stmt]:
        return isinstance(node, ast.stmt) and number(node) in self._recorder.statements

    def _holds(self, node: ast.AST, numbers: set[int]) -> bool:
        return any(number(part) in numbers for part in ast.walk(node))

    def _enclosing_block(self) -> list[ast.stmt]:
        """The shortest run of statements that holds the core, and any loop around it."""
        body: list[ast.stmt] = self._cell.tree.body
        while True:
            holding = [i for i, s in enumerate(body) if self._holds(s, self._core)]
            body = body[holding[0] : holding[-1] + 1]
            if len(body) > 1 or isinstance(body[0], LOOPS) or number(body[0]) in self._core:
                return body
            body = [s for s in ast.iter_child_nodes(body[0]) for s in _statements_in(s)]

    def _is_live(self, node: ast.AST, live: set[str] | None = None) -> bool:
        """Whether a value depends on what the step computes."""
        live = self._live if live is None else live
        if self._holds(node, self._work):
            return True
        read = names_read(node) & live
        if self._cell.repeats(node):
            return bool(read)
        earlier = (s for s in self._span if _ends_before(s, node))
        return any(read & (names_written(s) | _changed_in_place(s)) for s in earlier)

    def _live_names(self) -> set[str]:
        live: set[str] = set()
        for _ in self._span:  # a loop carries values back to earlier lines
            for node in self._span:
                if isinstance(node, SIMPLE) and self._is_live(node, live):
                    live |= names_written(node) | _changed_in_place(node)
        return live

    def _switches_mode(self, node: ast.stmt) -> bool:
        """``model.eval()`` between the step's lines decides what the later ones do."""
        calls = self._recorder.statements[number(node)].calls
        return isinstance(node, ast.Expr) and any(
            called_name(site.node) in ("train", "eval")
            and isinstance(getattr(site.callee, "__self__", None), torch.nn.Module)
            for site in calls
        )

    def _needed(self) -> set[int]:
        """The core, and the statements that make what it reads."""
        kept = self._core | {number(node) for node in self._span if self._switches_mode(node)}
        while True:
            blocks = [s for s in self._span if self._holds(s, kept) or _has_jump(s)]
            read = {name for node in blocks for name in names_read(node)}
            more = {
                number(node)
                for node in self._span
                if isinstance(node, SIMPLE) and number(node) not in kept
                if names_written(node) & read
                or (_changed_in_place(node) & read and self._is_live(node))
            }
            if not more:
                return kept
            kept |= more

    def _pruned(self, body: list[ast.stmt]) -> list[ast.stmt]:
        kept: list[ast.stmt] = []
        for node in body:
            if isinstance(node, ast.Break | ast.Continue):
                kept.append(node)
            elif isinstance(node, TESTS) and number(node) in self._core:
                node.test = self.visit(node.test)
                if isinstance(node, ast.If):
                    kept += self._block(node)
                else:
                    kept.append(ast.copy_location(ast.Expr(node.test), node))
            elif isinstance(node, SIMPLE):
                if number(node) in self._kept:
                    kept.append(self._simple(node))
            elif self._ran(node) and (self._holds(node, self._kept) or _has_jump(node)):
                kept += self._block(node)
        return kept

    def _block(self, node: Any) -> list[ast.stmt]:
        if isinstance(node, ast.Try):
            return self._pruned([*node.body, *node.orelse, *node.finalbody])
        if isinstance(node, ast.With):
            node.items = [item for item in node.items if not _reaches_outside(item.context_expr)]
            if not node.items:
                return self._pruned(node.body)
        if isinstance(node, ast.For):
            node.iter = self._iterable(node.iter)
        node.body = self._pruned(node.body) or [ast.copy_location(ast.Pass(), node)]
        if hasattr(node, "orelse"):
            node.orelse = self._pruned(node.orelse)
        return [node]

    def _simple(self, node: Any) -> ast.stmt:
        if number(node) not in self._core:
            node.value = self._hoisted(node.value)
            return node  # type: ignore[no-any-return]
        if (work := self._without_output(node.value)) is not node.value:
            node = ast.copy_location(ast.Expr(work), node)
        node.value = self.visit(node.value)
        return node  # type: ignore[no-any-return]

    def _without_output(self, node: ast.expr) -> ast.expr:
        """``model(x)`` for ``print(model(x))``, and likewise for a plot or a file."""
        site = self._recorder.sites.get(number(node))
        if isinstance(node, ast.Call) and site is not None and number(node) not in self._work:
            home = getattr(site.callee, "__module__", None) or ""
            is_sink = site.gives_nothing or home.startswith(("matplotlib", "IPython"))
            if not is_sink or site.role == "backward" or called_name(node) in ("step", "append"):
                return node
            parts: list[ast.expr] = [node.func, *arguments_of(node)]
        elif isinstance(node, ast.JoinedStr):
            parts = [part.value for part in node.values if isinstance(part, ast.FormattedValue)]
        else:
            return node
        inner = [self._without_output(part) for part in parts if self._holds(part, self._work)]
        if len(inner) > 1:
            return ast.copy_location(ast.Tuple(inner, ast.Load()), node)
        return inner[0] if inner else node

    def _constant(self, value: Any, at: ast.AST) -> ast.Name:
        name = f"__value_{len(self._values)}__"
        self._values[name] = value
        return _name(name, at)

    def _hoisted(self, node: ast.expr) -> ast.expr:
        """The node's recorded value, if it does not depend on the step."""
        own = self._cell.nodes[number(node)]
        values = self._recorder.values.get(number(node))
        if isinstance(node, ast.Name | ast.Constant | ast.GeneratorExp) or self._is_live(own):
            return self.visit(node)  # type: ignore[no-any-return]
        if values is None or not values.items or any(map(is_consumable, values.items)):
            if values is not None and not values.is_whole:
                self._notes.append(f"{self._cell.text(own)} could not be kept, so it is timed too.")
            return self.visit(node)  # type: ignore[no-any-return]
        return self._recorded(node, [as_input(item) for item in values.items])

    def _recorded(self, node: ast.expr, items: list[Any]) -> ast.expr:
        if len(items) == 1:
            return self._constant(items[0], node)
        series = self._constant(items, node)
        self._series[series.id] = series.id
        return ast.copy_location(ast.Call(series, [], []), node)

    def _iterable(self, node: ast.expr) -> ast.expr:
        values = self._recorder.values[number(node)]
        if self._is_live(self._cell.nodes[number(node)]) or (values.is_whole and not values.items):
            return node
        if not values.is_whole:
            raise StepError(
                f"The loop over {ast.unparse(node)} ran once, but has too much data to repeat: "
                f"the limits are {MOST_LOOP_ITEMS:,} items and 1 GiB. Loop over a few batches, "
                f"as in: for batch in itertools.islice({ast.unparse(node)}, 8):"
            )
        return self._recorded(node, values.items)

    def visit_comprehension(self, node: ast.comprehension) -> ast.comprehension:
        node.iter = self._iterable(node.iter)
        return node

    def visit(self, node: ast.AST) -> Any:
        if self._choice.expression is not None and number(node) == number(self._choice.expression):
            return self._expression_call(self._choice.expression)
        return super().visit(node)

    def _stand_in(self, call: Call, at: ast.AST) -> ast.Name:
        index = next((i for i, c in enumerate(self._calls) if c.callee == call.callee), None)
        if index is None:
            index = len(self._calls)
            self._calls.append(call)
        return _name(f"__call_{index}__", at)

    def _in_turn(self, site: CallSite) -> ast.expr:
        """For ``layer`` in a loop over layers: each one's stand-in, in the order of the calls."""
        at, names = site.node.func, module_names(self._names)
        if len(site.callees) < site.times or not all(id(c) in names for c in site.callees):
            raise StepError(
                f"{self._cell.text(at)} is something else on each turn of the loop. Wrap the loop "
                "in a function, and call that."
            )
        turns = ", ".join(self._stand_in(Call(names[id(c)], c), at).id for c in site.callees)
        name = f"__turn_{len(self._series)}__"
        self._series[name] = f"[{turns}]"
        return ast.copy_location(ast.Call(_name(name, at), [], []), at)

    def visit_Call(self, node: ast.Call) -> ast.expr:
        site = self._recorder.sites.get(number(node))
        if site is not None and site.callee is next and self._recorder.values[number(node)].items:
            return self._recorded(node, self._recorder.values[number(node)].items)
        if site is None or number(node) not in self._sites:
            if site is not None and site.is_data and not self._is_live(site.node):
                if items := self._recorder.values[number(node)].items:
                    return self._recorded(node, items)
            self.generic_visit(node)
            return node
        if site.callees:
            node.func = self._in_turn(site)
        else:
            call = Call(self._cell.text(site.node.func), site.callee)
            node.func = self._stand_in(call, node.func)
        for holder in (*node.args, *node.keywords):
            if isinstance(holder, ast.Starred | ast.keyword):
                holder.value = self._hoisted(holder.value)
        node.args = [a if isinstance(a, ast.Starred) else self._hoisted(a) for a in node.args]
        return node

    def _expression_call(self, expression: ast.expr) -> ast.expr:
        """Make a function of a bare expression, with its tensors as the arguments."""
        reads = self._reads()
        in_order = sorted(
            (n for n in own_parts(expression) if isinstance(n, ast.Name) and n.id in reads),
            key=lambda n: (n.lineno, n.col_offset),
        )
        names = list(dict.fromkeys(n.id for n in in_order))
        parameters = [name for name in names if holds_tensor(reads[name]) or name in self._live]
        body: list[ast.stmt] = [
            ast.copy_location(ast.Return(copy.deepcopy(expression)), expression)
        ]
        code = _function("expression", parameters, body, self._cell.filename)
        scope = {name: reads[name] for name in names if name not in parameters}
        function = types.FunctionType(
            code, {**scope, "__name__": "__main__", "__builtins__": builtins}
        )
        usage = ", ".join(parameters)
        definition = f"def step({usage}):\n    return {ast.unparse(expression)}"
        call = Call(self._cell.text(expression), function, definition, usage)
        arguments: list[ast.expr] = [_name(name, expression) for name in parameters]
        return ast.copy_location(
            ast.Call(self._stand_in(call, expression), arguments, []), expression
        )

    def _reads(self) -> dict[str, Any]:
        """Each variable as the step first saw it."""
        reads: dict[str, Any] = {}
        for node in sorted(self._span, key=lambda node: (node.lineno, node.col_offset)):
            if number(node) in self._kept or not isinstance(node, SIMPLE):
                reads = {**self._recorder.statements[number(node)].reads, **reads}
        return reads

    def step(self, names: Mapping[str, Any], only: Call | None) -> Step:
        body = self._pruned(copy.deepcopy(self._top))
        lines = _lines_of(body)
        if isinstance(body[-1], ast.Expr | ast.Assign):  # for --train
            body[-1] = ast.copy_location(ast.Return(body[-1].value), body[-1])
        used = {node.id for top in body for node in ast.walk(top) if isinstance(node, ast.Name)}
        values = {
            name: Tripwire(name) if is_consumable(value) else as_input(value)
            for name, value in self._reads().items()
            if name in used
        } | self._values
        starts = [
            ast.parse(f"{name} = __cycle__({items}).__next__").body[0]
            for name, items in self._series.items()
        ]
        for start in starts:
            ast.increment_lineno(start, body[0].lineno - 1)
        stand_ins = [f"__call_{index}__" for index in range(len(self._calls))]
        code = _function("step", [*stand_ins, *values], [*starts, *body], self._cell.filename)
        scope = {"__builtins__": builtins, "__cycle__": itertools.cycle}

        def bind(callees: Sequence[Callable[..., Any]]) -> RunStep:
            return types.FunctionType(code, scope, "step", (*callees, *values.values()))

        source = self._cell.source.split("\n")
        data = [value for value in values.values() if not isinstance(value, types.ModuleType)]
        return Step(
            calls=self._calls,
            bind=bind,
            code=textwrap.dedent("\n".join(source[line - 1] for line in lines)),
            inputs=[value for value in data if not is_state(value)],
            state=[call.callee for call in self._calls] + [v for v in data if is_state(v)],
            lines=[Line(self._cell.filename, line) for line in lines],
            modes=self._recorder.statements[number(next(filter(self._ran, self._top)))].modes,
            names={**names, **self._reads()},
            only=only,
            notes=self._notes,
        )


def _lines_of(body: list[ast.stmt]) -> list[int]:
    lines: set[int] = set()
    for node in (part for top in body for part in ast.walk(top)):
        if isinstance(node, ast.stmt):
            last = node.end_lineno if isinstance(node, SIMPLE) else None
            lines.update(range(node.lineno, (last or node.lineno) + 1))
    return sorted(lines)


def _statements_in(node: ast.AST) -> list[ast.stmt]:
    if isinstance(node, ast.ExceptHandler):
        return node.body
    return [node] if isinstance(node, ast.stmt) else []


def _ends_before(statement: ast.stmt, node: Any) -> bool:
    return (statement.end_lineno or 0, statement.end_col_offset or 0) <= (
        node.lineno,
        node.col_offset,
    )


def _reaches_outside(context: ast.expr) -> bool:
    """Whether a ``with`` opens a file, a progress bar or a log, which a repeat must not."""
    names = ("open", "tqdm", "trange", "Progress", "start_run", "init", "SummaryWriter", "profile")
    return isinstance(context, ast.Call) and called_name(context) in names


def _has_jump(node: ast.stmt) -> bool:
    """Whether an ``if`` decides when the loop around it goes on."""
    jumps = (isinstance(part, ast.Break | ast.Continue) for part in ast.walk(node))
    return isinstance(node, ast.If) and any(jumps)
