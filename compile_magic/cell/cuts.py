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
from compile_magic.step.cutting import Cut, cut_lines, names_in
from compile_magic.step.definition import Bind, Call, InAGraph, WithLoss
from compile_magic.step.loss import LossCut, cut_out
from compile_magic.step.scopes import assigned_by, globals_read_by
from compile_magic.step.source import Source, free_name
from compile_magic.step.whole_graph import GraphLines, Span, losses_in


def stand_in_name(index: int) -> str:
    """What a repeated step calls in place of its call of this number."""
    return f"__call_{index}__"


@dataclass(frozen=True, kw_only=True)
class Cuts:
    """Its methods take the statements of a repeated step, and leave them as they are."""

    cell: Cell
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
    variables: Mapping[str, Any]
    """All of the user's, also those that the step does not read."""
    binder: Callable[[list[ast.stmt], int], Bind]
    """Given statements and the number of their stand-ins."""

    @property
    def _around(self) -> ast.AST:
        return self.cell.around or self.cell.tree

    @functools.cached_property
    def _modules(self) -> dict[str, Any]:
        return {n: v for n, v in self.values.items() if isinstance(v, types.ModuleType)}

    @functools.cached_property
    def _indexes(self) -> dict[str, int]:
        return {stand_in_name(index): index for index in range(len(self.calls))}

    @functools.cached_property
    def _taken(self) -> set[str]:
        return {*self.variables, *self.values}

    @functools.cached_property
    def _read_by_functions(self) -> set[str]:
        return globals_read_by(self.variables.values())

    def _hides_a_global(self, cut: Cut) -> bool:
        """Whether a function that the step calls reads a global, which the cut would set late."""
        shared = self._read_by_functions.intersection(assigned_by(cut.body))
        roots = [*self.values.values(), *(call.callee for call in self.calls)]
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
            return self.calls[self._indexes[name.id]].name
        if name.id == stand_in_name(len(self.calls)):
            return loss
        builtin = vars(builtins).get(name.id)
        return None if builtin and self.values.get(name.id, builtin) is builtin else name.id

    def _call_of(self, cut: Cut) -> Call:
        scope = {**self._modules, "__builtins__": builtins, "__name__": "__main__"}
        return cut.call(scope, self.cell.filename, self.source)

    def _cut_loss(self, body: list[ast.stmt]) -> LossCut | None:
        stand_in = stand_in_name(len(self.calls))
        given = self._calls_model, self._typed, self._around, self.source, self._taken
        made = cut_out(body, stand_in, *given, wanted=self._read_by_functions)
        return None if made is None or self._hides_a_global(made.cut) else made

    def with_loss(self, body: list[ast.stmt], as_typed: list[ast.stmt]) -> WithLoss | None:
        """``body`` returns its last value, and ``as_typed`` is the same without that."""
        if (made := self._cut_loss(body := copy.deepcopy(body))) is None:
            return None
        inside = self._indexes.keys() & names_in(made.cut.arguments, ast.Load)
        return WithLoss(
            call=self._call_of(made.cut),
            source=made.source,
            bind=self.binder(body, len(self.calls) + 1),
            inside=frozenset(map(self._indexes.__getitem__, inside)),
            is_one_call=made.is_one_call,
            in_a_graph=self.in_a_graph(as_typed, with_loss=True),
        )

    def _calls_function(self, lines: list[ast.stmt]) -> bool:
        read = self._indexes.keys() & names_in(lines, ast.Load)
        callees = (self.calls[self._indexes[name]].callee for name in read)
        return any(not isinstance(callee, torch.nn.Module) for callee in callees)

    def _trains(self, lines: list[ast.stmt]) -> bool:
        """Whether they go from the model to a backward pass, or call a function that may."""
        calls_model = any(self._calls_model(part) for line in lines for part in ast.walk(line))
        return calls_model and (self._calls_function(lines) or bool(losses_in(lines)))

    def in_a_graph(self, body: list[ast.stmt], *, with_loss: bool = False) -> InAGraph | None:
        body, count = copy.deepcopy(body), len(self.calls)
        lines = GraphLines(self.values, self._around, self.recorded_lines).among(body, self._trains)
        if lines is None or any(call.definition for call in self.calls):
            return None
        span, losses, loss_name = Span(body, lines), losses_in(lines), ""
        giving = [lines[-1], *(own for own in lines if self._calls_function([own]) and not losses)]
        given = assigned_by([own for own in giving if not isinstance(own, ast.For)])
        wanted = [*losses, *given, *self._read_by_functions]
        if with_loss:
            made, count = self._cut_loss(body), count + 1
            if made is None or not span.holds_all_of(stand_in_name(count - 1)):
                return None
            loss_name = made.cut.name
        cut = cut_lines(
            span.block,
            span.place,
            free_name("graphed_step", self._taken),
            stand_in_name(count),
            functools.partial(self._typed, loss=loss_name),
            self._around,
            wanted,
        )
        if cut is None or self._hides_a_global(cut):
            return None
        return InAGraph(
            call=self._call_of(cut),
            source=self.source.with_lines(span.first, span.last, [cut.usage]),
            bind=self.binder(body, count + 1),
        )
