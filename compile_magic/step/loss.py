"""Cut the lines from the model's call to the loss out of a training step, as one function.

Compiled together, the loss reads the logits as they are made, and no copy of them is kept.
"""

from __future__ import annotations

import ast
import inspect
import re
import textwrap
import types
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from compile_magic.runtime.user_code import is_users
from compile_magic.step.definition import Call, RunStep, Step, WithLoss
from compile_magic.step.functions import code_of
from compile_magic.step.source import Source, free_name

Typed = Callable[[ast.expr], str | None]
"""How the user typed a value that the new function must be passed; None for anything else."""


@dataclass(frozen=True)
class Cut:
    name: str
    parameters: list[str]
    body: list[ast.stmt]
    source: Source
    """The user's lines, with a call of the new function in place of its body."""
    is_one_call: bool

    def call(self, scope: dict[str, Any], filename: str) -> Call:
        text = textwrap.indent("\n".join(map(ast.unparse, self.body)), "    ")
        definition = f"def {self.name}({', '.join(self.parameters)}):\n{text}"
        code = code_of(self.name, self.parameters, self.body, filename)
        return Call(self.name, types.FunctionType(code, scope), definition)


def _names(nodes: Iterable[ast.AST], kind: type[ast.expr_context]) -> list[str]:
    found = (part for node in nodes for part in ast.walk(node))
    return list({n.id: 0 for n in found if isinstance(n, ast.Name) and isinstance(n.ctx, kind)})


def _blocks(body: list[ast.stmt]) -> Iterator[list[ast.stmt]]:
    yield body
    for statement in body:
        if isinstance(statement, ast.With | ast.For | ast.While | ast.If):
            yield from _blocks(statement.body)


def _backward_in(statement: ast.stmt) -> ast.Call | None:
    call = statement.value if isinstance(statement, ast.Expr | ast.Return) else None
    is_it = isinstance(call, ast.Call) and getattr(call.func, "attr", None) == "backward"
    return call if is_it and isinstance(call, ast.Call) else None


def _name_the_loss(block: list[ast.stmt], calls_model: Callable[[ast.AST], bool]) -> list[str]:
    """Turn ``f(model(x)).backward()`` into two statements. Gives the line that then follows."""
    for index, statement in enumerate(block):
        call = _backward_in(statement)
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
    passes = [call for block in _blocks(body) for call in filter(None, map(_backward_in, block))]
    wanted = set(_names(passes, ast.Load)) if len(passes) == 1 else set()
    for block in _blocks(body):
        start = stop = None
        for index, statement in enumerate(block):
            if not isinstance(statement, ast.Assign | ast.AugAssign):
                if stop is not None:
                    break
                start = None
                continue
            if start is None and any(map(calls_model, ast.walk(statement))):
                start = index
            if start is not None and wanted.intersection(_names([statement], ast.Store)):
                stop = index + 1
        if stop is not None:
            return block, slice(start, stop)
    return None


class _Parameters(ast.NodeTransformer):
    """Replaces what the statements take from outside by parameters."""

    def __init__(self, typed: Typed, taken: Collection[str]) -> None:
        self._typed, self._taken = typed, taken
        self.own: set[str] = set()
        self.found: dict[str, tuple[str, ast.expr]] = {}
        """By its text as typed, each parameter's name and argument."""

    def visit(self, node: ast.AST) -> Any:
        is_own = isinstance(node, ast.Name) and node.id in self.own
        if not isinstance(node, ast.expr) or is_own or (text := self._typed(node)) is None:
            return super().visit(node)
        if text not in self.found:
            name = re.sub(r"\W+", "_", text).strip("_")[:24].rstrip("_")
            used = {*self._taken, *(name for name, _ in self.found.values())}
            if not text.isidentifier() and (name in used or not name.isidentifier()):
                name = f"value_{len(self.found)}"
            self.found[text] = text if text.isidentifier() else name, node
        return ast.copy_location(ast.Name(self.found[text][0], ast.Load()), node)


def cut_out(
    body: list[ast.stmt],
    stand_in: str,
    calls_model: Callable[[ast.AST], bool],
    typed: Typed,
    around: ast.AST,
    source: Source,
    taken: Container[str],
) -> Cut | None:
    """Replace the lines from the model's call to the loss with a call of ``stand_in``.

    ``around`` is all of the user's code, ``source`` the text of ``body``, and ``taken`` the names
    that the new function cannot have.
    """
    following = [line for block in _blocks(body) for line in _name_the_loss(block, calls_model)]
    if (found := _region(body, calls_model)) is None:
        return None
    block, span = found
    lines = block[span]
    last = lines[-1].end_lineno or lines[-1].lineno
    starts = [(line.lineno, line.col_offset) for line in lines]
    others = ((s.lineno, s.col_offset) for s in ast.walk(around) if isinstance(s, ast.stmt))
    if any(starts[0] < start < starts[-1] and start not in starts for start in others):
        return None  # a line between them that is not timed, such as a print, may need their values
    parameters = _Parameters(typed, _names([around], ast.Load) + _names(lines, ast.Store))
    for line in lines:
        inner = (n.target for n in ast.walk(line) if isinstance(n, ast.comprehension))
        parameters.own.update(_names(inner, ast.Store))
        if isinstance(line, ast.AugAssign) and isinstance(line.target, ast.Name):
            parameters.visit(ast.copy_location(ast.Name(line.target.id, ast.Load()), line))
        parameters.visit(line)
        parameters.own.update(_names([line], ast.Store))
    first = lines[0].lineno
    loops = (node for node in ast.walk(around) if isinstance(node, ast.For | ast.While))
    repeats = any(node.lineno <= first <= (node.end_lineno or 0) for node in loops)
    names = (node for node in ast.walk(around) if isinstance(node, ast.Name))
    outside = (node for node in names if node.lineno > last or (repeats and node.lineno < first))
    read = {*_names(outside, ast.Load), *(["loss"] if following else [])}
    read.update(parameters.found if repeats else ())  # the next pass starts from these
    results = ", ".join(name for name in _names(lines, ast.Store) if name in read)
    if not results:
        return None

    def at_the_end(text: str) -> Any:
        return ast.increment_lineno(ast.parse(text).body[0], last - 1)

    block[span] = [use := at_the_end(f"{results} = {stand_in}()")]
    use.value.args = [argument for _, argument in parameters.found.values()]
    calls = [part for line in lines for part in ast.walk(line) if isinstance(part, ast.Call)]
    name = free_name("forward_and_loss", taken)
    usage = [f"{results} = {name}({', '.join(parameters.found)})", *following]
    return Cut(
        name,
        [name for name, _ in parameters.found.values()],
        [*lines, at_the_end(f"return {results}")],
        source.with_lines(lines[0], lines[-1], usage),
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

    cut = cut_out(node.body, "__loss__", calls_model, typed, around, source, {*step.names, *local})
    if cut is None:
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

    call = cut.call(function.__globals__, code.co_filename)
    return WithLoss(call=call, caller=str(cut.source), bind=bind, inside=frozenset([index]))
