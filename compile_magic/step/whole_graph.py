"""Gather the lines of a training step that can be one CUDA graph.

Lines among them that need the host, such as a copy or a log of the loss, go before or after them.
"""

from __future__ import annotations

import ast
import copy
import itertools
import textwrap
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from compile_magic.step.cutting import (
    Cut,
    Place,
    Typed,
    blocks_in,
    cut_lines,
    losses_in,
    mark_passed,
    names_in,
    place_of,
)
from compile_magic.step.definition import GraphObstacle, Line
from compile_magic.step.host import Fit, Host, Passed, Use
from compile_magic.step.reordering import Effects
from compile_magic.step.scopes import assigned_by
from compile_magic.step.source import Source, free_name
from compile_magic.step.surroundings import Surroundings

Lines = list[ast.stmt]
_EMPTY = ("0", "0.0", "[]", "{}")


def _holds(outer: Any, inner: Any) -> bool:
    return place_of(outer)[:2] <= place_of(inner)[:2] < place_of(outer)[2:]


def _placed_at(statement: ast.stmt, text: str) -> ast.stmt:
    for part in ast.walk(made := ast.parse(text).body[0]):
        ast.copy_location(part, statement)
    return made


def _stand_ins(timed: Lines) -> tuple[dict[Place, ast.expr], dict[Place, ast.expr]]:
    """By place, what a repeat has for the functions that it calls, and for recorded values."""
    callees, values = dict[Place, ast.expr](), dict[Place, ast.expr]()

    def is_one(node: ast.AST) -> bool:
        is_series = isinstance(node, ast.Call) and place_of(node.func) == place_of(node)
        name = node.func if isinstance(node, ast.Call) and is_series else node
        return getattr(name, "id", "").startswith(("__value_", "__turn_"))

    for node in (part for statement in timed for part in ast.walk(statement)):
        if isinstance(node, ast.Call) and not is_one(node):
            if is_one(node.func) or getattr(node.func, "id", "").startswith("__call_"):
                # A bare expression is repeated as a call, which stands in for the whole of it.
                is_whole = place_of(node.func) == place_of(node)
                callees[place_of(node.func)] = node if is_whole else node.func
        if isinstance(node, ast.expr) and is_one(node) and place_of(node) not in callees:
            values.setdefault(place_of(node), node)
    return callees, values


class _ForTheGraph(ast.NodeTransformer):
    """Makes a typed statement what a repeat runs. Branches that no repeat takes stay in it."""

    def __init__(self, timed: Lines, fit: Fit) -> None:
        (self._callees, self._values), self._passed = _stand_ins(timed), fit.passed
        self._is_in_an_argument = False

    def visit(self, node: ast.AST) -> Any:
        if not isinstance(node, ast.expr):
            return self.generic_visit(node)
        if (place := place_of(node)) in self._callees:
            return copy.deepcopy(self._callees[place])
        if self._is_in_an_argument:
            return copy.deepcopy(self._values.get(place)) or self.generic_visit(node)
        if place not in self._passed:
            return self.generic_visit(node)
        typed, self._is_in_an_argument = ast.unparse(node), True
        value, self._is_in_an_argument = self.visit(node), False
        if self._passed[place] is Passed.AS_A_DICT:
            value, typed = ast.copy_location(ast.Dict([None], [value]), node), f"dict({typed})"
        return mark_passed(value, typed)


@dataclass(eq=False)
class _Line:
    """One statement of a block."""

    typed: ast.stmt
    timed: Lines
    """What a repeat runs of it."""
    text: Source
    """Its rows, with the comments above it."""
    effects: Effects
    is_new: bool = False

    def renamed(self, old: str, new: str, own: set[str], around: Surroundings) -> _Line:
        typed, timed = copy.deepcopy(self.typed), copy.deepcopy(self.timed)
        for node in (part for statement in (typed, *timed) for part in ast.walk(statement)):
            if isinstance(node, ast.Name) and node.id == old:
                node.id = new
        rows = textwrap.indent(str(self.text.with_expression(old, new)), self.text.indent)
        return _Line(typed, timed, replace(self.text, text=rows), Effects(typed, own, around))


@dataclass
class _Order:
    """A block's lines from some start on, each on its side of the graph."""

    before: list[_Line] = field(default_factory=list)
    inside: list[_Line] = field(default_factory=list)
    after: list[_Line] = field(default_factory=list)
    fits: list[Fit] = field(default_factory=list)

    @property
    def statements(self) -> Lines:
        return [statement for line in self.inside for statement in line.timed]


