"""Cut the lines from the model's call to the loss out of a training step, as one function.

Compiled together, the loss reads the logits as they are made, and no copy of them is kept.
"""

from __future__ import annotations

import ast
import inspect
import textwrap
import types
from collections.abc import Callable, Collection, Container, Sequence
from dataclasses import dataclass
from typing import Any

from compile_magic.runtime.user_code import is_users
from compile_magic.step.cutting import (
    Cut,
    Typed,
    TypedLines,
    blocks_in,
    cut_lines,
    names_in,
)
from compile_magic.step.definition import RunStep, Step, WithLoss
from compile_magic.step.functions import code_of
from compile_magic.step.source import Source, free_name


@dataclass(frozen=True)
class LossCut:
    cut: Cut
    source: Source
    """The user's lines, with a call of the new function in place of its body."""
    is_one_call: bool


def backward_in(statement: ast.stmt) -> ast.Call | None:
    call = statement.value if isinstance(statement, ast.Expr | ast.Return) else None
    is_it = isinstance(call, ast.Call) and getattr(call.func, "attr", None) == "backward"
    return call if is_it and isinstance(call, ast.Call) else None


def _name_the_loss(block: list[ast.stmt], calls_model: Callable[[ast.AST], bool]) -> list[str]:
    """Turn ``f(model(x)).backward()`` into two statements. Gives the line that then follows."""
    for index, statement in enumerate(block):
        call = backward_in(statement)
        holder: Any = call and call.func
        if call is not None and any(map(calls_model, ast.walk(holder.value))):
            named = ast.Assign([ast.Name("loss", ast.Store())], holder.value)
            block.insert(index, ast.fix_missing_locations(ast.copy_location(named, statement)))
            holder.value = ast.copy_location(ast.Name("loss", ast.Load()), statement)
            return [ast.unparse(call)]
    return []


def _region(
    body: list[ast.stmt], calls_model: Callable[[ast.AST], bool]
) -> tuple[list[ast.stmt], slice] | None:
    """The assignments in a row that lead from the model to what the one backward pass takes."""
    passes = [call for block in blocks_in(body) for call in filter(None, map(backward_in, block))]
    wanted = set(names_in(passes, ast.Load)) if len(passes) == 1 else set()
    for block in blocks_in(body):
        start = stop = None
        for index, statement in enumerate(block):
            if not isinstance(statement, ast.Assign | ast.AugAssign):
                if stop is not None:
                    break
                start = None
                continue
            if start is None and any(map(calls_model, ast.walk(statement))):
                start = index
            if start is not None and wanted.intersection(names_in([statement], ast.Store)):
                stop = index + 1
        if stop is not None:
            return block, slice(start, stop)
    return None


def cut_out(
    body: list[ast.stmt],
    stand_in: str,
    calls_model: Callable[[ast.AST], bool],
    typed: Typed,
    around: ast.AST,
    source: Source,
    taken: Container[str],
) -> LossCut | None:
    """Replace the lines from the model's call to the loss with a call of ``stand_in``.

    ``around`` is all of the user's code, ``source`` the text of ``body``, and ``taken`` the names
    that the new function cannot have.
    """
    following = [line for block in blocks_in(body) for line in _name_the_loss(block, calls_model)]
    if (found := _region(body, calls_model)) is None:
        return None
    block, span = found
    lines = block[span]
    if TypedLines(around).has_untimed_among(lines):  # it may need their values
        return None
    name, wanted = free_name("forward_and_loss", taken), ["loss"] if following else []
    cut = cut_lines(block, span, name, stand_in, typed, around, wanted)
    calls = [part for line in lines for part in ast.walk(line) if isinstance(part, ast.Call)]
    return LossCut(
        cut,
        source.with_lines(lines[0], lines[-1], [cut.usage, *following]),
        len(lines) == 1 and calls == [getattr(lines[0], "value", None)],
    )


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


def in_a_function(step: Step, index: int, models: Collection[str]) -> WithLoss | None:
    """Cut the model and loss out of the step's call ``index``, a function like ``train_step``."""
    function: Any = step.calls[index].callee
    if (node := _source_of(function)) is None or (around := _source_of(function)) is None:
        return None
    code = function.__code__
    if function.__module__ != "__main__" or step.calls[index].name != code.co_name:
        return None  # the code to paste could not define it again
    source = Source(textwrap.dedent(inspect.getsource(code)).rstrip(), code.co_firstlineno)
    local = {*code.co_varnames, *code.co_cellvars}
    passed = {part.arg for part in ast.walk(node.args) if isinstance(part, ast.arg)}

    def calls_model(part: ast.AST) -> bool:
        return isinstance(part, ast.Call) and ast.unparse(part.func) in {*models, *passed}

    def typed(part: ast.expr) -> str | None:
        is_read = isinstance(part, ast.Name) and isinstance(part.ctx, ast.Load)
        return part.id if isinstance(part, ast.Name) and is_read and part.id in local else None

    taken = {*step.names, *local}
    if (made := cut_out(node.body, "__loss__", calls_model, typed, around, source, taken)) is None:
        return None
    for argument in (part for part in ast.walk(node.args) if isinstance(part, ast.arg)):
        argument.annotation = None
    node.returns, node.args.defaults = None, []
    node.args.kw_defaults = [None] * len(node.args.kwonlyargs)
    returned = ast.increment_lineno(ast.parse(f"return {node.name}").body[0], node.lineno - 1)
    maker = code_of("make", ["__loss__"], [node, returned], code.co_filename)

    def bind(callees: Sequence[Callable[..., Any]]) -> RunStep:
        *own, stand_in = callees
        made: Any = types.FunctionType(maker, function.__globals__)(stand_in)
        made.__defaults__, made.__kwdefaults__ = function.__defaults__, function.__kwdefaults__
        return step.bind([*own[:index], made, *own[index + 1 :]])

    call = made.cut.call(function.__globals__, code.co_filename, source)
    return WithLoss(call=call, caller=str(made.source), bind=bind, inside=frozenset([index]))
