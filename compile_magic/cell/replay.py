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
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from compile_magic.barrier.native import Watched, has_written
from compile_magic.cell.choose import Choice
from compile_magic.cell.cuts import Cuts, returning_last, stand_in_name
from compile_magic.cell.instrument import (
    GROWING,
    SIMPLE,
    names_read,
    names_updated,
    names_written,
    number,
    own_parts,
)
from compile_magic.cell.needs import Needs, has_jump
from compile_magic.cell.recorder import (
    MOST_LOOP_ITEMS,
    MOST_OUTCOMES,
    CallSite,
    Recorder,
    Statement,
    arguments_of,
    is_users_code,
)
from compile_magic.cell.shared import SHARE, SharedGlobals
from compile_magic.compiler.dynamo.frames import original
from compile_magic.compiler.dynamo.switches import eagerly
from compile_magic.errors import StepError
from compile_magic.state.iterators import is_consumable, stand_in_for
from compile_magic.state.nested import holds_tensor
from compile_magic.step.definition import (
    Bind,
    Call,
    Line,
    RunStep,
    Step,
    as_input,
    is_state,
)
from compile_magic.step.functions import code_of
from compile_magic.step.names import module_names
from compile_magic.step.scopes import globals_read_by
from compile_magic.step.source import Source, free_name
from compile_magic.step.surroundings import called_name

_WRITING = ("write", "writerow", "writerows", "writelines", "send", "execute", "post")


def _name(identifier: str, at: ast.AST) -> ast.Name:
    return ast.copy_location(ast.Name(identifier, ast.Load()), at)


