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

from compile_magic.runtime.user_code import is_users
from compile_magic.step.cutting import cut_lines
from compile_magic.step.definition import Bind, InAGraph, RunStep, Step, WithLoss
from compile_magic.step.functions import code_of
from compile_magic.step.loss import LossCut, cut_out
from compile_magic.step.scopes import declared_in
from compile_magic.step.source import Source, free_name
from compile_magic.step.whole_graph import GraphLines, Span, losses_in

_LOSS, _GRAPH = "__loss__", "__graph__"
"""What a function that is cut calls in place of those lines."""


def _source_of(function: Any) -> ast.FunctionDef | None:
    """The syntax tree of a plain function of the user's, with its own line numbers."""
    if not isinstance(function, types.FunctionType) or function.__closure__:
        return None
    code = function.__code__
    if not is_users(code.co_filename) or code.co_flags & inspect.CO_GENERATOR:
        return None
    try:
        node = ast.parse(textwrap.dedent(inspect.getsource(code))).body[0]
    except (OSError, SyntaxError):
        return None
    is_plain = isinstance(node, ast.FunctionDef) and not node.decorator_list
    is_same = is_plain and getattr(node, "name", None) == code.co_name
    ast.increment_lineno(node, code.co_firstlineno - 1)
    return node if is_same and isinstance(node, ast.FunctionDef) else None


def _needs_no_host(statement: ast.stmt) -> bool:
    """Whether it is a docstring, or returns variables as they are."""
    plain = ast.Return | ast.Expr | ast.Name | ast.Tuple | ast.Constant | ast.Load
    return all(isinstance(part, plain) for part in ast.walk(statement))


class StepFunction:
    """One of a step's calls, if the code to paste can define its function again."""

    def __init__(
        self, step: Step, index: int, tree: ast.FunctionDef, models: Collection[str]
    ) -> None:
        self._step, self._index, self._tree = step, index, tree
        self._function: Any = step.calls[index].callee
        self._code = code = self._function.__code__
        self._source = Source(
            textwrap.dedent(inspect.getsource(code)).rstrip(), code.co_firstlineno
        )
        self._assigned = {*code.co_varnames, *code.co_cellvars, *declared_in(tree)}
        passed = (part.arg for part in ast.walk(tree.args) if isinstance(part, ast.arg))
        self._models, self._taken = {*models, *passed}, {*step.names, *self._assigned}

    @classmethod
    def all_of(cls, step: Step, models: Collection[str]) -> list[StepFunction]:
        """``models`` are the names by which the functions may call one."""
        found = []
        for index, call in enumerate(step.calls):
            tree = _source_of(call.callee)
            if tree and call.callee.__module__ == "__main__" and call.name == tree.name:
                found.append(cls(step, index, tree, models))
        return found

    def _calls_model(self, part: ast.AST) -> bool:
        return isinstance(part, ast.Call) and ast.unparse(part.func) in self._models

    def _typed(self, part: ast.expr) -> str | None:
        is_read = isinstance(part, ast.Name) and isinstance(part.ctx, ast.Load)
        return (
            part.id
            if isinstance(part, ast.Name) and is_read and part.id in self._assigned
            else None
        )

    def _cut_loss(self, node: ast.FunctionDef) -> LossCut | None:
        given = self._calls_model, self._typed, self._tree, self._source, self._taken
        return cut_out(node.body, _LOSS, *given)

    def _binder(self, node: ast.FunctionDef, stand_ins: list[str], outer: Bind, kept: int) -> Bind:
        """Its callees are the step's own, one for each of ``stand_ins``, and ``kept`` more."""
        function, index, count = self._function, self._index, len(self._step.calls)
        for argument in (part for part in ast.walk(node.args) if isinstance(part, ast.arg)):
            argument.annotation = None
        node.returns, node.args.defaults = None, []
        node.args.kw_defaults = [None] * len(node.args.kwonlyargs)
        returned = ast.increment_lineno(ast.parse(f"return {node.name}").body[0], node.lineno - 1)
        maker = code_of("make", stand_ins, [node, returned], self._code.co_filename)

        def bind(callees: Sequence[Callable[..., Any]]) -> RunStep:
            end = len(callees) - kept
            made: Any = types.FunctionType(maker, function.__globals__)(*callees[count:end])
            made.__defaults__, made.__kwdefaults__ = function.__defaults__, function.__kwdefaults__
            return outer([*callees[:index], made, *callees[index + 1 : count], *callees[end:]])

        return bind

    def with_loss(self) -> WithLoss | None:
        if (made := self._cut_loss(node := copy.deepcopy(self._tree))) is None:
            return None
        whole = self._step.in_a_graph
        around = whole and replace(whole, bind=self._binder(node, [_LOSS], whole.bind, 1))
        return WithLoss(
            call=made.cut.call(self._function.__globals__, self._code.co_filename, self._source),
            caller=str(made.source),
            bind=self._binder(node, [_LOSS], self._step.bind, 0),
            inside=frozenset([self._index]),
            in_a_graph=self.in_a_graph(with_loss=True) if self.in_a_graph() else around,
        )

    def in_a_graph(self, *, with_loss: bool = False) -> InAGraph | None:
        """None also if the whole function can be one, since none of its lines needs the host."""
        node, scope = copy.deepcopy(self._tree), self._function.__globals__

        def trains(lines: list[ast.stmt]) -> bool:
            parts = (part for line in lines for part in ast.walk(line))
            return bool(losses_in(lines)) and any(map(self._calls_model, parts))

        if (lines := GraphLines(scope, self._tree, ()).among(node.body, trains)) is None:
            return None
        if all(statement in lines or _needs_no_host(statement) for statement in node.body):
            return None
        span, names = Span(node.body, lines), {}
        if with_loss:
            made = self._cut_loss(node)
            if made is None or not span.holds_all_of(_LOSS):
                return None
            names[_LOSS] = made.cut.name
        cut = cut_lines(
            span.block,
            span.place,
            free_name("graphed_step", self._taken),
            _GRAPH,
            lambda part: names.get(getattr(part, "id", "")) or self._typed(part),
            self._tree,
        )
        if cut is None:
            return None
        return InAGraph(
            call=cut.call(scope, self._code.co_filename, self._source),
            caller=str(self._source.with_lines(span.first, span.last, [cut.usage])),
            bind=self._binder(node, [*names, _GRAPH], self._step.bind, 0),
        )