class Span:
    """The lines of a graph in a step's ``block``, which has been put in their order."""

    def __init__(
        self, block: Lines, order: _Order, around: Surroundings, host: Host, unsettling: int | None
    ) -> None:
        self.unsettling_line = unsettling
        """The number of one outside them that changes, at each step, what they read."""
        self.block, self._order, self._around, self._host = block, order, around, host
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
        self.is_as_typed = not (self._moved or any(fit.passed for fit in order.fits))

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

    def _indexes_on_the_device(self) -> dict[str, str]:
        """By its name, how to pass each of the host's arrays that the lines only index with."""
        values = self._around.values
        names = list(filter(self._host.is_array_on_the_host, self._only_used_for(Use.INDEX)))
        read = (values.get(name) for line in self._order.inside for name in line.effects.reads)
        reached = (found for value in read for found in self._around.reached_from(value))
        weights = (own for own in reached if torch.is_tensor(own) and own.requires_grad)
        if not names or values.get("torch") is not torch or (weight := next(weights, None)) is None:
            return {}
        is_named = str(values.get("device")) in (str(weight.device), weight.device.type)
        device = "device" if is_named else f'"{weight.device}"'
        return {name: f"torch.as_tensor({name}, device={device})" for name in names}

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
        wanted, converted = [*wanted, *self.read_by_moved_lines], self._indexes_on_the_device()
        return cut_lines(self.block, self._place, name, stand_in, typed, code, wanted, converted)

    def comments(self) -> dict[int, str]:
        """By their line's number, those that are not a moved line's."""
        moved = {number for line in self._moved for number in line.text.numbers}
        return {n: text for n, text in self._around.source.comments().items() if n not in moved}

    def with_lines(self, first: Any, last: Any, lines: Sequence[str]) -> Source:
        """The step's text in the new order, with ``lines`` in place of some of the graph's."""
        source, order = self._around.source, self._order
        if not self._moved:
            return source.with_lines(first, last, lines)
        start, end = (
            next(
                n for n, own in enumerate(order.inside) if not own.is_new and _holds(own.typed, at)
            )
            for at in (first, last)
        )
        top, bottom = order.inside[start].text, order.inside[end].text
        whole = source.between(top.first_line, bottom.numbers[-1]).with_lines(first, last, lines)
        texts = [line.text for line in (*order.before, *order.inside[:start])]
        texts += [whole, *(line.text for line in (*order.inside[end + 1 :], *order.after))]
        numbers = [n for line in (*self._moved, *order.inside) for n in line.text.numbers]
        return source.with_rows(min(numbers), max(numbers), texts)


