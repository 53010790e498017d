"""The lines of a step that are to be one CUDA graph, with those that go before and after them."""

from __future__ import annotations

import ast
import copy
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from compile_magic.step.cutting import (
    Cut,
    Typed,
    cut_lines,
    encloses,
    is_passed,
    mark_passed,
    place_of,
    placed_at,
)
from compile_magic.step.fitting import Fit, Use
from compile_magic.step.host import Host
from compile_magic.step.reordering import Effects
from compile_magic.step.source import Source, free_name
from compile_magic.step.surroundings import Surroundings

Lines = list[ast.stmt]


@dataclass(eq=False)
class BlockLine:
    """One statement of a block."""

    typed: ast.stmt
    timed: Lines
    """What a repeat runs of it."""
    text: Source
    """Its rows, with the comments above it."""
    effects: Effects
    is_new: bool = False

    def renamed(self, old: str, new: str, own: set[str], around: Surroundings) -> BlockLine:
        if old not in self.effects.reads:
            return self
        typed, timed = copy.deepcopy(self.typed), copy.deepcopy(self.timed)
        for node in (part for statement in (typed, *timed) for part in ast.walk(statement)):
            if isinstance(node, ast.Name) and node.id == old:
                node.id = new
        rows = around.source.between(self.text.first_line, place_of(typed)[2])
        text = rows.with_lines(typed, typed, ast.unparse(typed).split("\n"))
        return BlockLine(typed, timed, text, Effects(typed, own, around))


@dataclass
class Order:
    """A block's lines from some start on, each on its side of the graph."""

    before: list[BlockLine] = field(default_factory=list)
    inside: list[BlockLine] = field(default_factory=list)
    after: list[BlockLine] = field(default_factory=list)
    fits: list[Fit] = field(default_factory=list)

    @property
    def statements(self) -> Lines:
        return [statement for line in self.inside for statement in line.timed]


def _parts_not_passed(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    for node in (own for own in nodes if not is_passed(own)):
        yield node
        yield from _parts_not_passed(ast.iter_child_nodes(node))


class Span:
    """The lines of a graph in a step's ``block``, which has been put in their order."""

    def __init__(self, block: Lines, order: Order, host: Host, unsettling: int | None) -> None:
        self.unsettling_line = unsettling
        """The number of one outside them that changes, at each step, what they read."""
        self.block, self._order, self._around, self._host = block, order, host.around, host
        self.first, self.last = order.inside[0].typed, order.inside[-1].typed
        self._before = [own for own in block if place_of(own)[:2] < place_of(self.first)[:2]]
        self._before += [own for line in order.before for own in line.timed]
        self._after = [own for line in order.after for own in line.timed]
        self._after += [own for own in block if place_of(own)[:2] >= place_of(self.last)[2:]]
        block[:] = [*self._before, *order.statements, *self._after]
        self._moved = [*order.before, *order.after]
        self.read_by_moved_lines = {name for line in self._moved for name in line.effects.reads}
        self.kept_under_new_names = {
            name for line in order.inside if line.is_new for name in line.effects.reads
        }
        self._pass_indexes_on_the_device()
        parts = (part for line in self.lines for part in ast.walk(line))
        self.is_as_typed = not (self._moved or any(map(is_passed, parts)))

    @property
    def _place(self) -> slice:
        return slice(len(self._before), len(self.block) - len(self._after))

    @property
    def lines(self) -> Lines:
        return self.block[self._place]

    def _only_used_for(self, wanted: Use) -> list[str]:
        uses = {use for fit in self._order.fits for use in fit.uses}
        others = {name for name, use in uses if use is not wanted}
        return sorted({name for name, _ in uses} - others)

    def coefficients_among(self, parameters: Collection[str]) -> tuple[str, ...]:
        """The floats that the lines only do arithmetic with, so that they may be tensors."""
        numbers = filter(self._host.is_coefficient, self._only_used_for(Use.ARITHMETIC))
        return tuple(name for name in numbers if name in parameters)

    def _pass_indexes_on_the_device(self) -> None:
        """For the host's arrays that the lines only index with."""
        values = self._around.values
        names = list(filter(self._host.is_array_on_the_host, self._only_used_for(Use.INDEX)))
        read = (values.get(name) for line in self._order.inside for name in line.effects.reads)
        reached = (found for value in read for found in self._around.reached_from(value))
        weights = (own for own in reached if torch.is_tensor(own) and own.requires_grad)
        if not names or values.get("torch") is not torch or (weight := next(weights, None)) is None:
            return
        is_named = str(values.get("device")) in (str(weight.device), weight.device.type)
        device = "device" if is_named else f'"{weight.device}"'
        for node in _parts_not_passed(self.lines):
            if isinstance(node, ast.Subscript) and (name := getattr(node.slice, "id", "")) in names:
                text = f"torch.as_tensor({name}, device={device})"
                made: Any = placed_at(node, text)
                node.slice = mark_passed(made.value, text, name)

    def holds(self, lines: Sequence[ast.stmt]) -> bool:
        """Whether some statements, at any depth, are all among the graph's."""
        parts = {part for own in self.lines for part in ast.walk(own)}
        return parts.issuperset(lines)

    def copy_with(self, body: Lines) -> tuple[Lines, Span]:
        """A copy of the ``body`` that holds the block, and this span in that."""
        span = copy.copy(self)
        body, span.block = copy.deepcopy((body, self.block))
        return body, span

    def cut(self, stand_in: str, typed: Typed, wanted: Iterable[str] = ()) -> Cut | None:
        """Replace the lines with a call of ``stand_in``, as ``cut_lines`` does."""
        name, code = free_name("graphed_step", self._around.taken), self._around.code
        wanted = [*wanted, *self.read_by_moved_lines]
        return cut_lines(self.block, self._place, name, stand_in, typed, code, wanted)

    def comments(self) -> dict[int, str]:
        """By their line's number, those that are not a moved line's."""
        rows = (range(own.text.first_line, place_of(own.typed)[2] + 1) for own in self._moved)
        moved = {number for own in rows for number in own}
        return {n: text for n, text in self._around.source.comments().items() if n not in moved}

    def with_lines(self, first: Any, last: Any, lines: Sequence[str]) -> Source:
        """The step's text in the new order, with ``lines`` in place of some of the graph's."""
        source, order = self._around.source, self._order
        if not self._moved:
            return source.with_lines(first, last, lines)
        typed = [(n, line.typed) for n, line in enumerate(order.inside) if not line.is_new]
        start, end = (next(n for n, own in typed if encloses(own, at)) for at in (first, last))
        top, bottom = order.inside[start].text, order.inside[end].text
        whole = source.between(top.first_line, bottom.numbers[-1]).with_lines(first, last, lines)
        texts = [line.text for line in (*order.before, *order.inside[:start])]
        texts += [whole, *(line.text for line in (*order.inside[end + 1 :], *order.after))]
        return source.with_rows(self.first.lineno, place_of(self.last)[2], texts)
