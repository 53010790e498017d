"""Cut the loss, or the lines of one CUDA graph, out of a function such as ``train_step``."""

from __future__ import annotations

import ast
import copy
import inspect
import textwrap
import types
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any

import torch

from compile_magic.step.cutting import Cut, backward_in
from compile_magic.step.definition import (
    Bind,
    Call,
    GraphObstacle,
    InAGraph,
    RunStep,
    Step,
    WithLoss,
)
from compile_magic.step.functions import code_of
from compile_magic.step.loss import LossCut, cut_out
from compile_magic.step.redefinable import (
    class_of,
    function_with,
    is_defined_by,
    source_of,
    source_of_callee,
)
from compile_magic.step.scopes import assigned_by, declared_in
from compile_magic.step.source import Source, free_name
from compile_magic.step.span import Span
from compile_magic.step.surroundings import Surroundings
from compile_magic.step.whole_graph import GraphLines

_LOSS, _GRAPH = "__loss__", "__graph__"
"""What a function that is cut calls in place of those lines."""


def _running_as(function: types.FunctionType, other: types.FunctionType, run: RunStep) -> RunStep:
    """While the step runs, whatever calls ``function`` gets the code of the ``other``."""

    def step() -> Any:
        before = function.__code__, function.__kwdefaults__
        try:
            function.__code__, function.__kwdefaults__ = other.__code__, other.__kwdefaults__
            return run()
        finally:
            function.__code__, function.__kwdefaults__ = before

    return step


def _needs_no_host(statement: ast.stmt) -> bool:
    """Whether it is a docstring, or returns variables as they are."""
    plain = ast.Return | ast.Expr | ast.Name | ast.Tuple | ast.Constant | ast.Load
    return all(isinstance(part, plain) for part in ast.walk(statement))