class Replay(ast.NodeTransformer):
    """Rewrites a copy of the step's statements, and gathers the values that they need."""

    def __init__(self, recorder: Recorder, choice: Choice, names: Mapping[str, Any]) -> None:
        loops = (node for node in recorder.cell.nodes if isinstance(node, ast.For))
        passing = {name for loop in loops for name in names_written(loop)}
        self._names = {name: value for name, value in names.items() if name not in passing}
        self._recorder, self._cell, self._choice = recorder, recorder.cell, choice
        self._sites = {number(site.node): site for site in choice.sites}
        are_globals = isinstance(self._cell.around, ast.Module | None)
        self._needs = Needs(
            recorder, choice, globals_read_by(names.values() if are_globals else ())
        )
        recorder.forget(self._needs.is_live)
        self._calls: list[Call] = []
        self._values: dict[str, Any] = {}
        self._series: dict[str, str] = {}
        self._listed: set[str] = set()
        self._notes: list[str] = []
        self._recorded_lines: set[int] = set()
        """The lines that only hand on a value from the plain run, and so are not timed."""
        self._cut_lines: set[int] = set()
        """The lines that a repeat runs without their printing, logging or saving."""

    @property
    def statements(self) -> list[Statement]:
        """The statements that a repeat runs, in order."""
        kept = (node for node in self._needs.span if number(node) in self._needs.whole)
        return [self._recorder.statements[number(node)] for node in kept]

    def _pruned(self, body: list[ast.stmt]) -> list[ast.stmt]:
        kept, needs = list[ast.stmt](), self._needs
        for node in body:
            if isinstance(node, ast.Break | ast.Continue):
                kept.append(node)
            elif isinstance(node, ast.Assert) and number(node) in needs.core:
                kept.append(ast.copy_location(ast.Expr(self.visit(node.test)), node))
            elif isinstance(node, SIMPLE):
                if number(node) in needs.whole:
                    kept.append(self._simple(node))
                else:
                    waits = copy.deepcopy(needs.waits.get(number(node), []))
                    kept += [ast.copy_location(ast.Expr(self.visit(wait)), node) for wait in waits]
                    self._cut_lines.update([node.lineno] if waits else [])
            elif needs.ran(node) and (number(node) in needs.around_kept or has_jump(node)):
                kept += self._block(node)
        return kept

    def _body(self, owner: Any) -> list[ast.stmt]:
        return self._pruned(owner.body) or [ast.copy_location(ast.Pass(), owner.body[0])]

    def _block(self, node: Any) -> list[ast.stmt]:
        if isinstance(node, ast.Try):
            return self._try(node)
        if isinstance(node, ast.Match):
            node.subject = self._hoisted(node.subject)
            for case in node.cases:
                case.body = self._body(case)
            return [node]
        if isinstance(node, ast.With):
            node.items = [item for item in node.items if not _reaches_outside(item.context_expr)]
            if not node.items:
                self._recorded_lines.add(node.lineno)
                return self._pruned(node.body)
        if isinstance(node, ast.For):
            node.iter = self._iterable(node.iter)
        if isinstance(node, ast.If | ast.While):
            node.test = self._test(node)
        node.body = self._body(node)
        if hasattr(node, "orelse"):
            node.orelse = self._pruned(node.orelse)
        return [node]

    def _try(self, node: ast.Try) -> list[ast.stmt]:
        """Prune a ``try``. Handlers stay only if one was needed: they hide compiled errors."""
        inside = (self._recorder.sites.get(number(part)) for s in node.body for part in ast.walk(s))
        was_handled = any(self._needs.ran(s) for handler in node.handlers for s in handler.body)
        if not node.handlers or not (was_handled or any(site and site.raised for site in inside)):
            return self._pruned([*node.body, *node.orelse, *node.finalbody])
        for owner in (node, *node.handlers):
            owner.body = self._body(owner)  # type: ignore[attr-defined]
        node.orelse, node.finalbody = self._pruned(node.orelse), self._pruned(node.finalbody)
        return [node]

    def _test(self, node: ast.If | ast.While) -> ast.expr:
        """Replay a test's outcomes if it does not depend on the step, so no counter moves again."""
        statement, own = (
            self._recorder.statements[number(node)],
            self._cell.nodes[number(node.test)],
        )
        if self._needs.is_live(own) or len(statement.outcomes) > MOST_OUTCOMES:
            return self.visit(node.test)  # type: ignore[no-any-return]
        follows_state = isinstance(node, ast.If) and any(map(is_state, statement.reads.values()))
        if follows_state and not has_jump(node) and not any(s.is_data for s in statement.calls):
            if not any(isinstance(part, ast.Call) for part in own_parts(own)):
                return node.test  # as ``if accelerator.sync_gradients`` must
        if named := [part for part in own_parts(node.test) if isinstance(part, ast.NamedExpr)]:
            for part in named:
                part.value = self.visit(part.value)
            return node.test
        return self._recorded(node.test, list(statement.outcomes))

    def _simple(self, node: Any) -> ast.stmt:
        if _is_new_container(node.value):  # each repeat must fill one of its own
            return node  # type: ignore[no-any-return]
        if number(node) not in self._needs.core:
            node.value = self._hoisted(node.value)
            stands_for = node.value.func if isinstance(node.value, ast.Call) else node.value
            if getattr(stands_for, "id", None) in self._values:
                self._recorded_lines.update(range(node.lineno, node.end_lineno + 1))
            return node  # type: ignore[no-any-return]
        work = self._without_output(node.value, is_unused=isinstance(node, ast.Expr))
        is_handed_on = self._recorder.statements[number(node)] in self._choice.handing_on
        if work is not node.value and not is_handed_on:
            node = ast.copy_location(ast.Expr(work), node)
            self._cut_lines.add(node.lineno)
        node.value = self.visit(node.value)
        return node  # type: ignore[no-any-return]

    def _without_output(self, node: ast.expr, *, is_unused: bool = False) -> ast.expr:
        """Strip what prints, plots or saves: ``print(model(x))`` becomes ``model(x)``."""
        site = self._recorder.sites.get(number(node))
        if isinstance(node, ast.Call) and site is not None and number(node) not in self._needs.work:
            home = getattr(site.callee, "__module__", None) or ""
            name = called_name(node)
            is_sink = site.gives_nothing or home.startswith(("matplotlib", "IPython"))
            is_sink |= name in _WRITING or (is_unused and _is_foreign(site))
            if not is_sink or site.role == "backward" or name in ("step", *GROWING):
                return node
            parts: list[ast.expr] = [node.func, *arguments_of(node)]
        elif isinstance(node, ast.JoinedStr):
            parts = [part.value for part in node.values if isinstance(part, ast.FormattedValue)]
        else:
            return node
        inner = [
            self._without_output(part) for part in parts if number(part) in self._needs.around_work
        ]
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
        if isinstance(node, ast.Name | ast.Constant | ast.GeneratorExp) or self._needs.is_live(own):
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
        if self._needs.is_live(self._cell.nodes[number(node)]) or (
            values.is_whole and not values.items
        ):
            return node
        if not values.is_whole:
            raise StepError(
                f"The loop over {ast.unparse(node)} ran once, but has too much data to repeat: "
                f"the limits are {MOST_LOOP_ITEMS:,} items and 1 GiB. Loop over a few batches, "
                f"as in: for batch in itertools.islice({ast.unparse(node)}, 8):"
            )
        recorded = self._recorded(node, values.items)
        self._listed.update(names_read(recorded) if values.is_listed else ())
        return recorded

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
        return _name(stand_in_name(index), at)

    def _in_turn(self, site: CallSite) -> ast.expr:
        """For ``layer`` in a loop over layers: each one's stand-in, in the order of the calls."""
        at, names = site.node.func, module_names(self._names)
        if len(site.callees) < site.times or not all(id(c) in names for c in site.callees):
            raise StepError(
                f"{self._cell.text(at)} is something else on each turn of the loop. Wrap the loop "
                "in a function, and call that."
            )
        return self._by_turns(
            [self._stand_in(Call(names[id(c)], c), at).id for c in site.callees], at
        )

    def _eager_where_it_raised(self, site: CallSite, stand_in: ast.Name) -> ast.expr:
        """Call eagerly on the turns that raised, which Dynamo would trace anew each time."""
        eager = self._constant(_never_compiled(original(site.callee)), stand_in).id
        turns = (eager if turn in site.raised else stand_in.id for turn in range(1, site.times + 1))
        return self._by_turns(turns, stand_in)

    def _by_turns(self, names: Iterable[str], at: ast.AST) -> ast.expr:
        name = f"__turn_{len(self._series)}__"
        self._series[name] = f"[{', '.join(names)}]"
        return ast.copy_location(ast.Call(_name(name, at), [], []), at)

    def visit_Call(self, node: ast.Call) -> ast.expr:
        site = self._recorder.sites.get(number(node))
        if site is not None and site.callee is next and self._recorder.values[number(node)].items:
            return self._recorded(node, self._recorder.values[number(node)].items)
        if site is None or number(node) not in self._sites:
            if site is not None and site.is_data and not self._needs.is_live(site.node):
                if items := self._recorder.values[number(node)].items:
                    if is_users_code(site.callee):
                        name = self._cell.text(site.node.func)
                        self._notes.append(f"`{name}` only makes data, so it is not timed.")
                    return self._recorded(node, items)
            self.generic_visit(node)
            if site is not None and has_written(site.callee, self._recorder.listener.own_run):
                node.func = self._constant(Watched(site.callee), node.func)
            return node
        if site.callees:
            node.func = self._in_turn(site)
        else:
            call = Call(self._cell.text(site.node.func), site.callee)
            node.func = self._stand_in(call, node.func)
            if site.raised:
                node.func = self._eager_where_it_raised(site, node.func)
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
        parameters = [
            name for name in names if holds_tensor(reads[name]) or name in self._needs.live
        ]
        body: list[ast.stmt] = [
            ast.copy_location(ast.Return(copy.deepcopy(expression)), expression)
        ]
        name = free_name("compiled_step", {*self._names, *reads})
        code = code_of(name, parameters, body, self._cell.filename)
        scope = {name: reads[name] for name in names if name not in parameters}
        function = types.FunctionType(
            code, {**scope, "__name__": "__main__", "__builtins__": builtins}
        )
        usage = ", ".join(parameters)
        definition = f"def {name}({usage}):\n    return {ast.unparse(expression)}"
        call = Call(self._cell.text(expression), function, definition, usage)
        arguments: list[ast.expr] = [_name(given, expression) for given in parameters]
        return ast.copy_location(
            ast.Call(self._stand_in(call, expression), arguments, []), expression
        )

    def _reads(self, *, of_untimed: bool = False) -> dict[str, Any]:
        """Each variable as the step first saw it."""
        reads: dict[str, Any] = {}
        for node in self._needs.span:
            if of_untimed or number(node) in self._needs.kept or not isinstance(node, SIMPLE):
                for name, value in self._recorder.statements[number(node)].reads.items():
                    reads.setdefault(name, value)
        return reads

    def step(self, names: Mapping[str, Any], only: Call | None) -> Step:
        body = self._pruned(copy.deepcopy(self._needs.top))
        working = {node.lineno for node in self._needs.span if number(node) in self._needs.core}
        working |= {site.node.lineno for site in self._choice.sites}
        lines = [n for n in _lines_of(body) if n in working or n not in self._recorded_lines]
        if self._cut_lines:
            named = ", ".join(map(str, sorted(self._cut_lines)))
            self._notes.append(
                f"Of line{'s' if len(self._cut_lines) > 1 else ''} {named}, only the model's work "
                "and the waits for its values are timed. What prints, logs or saves runs once."
            )
        as_typed, body = body, returning_last(body)
        used = {node.id for top in body for node in ast.walk(top) if isinstance(node, ast.Name)}
        values = {
            name: stand_in_for(value, name, self._recorder.taken)
            if is_consumable(value)
            else as_input(value)
            for name, value in self._reads().items()
            if name in used
        } | self._values
        starts = [
            ast.parse(f"{name} = __cycle__({items}).__next__").body[0]
            for name, items in self._series.items()
        ]
        grown = {
            n
            for s in self.statements
            if isinstance(s.node, ast.Expr | ast.AugAssign)
            for n in names_updated(s.node)
        }
        starts += [  # in steps in a row, such a list must not hold the last one's graph
            ast.parse(f"{name} = []").body[0]
            for name in sorted(grown)
            if type(values.get(name)) is list and not values[name]
        ]
        for start in starts:
            ast.increment_lineno(start, body[0].lineno - 1)
        bind = self._binder([*starts, *body], values, len(self._calls))
        source = self._cell.source.split("\n")
        data = [value for value in values.values() if not isinstance(value, types.ModuleType)]
        written = {name for statement in self.statements for name in names_written(statement.node)}
        simple = (node for node in self._needs.span if isinstance(node, SIMPLE))
        untimed: list[ast.stmt] = [own for own in simple if number(own) not in self._needs.whole]
        cuts = Cuts(
            cell=self._cell,
            body=as_typed,
            source=self._source,
            calls=self._calls,
            values=values,
            constants=self._values,
            series=self._series,
            listed=self._listed,
            recorded_lines=self._recorded_lines | self._cut_lines,
            untimed_lines=_lines_of(untimed),
            variables={**self._names, **self._reads(of_untimed=True)},
            binder=lambda own, *given: self._binder([*starts, *own], *given),
        )
        return Step(
            calls=self._calls,
            bind=bind,
            code=textwrap.dedent("\n".join(source[line - 1] for line in lines)),
            source=self._source,
            inputs=[value for value in data if not is_state(value)],
            state=[call.callee for call in self._calls] + [v for v in data if is_state(v)],
            results=[names[name] for name in written & self._needs.live if name in names],
            lines=[Line(self._cell.filename, line) for line in lines],
            modes=self._recorder.statements[
                number(next(filter(self._needs.ran, self._needs.top)))
            ].modes,
            names={**names, **self._reads()},
            only=only,
            notes=self._notes,
            with_loss=cuts.with_loss(),
            in_a_graph=cuts.in_a_graph(),
            graph_obstacle=cuts.graph_obstacle(),
        )

    @property
    def _source(self) -> Source:
        """The step's text, with any ``with`` around it and any block that starts on its line."""
        top, lines = self._needs.top, self._cell.source.split("\n")
        while isinstance(outer := self._cell.parents[id(top[0])], ast.stmt):
            starts_its_line = not lines[top[0].lineno - 1].encode()[: top[0].col_offset].strip()
            if starts_its_line and not isinstance(outer, ast.With):
                break
            top = [outer]
        return Source.of(self._cell.source, top)

    def _binder(self, body: list[ast.stmt], values: Mapping[str, Any], calls: int) -> Bind:
        stand_ins = list(map(stand_in_name, range(calls)))
        callees = (call.callee for call in self._calls)
        shared = SharedGlobals.among(self._needs.shared, [*values.values(), *callees])
        body = shared.handed_on_in(body)
        code = code_of("step", [*stand_ins, *values], body, self._cell.filename)
        scope = {"__builtins__": builtins, "__cycle__": itertools.cycle, SHARE: shared.set}

        def bind(callees: Sequence[Callable[..., Any]]) -> RunStep:
            return types.FunctionType(code, scope, "step", (*callees, *values.values()))

        return bind