class GraphLines:
    """``is_work`` tells the statements that call a model, and ``trains`` a graph worth making."""

    def __init__(
        self,
        around: Surroundings,
        is_work: Callable[[ast.stmt], bool],
        trains: Callable[[Lines], object] = losses_in,
    ) -> None:
        self._around, self._host = around, Host(around)
        self._is_work, self._trains = is_work, trains
        self._fixed_line: int | None = None
        """The number of one that needs the host, and can go neither before nor after the rest."""

    def _typed_block(self, block: Lines) -> Lines:
        """The innermost of the user's blocks that holds all of a repeat's."""
        lists = (
            value for node in ast.walk(self._around.code) for _, value in ast.iter_fields(node)
        )
        blocks = (own for own in lists if isinstance(own, list) and own)
        found = [
            own
            for own in blocks
            if isinstance(own[0], ast.stmt)
            and all(any(_holds(typed, end) for typed in own) for end in (block[0], block[-1]))
        ]
        return found[-1] if found else []

    def _fit(self, line: _Line, own: set[str], *, has_work: bool) -> Fit | None:
        """Lines that are not timed stay out, as do those that make an input before any work."""
        typed = line.typed
        if not line.timed and not isinstance(typed, ast.If | ast.Assert):
            return None
        if line.timed and list(map(type, line.timed)) != [type(typed)]:
            return None
        fit = self._host.fit(typed, own, _stand_ins(line.timed)[1])
        is_input = fit and fit.passed and not has_work and own.isdisjoint(line.effects.reads)
        return None if is_input and not any(map(self._is_work, line.timed)) else fit

    def _keep_under_new_names(self, order: _Order, line: _Line, own: set[str]) -> bool:
        """Keep what a line assigns anew and the lines after the graph read. Says if it could."""
        reads = {name for later in order.after for name in later.effects.reads}
        if not own.issuperset(names := sorted(reads & line.effects.assigns)):
            return False
        for name in names:
            new = free_name(name, {*own, *self._around.taken})
            kept = _placed_at(line.typed, f"{new} = {name}")
            own.add(new)
            text = Source(line.text.indent + ast.unparse(kept), kept.lineno)
            order.inside.append(_Line(kept, [kept], text, Effects(kept, own, self._around), True))
            order.after = [later.renamed(name, new, own, self._around) for later in order.after]
        return True

    def _takes(self, order: _Order, line: _Line, fit: Fit, own: set[str]) -> bool:
        """Add a line to the graph, if those that are to follow the graph allow that."""
        for later in order.after:
            if not later.effects.passes(line.effects, is_earlier=True):
                self._fixed_line = self._fixed_line or later.typed.lineno
                return False
        if not self._keep_under_new_names(order, line, own):
            return False
        own |= fit.assigned
        timed = _ForTheGraph(line.timed, fit).visit(copy.deepcopy(line.typed))
        order.inside.append(replace(line, timed=[timed]))
        order.fits.append(fit)
        return True

    def _order_from(self, typed: Lines, block: Lines, own: set[str]) -> _Order:
        """The most that can be a graph which starts at the first of the ``typed`` statements."""
        order, best, row = _Order(), _Order(), typed[0].lineno
        can_move = all(place_of(one)[2] < two.lineno for one, two in itertools.pairwise(typed))
        has_work = False
        for statement in typed:
            text = self._around.source.between(min(row, statement.lineno), place_of(statement)[2])
            effects, row = Effects(statement, own, self._around), text.numbers.stop
            line = _Line(statement, [s for s in block if _holds(statement, s)], text, effects)
            if (fit := self._fit(line, own, has_work=has_work)) and self._takes(
                order, line, fit, own
            ):
                has_work = has_work or any(map(self._is_work, line.timed))
                best = _Order(*map(list, vars(order).values())) if line.timed and has_work else best
                continue
            earlier = (other.effects for other in (*order.inside, *order.after))
            is_free = not fit and all(effects.passes(other, is_earlier=False) for other in earlier)
            if not (can_move and order.inside and (has_work or is_free)):
                self._fixed_line = self._fixed_line or (statement.lineno if has_work else None)
                break
            (order.before if is_free else order.after).append(line)
        return best

    def _best_order(self, block: Lines) -> _Order | None:
        typed = self._typed_block(block)
        timed = [n for n, own in enumerate(typed) if any(_holds(own, other) for other in block)]
        found, done = list[_Order](), -1
        for start in (n for n in timed if n > done):
            starts = _empty_starts(typed[:start], later := typed[start : timed[-1] + 1])
            order = self._order_from(later, block, set(assigned_by(starts)))
            if order.inside:
                filled = {name for line in order.inside for name in line.effects.reads}
                order.inside[0].timed[:0] = (
                    s for s in starts if filled.issuperset(assigned_by([s]))
                )
                found += [order] if self._trains(order.statements) else []
                done = typed.index(order.inside[-1].typed)
        return max(found, key=lambda order: len(order.inside), default=None)

    def _unsettling_line(self, order: _Order, typed: Lines) -> int | None:
        """Outside a loop, a line before or after all of the graph's may be run only once."""
        loops = (own for own in ast.walk(self._around.code) if isinstance(own, ast.For | ast.While))
        inside, moved = [line.typed for line in order.inside], (*order.before, *order.after)
        is_repeated = any(_holds(loop, inside[0]) for loop in loops)
        for statement in typed if is_repeated else (line.typed for line in moved):
            effects = Effects(statement, (), self._around)
            if statement not in inside and any(effects.unsettles(n.effects) for n in order.inside):
                return statement.lineno
        return None

    def among(self, body: Lines) -> Span | None:
        """Put a block of ``body`` in the order for a graph. Of a loop, that is one pass."""
        statements = (statement for block in blocks_in(body) for statement in block)
        passes = [own.body for own in statements if isinstance(own, ast.For)]
        for block in [*reversed(passes), *blocks_in(body)]:
            if order := self._best_order(block):
                unsettling = self._unsettling_line(order, self._typed_block(block))
                return Span(block, order, self._around, self._host, unsettling)
        return None

    def obstacle_to(self, span: Span | None, filename: str) -> GraphObstacle | None:
        """Why there is no graph, given what ``among`` found."""
        number = span.unsettling_line if span else self._fixed_line
        return GraphObstacle(Line(filename, number), span is not None) if number else None


def _empty_starts(earlier: Lines, later: Lines) -> Lines:
    """Copies of lines such as ``loss = 0`` and ``outputs = []``, whose variables a loop then fills.

    The graph must start those anew by itself.
    """
    loops = [own for line in later for own in ast.walk(line) if isinstance(own, ast.For)]
    wanted, found = {*names_in(loops, ast.Load), *names_in(loops, ast.Store)}, []
    for line in reversed(earlier):
        is_start = isinstance(line, ast.Assign) and ast.unparse(line.value) in _EMPTY
        if is_start and wanted.issuperset(names_in([line], ast.Store) or [""]):
            found.append(_placed_at(later[0], ast.unparse(line)))
        wanted -= {*names_in([line], ast.Load), *names_in([line], ast.Store)}
    return found
