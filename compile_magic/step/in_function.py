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

from compile_magic.runtime.user_code import is_users
from compile_magic.state.reach import names_in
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
from compile_magic.step.scopes import declared_in
from compile_magic.step.source import Source, free_name
from compile_magic.step.span import Span
from compile_magic.step.surroundings import Surroundings
from compile_magic.step.whole_graph import GraphLines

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


def _class_of(method: Any) -> type | None:
    """The class that defines a method, if that has its name among the user's variables."""
    if not isinstance(method, types.MethodType) or isinstance(method.__self__, type):
        return None
    function: Any = method.__func__
    name, kinds = function.__name__, type(method.__self__).__mro__
    kind = next((own for own in kinds if vars(own).get(name) is function), None)
    if kind is None or function.__globals__.get(kind.__name__) is not kind:
        return None
    # Outside the class, a private name such as ``self.__steps`` would be another.
    is_private = any(own.startswith(f"_{kind.__name__}__") for own in names_in(function.__code__))
    return None if is_private or name.startswith("__") else kind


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
        callee: Any = step.calls[index].callee
        self._function, self._class = getattr(callee, "__func__", callee), _class_of(callee)
        self._owner = getattr(callee, "__self__", None)
        self._code = code = self._function.__code__
        self._assigned = {*code.co_varnames, *code.co_cellvars, *declared_in(tree)}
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
            tree = _source_of(getattr(call.callee, "__func__", call.callee))
            is_named = tree and (call.name == tree.name or _class_of(call.callee))
            if tree and is_named and call.callee.__module__ == "__main__":
                found.append(cls(step, index, tree, models))
        return found

    def _calls_model(self, part: ast.AST) -> bool:
        if not isinstance(part, ast.Call):
            return False
        callee = self._around.value(part.func)
        is_module = isinstance(getattr(callee, "__self__", callee), torch.nn.Module)
        is_own = is_module and ast.unparse(part.func).startswith("self.")
        return ast.unparse(part.func) in self._models or (
            is_own and self._around.leads_to_weights(part.func)
        )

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

    def _redefined(self, source: Source) -> str:
        """A method is defined as a function, and put in its class."""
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
        whole = self._step.in_a_graph
        around = whole and replace(whole, bind=self._binder(node, [_LOSS], whole.bind, 1))
        if self.in_a_graph():
            around = self.in_a_graph(with_loss=True) if span else None
        return WithLoss(
            call=self._call_of(made.cut, span),
            caller=self._redefined(made.source),
            bind=self._binder(node, [_LOSS], self._step.bind, 0),
            inside=frozenset([self._index]),
            in_a_graph=around,
        )

    def in_a_graph(self, *, with_loss: bool = False) -> InAGraph | None:
        """None also if the whole function can be one, since none of its lines needs the host."""
        node, span = self._gathered()
        if span is None or span.unsettling_line:
            return None
        is_whole = all(own in span.lines or _needs_no_host(own) for own in node.body)
        if is_whole and span.is_as_typed and not span.coefficients_among(self._assigned):
            return None
        made = self._cut_loss(node, span) if with_loss else None
        names = {_LOSS: made.cut.name} if made else {}
        cut = span.cut(_GRAPH, lambda part: names.get(getattr(part, "id", "")) or self._typed(part))
        if cut is None:
            return None
        return InAGraph(
            call=self._call_of(cut, span),
            caller=self._redefined(span.with_lines(span.first, span.last, [cut.usage])),
            bind=self._binder(node, [*names, _GRAPH], self._step.bind, 0),
            varying=span.coefficients_among(cut.parameters),
        )