class StepFunction:
    """A function that a step runs, and that the code to paste can define again."""

    def __init__(
        self,
        step: Step,
        callee: Any,
        index: int | None,
        tree: ast.FunctionDef,
        models: Collection[str],
    ) -> None:
        """``index`` is its place among the step's calls, unless other code calls it."""
        self._step, self._index, self._tree = step, index, tree
        self._function, self._class = getattr(callee, "__func__", callee), class_of(callee)
        self._owner = getattr(callee, "__self__", None)
        self._code = code = self._function.__code__
        self._assigned = {*code.co_varnames, *code.co_cellvars, *declared_in(tree)}
        self._typed_in = step.source if is_defined_by(step, code) else None
        """The step's lines, if they define it. What they assign is new at each pass."""
        self._assigned.update(assigned_by(ast.parse(str(self._typed_in or "")).body))
        passed = (part.arg for part in ast.walk(tree.args) if isinstance(part, ast.arg))
        self._models = {*models, *passed}
        owner = {"self": self._owner} if self._class and code.co_varnames[0] == "self" else {}
        self._around = Surroundings(
            code=tree,
            source=Source(textwrap.dedent(inspect.getsource(code)).rstrip(), code.co_firstlineno),
            values=self._function.__globals__ | owner,
            step_reads=[*step.inputs, *step.state],
            unknown=self._assigned - owner.keys(),
            taken={*step.names, *self._assigned},
        )
        self._graph_lines = GraphLines(self._around, self._is_work)

    @classmethod
    def all_of(cls, step: Step, models: Collection[str]) -> list[StepFunction]:
        """``models`` are the names by which the functions may call one."""
        found = []
        for index, call in enumerate(step.calls):
            tree = source_of_callee(call.callee)
            is_named = tree and (call.name == tree.name or class_of(call.callee))
            if tree and is_named and call.callee.__module__ == "__main__":
                found.append(cls(step, call.callee, index, tree, models))
        return found

    @classmethod
    def inside(
        cls, step: Step, code: types.CodeType, objects: Sequence[Any], models: Collection[str]
    ) -> StepFunction | None:
        """The one among the step's ``objects`` with this code, unless the step calls it itself."""
        if any(getattr(call.callee, "__code__", None) is code for call in step.calls):
            return None
        callee = function_with(code, step, objects)
        if (tree := source_of_callee(callee)) is None:
            return None
        return cls(step, callee, None, tree, models) if callee.__module__ == "__main__" else None

    def _calls_model(self, part: ast.AST) -> bool:
        if not isinstance(part, ast.Call):
            return False
        callee = self._around.value(part.func)
        is_module = isinstance(getattr(callee, "__self__", callee), torch.nn.Module)
        is_own = is_module and ast.unparse(part.func).startswith("self.")
        return (
            ast.unparse(part.func) in self._models
            or (is_own and self._around.leads_to_weights(part.func))
            or self._helper_calls_model(part, {self._function})
        )

    def _helper_calls_model(self, call: ast.Call, seen: set[Any]) -> bool:
        """Whether it calls a function of the user's that is given a model, or calls one."""
        callee = self._around.value(call.func)
        function = getattr(callee, "__func__", callee)
        if (tree := source_of(function)) is None or function in seen:
            return False
        seen.add(function)
        given = (self._around.value(own) for own in (*call.args, *(k.value for k in call.keywords)))
        calls = [own for own in ast.walk(tree) if isinstance(own, ast.Call)]
        values = (*given, *(self._around.value(own.func) for own in calls))
        return any(
            isinstance(own, torch.nn.Module) and self._around.has_weights(own) for own in values
        ) or any(self._helper_calls_model(own, seen) for own in calls)

    def _typed(self, part: ast.expr) -> str | None:
        is_read = isinstance(part, ast.Name) and isinstance(part.ctx, ast.Load)
        return (
            part.id
            if isinstance(part, ast.Name) and is_read and part.id in self._assigned
            else None
        )

    def _cut_loss(self, node: ast.FunctionDef, span: Span | None) -> LossCut | None:
        return cut_out(node.body, _LOSS, self._calls_model, self._typed, self._around, span)

    def _binder(self, node: ast.FunctionDef, stand_ins: list[str], outer: Bind, kept: int) -> Bind:
        """Its callees are the step's own, one for each of ``stand_ins``, and ``kept`` more."""
        function, index, count = self._function, self._index, len(self._step.calls)
        owner = self._owner
        own = copy.deepcopy(node.args)
        for argument in (part for part in ast.walk(own) if isinstance(part, ast.arg)):
            argument.annotation = None
        own.kwonlyargs += map(ast.arg, stand_ins)
        own.defaults, own.kw_defaults = [], [None] * len(own.kwonlyargs)
        code = code_of(node.name, [ast.unparse(own)], node.body, self._code.co_filename)

        def bind(callees: Sequence[Callable[..., Any]]) -> RunStep:
            end = len(callees) - kept
            made: Any = types.FunctionType(code, function.__globals__, None, function.__defaults__)
            given = dict(zip(stand_ins, callees[count:end], strict=True))
            made.__kwdefaults__ = (function.__kwdefaults__ or {}) | given
            if index is None:
                return _running_as(function, made, outer([*callees[:count], *callees[end:]]))
            made = made if owner is None else types.MethodType(made, owner)
            return outer([*callees[:index], made, *callees[index + 1 : count], *callees[end:]])

        return bind

    def _is_work(self, statement: ast.stmt) -> bool:
        """Whether it works something out with a model, itself or by way of a function."""
        values = (own.value for own in ast.walk(statement) if isinstance(own, ast.Assign))
        passes = filter(None, [backward_in(statement)])
        parts = (part for value in (*values, *passes) for part in ast.walk(value))
        return any(
            self._calls_model(part) or self._around.leads_to_weights(part.func)
            for part in parts
            if isinstance(part, ast.Call)
        )

    def _gathered(self) -> tuple[ast.FunctionDef, Span | None]:
        """A copy of the function, in the order for a graph if it has one."""
        return (node := copy.deepcopy(self._tree)), self._graph_lines.among(node.body)

    @property
    def graph_obstacle(self) -> GraphObstacle | None:
        return self._graph_lines.obstacle_to(self._gathered()[1], self._code.co_filename)

    def _call_of(self, cut: Cut, span: Span | None) -> Call:
        comments = (span or self._around.source).comments()
        return cut.call(self._function.__globals__, self._code.co_filename, comments)

    def _step_with(self, source: Source) -> Source | None:
        """The step's lines with a new definition, if they hold the old one."""
        if (typed := self._typed_in) is None:
            return None
        rows = self._around.source.numbers
        text = textwrap.indent(str(source), typed.between(rows[0], rows[-1]).indent)
        return typed.with_rows(rows[0], rows[-1], [Source(text)])

    def _redefined(self, source: Source) -> str | None:
        """A method is defined as a function, and put in its class."""
        if self._typed_in is not None:
            return None
        if self._class is None:
            return str(source)
        own, name = self._tree.name, free_name(self._tree.name, self._step.names)
        text = str(source).replace(f"def {own}(", f"def {name}(", 1)
        return f"{text}\n\n{self._class.__name__}.{own} = {name}"

    def with_loss(self) -> WithLoss | None:
        node, span = self._gathered()
        if (made := self._cut_loss(node, span)) is None and span is not None:
            made = self._cut_loss(node := copy.deepcopy(self._tree), span := None)
        if made is None:
            return None
        whole = None if self._typed_in else self._step.in_a_graph
        around = whole and replace(whole, bind=self._binder(node, [_LOSS], whole.bind, 1))
        if self.in_a_graph():
            around = self.in_a_graph(with_loss=True) if span else None
        return WithLoss(
            call=self._call_of(made.cut, span),
            source=self._step_with(made.source),
            caller=self._redefined(made.source),
            bind=self._binder(node, [_LOSS], self._step.bind, 0),
            inside=frozenset([] if self._index is None else [self._index]),
            in_a_graph=around,
        )

    def in_a_graph(self, *, with_loss: bool = False) -> InAGraph | None:
        """None also if none of its lines needs the host, so that the step's graph can hold it."""
        node, span = self._gathered()
        if span is None or span.unsettling_line:
            return None
        is_whole = all(own in span.lines or _needs_no_host(own) for own in node.body)
        is_whole &= self._typed_in is None
        is_whole &= self._index is not None or self._step.in_a_graph is not None
        if is_whole and span.is_as_typed and not span.coefficients_among(self._assigned):
            return None
        made = self._cut_loss(node, span) if with_loss else None
        names = {_LOSS: made.cut.name} if made else {}
        cut = span.cut(_GRAPH, lambda part: names.get(getattr(part, "id", "")) or self._typed(part))
        if cut is None:
            return None
        edited = span.with_lines(span.first, span.last, [cut.usage])
        return InAGraph(
            call=self._call_of(cut, span),
            source=self._step_with(edited),
            caller=self._redefined(edited),
            bind=self._binder(node, [*names, _GRAPH], self._step.bind, 0),
            varying=span.coefficients_among(cut.parameters),
        )
