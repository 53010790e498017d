"""Cut the lines from the model's call to the loss out of a training step, as one function.

Compiled together, the loss reads the logits as they are made, and no copy of them is kept.
"""

from __future__ import annotations

import ast
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from compile_magic.step.cutting import (
    Cut,
    Typed,
    backward_in,
    blocks_in,
    cut_lines,
    has_untimed_among,
    names_in,
)
from compile_magic.step.source import Source, free_name
from compile_magic.step.span import Span
from compile_magic.step.surroundings import Surroundings


@dataclass(frozen=True)
class LossCut:
    cut: Cut
    source: Source
    """The user's lines, with a call of the new function in place of its body."""
    is_one_call: bool


def _only_assigns(statement: ast.stmt) -> bool:
    kinds = ast.Assign | ast.AugAssign | ast.If | ast.With
    return all(isinstance(own, kinds) for own in ast.walk(statement) if isinstance(own, ast.stmt))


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
    body: list[ast.stmt], calls_model: Callable[[ast.AST], bool], *, with_blocks: bool
) -> tuple[list[ast.stmt], slice] | None:
    """The assignments in a row that lead from the model to what the one backward pass takes.

    ``with_blocks`` lets an ``if`` or a ``with`` of assignments be among them.
    """
    passes = [call for block in blocks_in(body) for call in filter(None, map(backward_in, block))]
    wanted = set(names_in(passes, ast.Load)) if len(passes) == 1 else set()
    for block in blocks_in(body):
        start = stop = None
        for index, statement in enumerate(block):
            is_among = with_blocks and start is not None and _only_assigns(statement)
            if not (is_among or isinstance(statement, ast.Assign | ast.AugAssign)):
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
    around: Surroundings,
    gathered: Span | None,
    wanted: Collection[str] = (),
) -> LossCut | None:
    """Replace the lines from the model's call to the loss with a call of ``stand_in``.

    If the lines for a graph were ``gathered`` in ``body``, they must be among those. ``wanted`` are
    variables that other code may read.
    """
    following = [line for block in blocks_in(body) for line in _name_the_loss(block, calls_model)]
    if (found := _region(body, calls_model, with_blocks=gathered is not None)) is None:
        return None
    block, span = found
    lines = block[span]
    # A line among them that is not timed may need their values.
    if not gathered.holds(lines) if gathered else has_untimed_among(lines, around.code):
        return None
    wanted = [*wanted, *(["loss"] if following else [])]
    wanted += [*gathered.read_by_moved_lines, *gathered.kept_under_new_names] if gathered else []
    name = free_name("forward_and_loss", around.taken)
    if (cut := cut_lines(block, span, name, stand_in, typed, around.code, wanted)) is None:
        return None
    calls = [part for line in lines for part in ast.walk(line) if isinstance(part, ast.Call)]
    return LossCut(
        cut,
        (gathered or around.source).with_lines(lines[0], lines[-1], [cut.usage, *following]),
        len(lines) == 1 and calls == [getattr(lines[0], "value", None)],
    )