def _never_compiled(callee: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        with eagerly():
            return callee(*args, **kwargs)

    return call


def _lines_of(body: list[ast.stmt]) -> list[int]:
    lines: set[int] = set()
    for node in (part for top in body for part in ast.walk(top)):
        if isinstance(node, ast.stmt):
            last = node.end_lineno if isinstance(node, SIMPLE) else None
            lines.update(range(node.lineno, (last or node.lineno) + 1))
    return sorted(lines)


def _is_new_container(node: ast.expr) -> bool:
    if isinstance(node, ast.Call):
        return called_name(node) in ("list", "dict", "defaultdict", "deque") and not any(
            isinstance(part, ast.Call) for argument in node.args for part in ast.walk(argument)
        )
    if isinstance(node, ast.List):
        return all(isinstance(item, ast.Name) for item in node.elts)
    return isinstance(node, ast.Dict) and not node.keys


def _is_foreign(site: CallSite) -> bool:
    """Whether a call gives no tensor, and is no method of one, as ``item`` is."""
    return not site.gives_tensor and not holds_tensor(getattr(site.callee, "__self__", None))


def _reaches_outside(context: ast.expr) -> bool:
    """Whether a ``with`` opens a file, a progress bar or a log, which a repeat must not."""
    names = ("open", "tqdm", "trange", "Progress", "start_run", "init", "SummaryWriter", "profile")
    return isinstance(context, ast.Call) and called_name(context) in names
