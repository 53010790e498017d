"""The other forms of a cell's step: with its loss as one function, and with its update as one."""

from __future__ import annotations

import ast
import builtins
import copy
import functools
import types
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from compile_magic.cell.instrument import Cell
from compile_magic.state.nested import tensors_in
from compile_magic.state.reach import reachable
from compile_magic.step.cutting import Cut, losses_in, names_in
from compile_magic.step.definition import Bind, Call, GraphObstacle, InAGraph, WithLoss, as_input
from compile_magic.step.loss import LossCut, cut_out
from compile_magic.step.scopes import assigned_by, globals_read_by
from compile_magic.step.source import Source
from compile_magic.step.span import Span
from compile_magic.step.surroundings import Surroundings
from compile_magic.step.whole_graph import GraphLines


def stand_in_name(index: int) -> str:
    """What a repeated step calls in place of its call of this number."""
    return f"__call_{index}__"


def returning_last(body: list[ast.stmt]) -> list[ast.stmt]:
    """The statements, with the last one's value returned. ``--train`` starts from that."""
    if not isinstance(last := body[-1], ast.Expr | ast.Assign):
        return body
    return [*body[:-1], ast.copy_location(ast.Return(last.value), last)]


@dataclass(frozen=True, kw_only=True)
class Cuts:
    cell: Cell
    body: list[ast.stmt]
    """The statements of a repeated step, which are left as they are."""
    source: Source
    calls: Sequence[Call]
    values: Mapping[str, Any]
    constants: Collection[str]
    """The names that stand for what an expression gave in the plain run."""
    series: Collection[str]
    """The names that are called for that, where it gave several values."""
    listed: Collection[str]
    """Those of both kinds that give a list where the expression gave another iterable."""
    recorded_lines: Collection[int]
    """The lines that a repeat does not run as they are typed."""
    untimed_lines: Collection[int]
    variables: Mapping[str, Any]
    """All of the user's, also those that the step does not read."""
    binder: Callable[[list[ast.stmt], Mapping[str, Any], int], Bind]
    """Given statements, their variables and the number of their stand-ins."""

    @functools.cached_property
    def _around(self) -> Surroundings:
        values = {**self.variables, **self.values}
        return Surroundings(
            code=self.cell.around or self.cell.tree,
            source=self.source,
            values=values,
            step_reads=[*self.values.values(), *(call.callee for call in self.calls)],
            taken=values.keys(),
            recorded_lines=self.recorded_lines,
            untimed_lines=self.untimed_lines,
        )

    @functools.cached_property
    def _modules(self) -> dict[str, Any]:
        values = self._around.values.items()
        return {name: own for name, own in values if issubclass(type(own), types.ModuleType)}

    @functools.cached_property
    def _indexes(self) -> dict[str, int]:
        return {stand_in_name(index): index for index in range(len(self.calls))}

    @functools.cached_property
    def _read_by_functions(self) -> set[str]:
        return globals_read_by(self.variables.values())

    def _hides_a_global(self, cut: Cut) -> bool:
        """Whether a function that the step calls reads a global, which the cut would set late."""
        shared = self._read_by_functions.intersection(assigned_by(cut.body))
        roots = self._around.step_reads
        return bool(shared) and not shared.isdisjoint(globals_read_by(reachable(roots)))

    def _calls_model(self, node: ast.AST) -> bool:
        if not self.calls:  # the weights are plain tensors
            read = tensors_in(self.values.get(node.id)) if isinstance(node, ast.Name) else ()
            return any(tensor.requires_grad and tensor.is_leaf for tensor in read)
        return isinstance(node, ast.Call) and getattr(node.func, "id", None) in self._indexes

    def _typed(self, node: ast.expr, loss: str = "") -> str | None:
        """How the user typed a value that a new function must be passed."""
        name = node.func if isinstance(node, ast.Call) and not node.args else node
        if not isinstance(name, ast.Name) or not isinstance(name.ctx, ast.Load):
            return None
        if name.id in self.series or (name is node and name.id in self.constants):
            text = " ".join((ast.get_source_segment(self.cell.source, node) or "").split())
            return f"list({text})" if name.id in self.listed else text
        if name is not node or name.id in self._modules:
            return None
        if name.id in self._indexes:
            call = self.calls[self._indexes[name.id]]
            return call.callee.__name__ if call.definition else call.name
        if name.id == stand_in_name(len(self.calls)):
            return loss
        builtin = vars(builtins).get(name.id)
        return None if builtin and self._around.values.get(name.id, builtin) is builtin else name.id

    def _call_of(self, cut: Cut, span: Span | None) -> Call:
        scope = {**self._modules, "__builtins__": builtins, "__name__": "__main__"}
        return cut.call(scope, self.cell.filename, (span or self.source).comments())

    def _bind(self, body: list[ast.stmt], more_calls: int) -> Bind:
        """Lines that a graph holds as they are typed may read more than the repeat does."""
        known, read = self._around.values, names_in(body, ast.Load)
        more = {name: as_input(known[name]) for name in read if name in known}
        return self.binder(body, more | dict(self.values), len(self.calls) + more_calls)

    def _calls_function(self, lines: list[ast.stmt]) -> bool:
        once = (line for line in lines if not isinstance(line, ast.For))
        read = self._indexes.keys() & names_in(once, ast.Load)
        callees = (self.calls[self._indexes[name]].callee for name in read)
        return any(not isinstance(callee, torch.nn.Module) for callee in callees)

    @functools.cached_property
    def _graph_lines(self) -> GraphLines:
        """Where the step has no backward pass of its own, a function that it calls may."""
        return GraphLines(
            self._around,
            lambda line: any(map(self._calls_model, ast.walk(line))),
            losses_in if losses_in(self.body) else self._calls_function,
        )

    @functools.cached_property
    def _gathered(self) -> tuple[list[ast.stmt], Span | None]:
        return (body := copy.deepcopy(self.body)), self._graph_lines.among(body)

    def graph_obstacle(self) -> GraphObstacle | None:
        return self._graph_lines.obstacle_to(self._gathered[1], self.cell.filename)

    def _to_cut(self) -> tuple[list[ast.stmt], Span | None]:
        """A copy of the statements, in the order for a graph if they have one."""
        body, span = self._gathered
        return span.copy_with(body) if span else (copy.deepcopy(body), None)

    def _cut_loss(self, body: list[ast.stmt], span: Span | None) -> LossCut | None:
        given = stand_in_name(len(self.calls)), self._calls_model, self._typed, self._around
        made = cut_out(body, *given, span, self._read_by_functions)
        return None if made is None or self._hides_a_global(made.cut) else made

    def with_loss(self) -> WithLoss | None:
        body, span = self._to_cut()
        if (made := self._cut_loss(body, span)) is None and span is not None:
            made = self._cut_loss(body := copy.deepcopy(self.body), span := None)
        if made is None:
            return None
        inside = self._indexes.keys() & names_in(made.cut.arguments, ast.Load)
        return WithLoss(
            call=self._call_of(made.cut, span),
            source=made.source,
            bind=self._bind(returning_last(body), 1),
            inside=frozenset(map(self._indexes.__getitem__, inside)),
            is_one_call=made.is_one_call,
            in_a_graph=self.in_a_graph(with_loss=True) if span else None,
        )

    def in_a_graph(self, *, with_loss: bool = False) -> InAGraph | None:
        body, span = self._to_cut()
        if span is None or span.unsettling_line:
            return None
        lines, losses = span.lines, losses_in(span.lines)
        given = assigned_by([own for own in lines if not losses and self._calls_function([own])])
        made = self._cut_loss(body, span) if with_loss else None
        cut = span.cut(
            stand_in_name(len(self.calls) + with_loss),
            functools.partial(self._typed, loss=made.cut.name if made else ""),
            [*losses, *given, *self._read_by_functions],
        )
        if cut is None or self._hides_a_global(cut):
            return None
        return InAGraph(
            call=self._call_of(cut, span),
            source=span.with_lines(span.first, span.last, [cut.usage]),
            bind=self._bind(body, 1 + with_loss),
            varying=span.coefficients_among(cut.parameters),
        )
