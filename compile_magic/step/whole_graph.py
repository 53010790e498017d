"""Gather the lines of a training step that can be one CUDA graph.

Lines among them that need the host, such as a copy or a log of the loss, go before or after them.
"""

from __future__ import annotations

import ast
import copy
import itertools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from compile_magic.step.cutting import (
    Place,
    blocks_in,
    encloses,
    losses_in,
    mark_passed,
    place_of,
    placed_at,
)
from compile_magic.step.definition import GraphObstacle, Line
from compile_magic.step.fitting import Fit, Passed, fit_of
from compile_magic.step.host import Host
from compile_magic.step.reordering import Effects
from compile_magic.step.scopes import assigned_by
from compile_magic.step.source import Source, free_name
from compile_magic.step.span import BlockLine, Lines, Order, Span
from compile_magic.step.surroundings import Surroundings, names_of, variables_in

_EMPTY = ("0", "0.0", "[]", "{}")


def _only_names_an_input(statement: ast.stmt, fit: Fit) -> bool:
    return isinstance(statement, ast.Assign) and place_of(statement.value) in fit.passed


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
            and all(any(encloses(typed, end) for typed in own) for end in (block[0], block[-1]))
        ]
        return found[-1] if found else []

    def _fit(self, line: BlockLine, order: Order, own: set[str], *, has_work: bool) -> Fit | None:
        """Lines that are not timed stay out, as do those that make an input before any work."""
        typed = line.typed
        if not line.timed and not isinstance(typed, ast.If | ast.Assert):
            return None
        if line.timed and list(map(type, line.timed)) != [type(typed)]:
            return None
        so_far = [other.effects for other in (*order.inside, line)]
        fit = fit_of(typed, self._host, own, so_far, _stand_ins(line.timed)[1])
        if fit is None or has_work or any(map(self._is_work, line.timed)):
            return fit
        is_unpacking = isinstance(typed, ast.Assign) and isinstance(typed.value, ast.Name)
        is_made_outside = fit.passed and own.isdisjoint(line.effects.reads)
        return None if is_unpacking or is_made_outside or fit.copies else fit

    def _keep_under_new_names(self, order: Order, line: BlockLine, own: set[str]) -> bool:
        """Keep what a line assigns anew and the lines after the graph read. Says if it could."""
        reads = {name for later in order.after for name in later.effects.reads}
        if not own.issuperset(names := sorted(reads & line.effects.assigns)):
            return False
        for name in names:
            new = free_name(name, {*own, *self._around.taken})
            kept = placed_at(line.typed, f"{new} = {name}")
            own.add(new)
            text = Source(line.text.indent + ast.unparse(kept), kept.lineno)
            effects = Effects(kept, own, self._around)
            order.inside.append(BlockLine(kept, [kept], text, effects, is_new=True))
            order.after = [later.renamed(name, new, own, self._around) for later in order.after]
        return True

    def _takes(self, order: Order, line: BlockLine, fit: Fit, own: set[str]) -> bool:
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

    def _order_from(self, typed: Lines, block: Lines, own: set[str]) -> Order:
        """The most that can be a graph which starts at the first of the ``typed`` statements."""
        order, best, row = Order(), Order(), typed[0].lineno
        can_move = all(place_of(one)[2] < two.lineno for one, two in itertools.pairwise(typed))
        has_work = False
        for statement in typed:
            text = self._around.source.between(min(row, statement.lineno), place_of(statement)[2])
            effects, row = Effects(statement, own, self._around), text.numbers.stop
            line = BlockLine(statement, [s for s in block if encloses(statement, s)], text, effects)
            fit = self._fit(line, order, own, has_work=has_work)
            earlier = [other.effects for other in (*order.inside, *order.after)]
            may_go_first = not fit or (can_move and _only_names_an_input(statement, fit))
            is_free = may_go_first and all(effects.passes(e, is_earlier=False) for e in earlier)
            if fit and not is_free and self._takes(order, line, fit, own):
                has_work = has_work or any(map(self._is_work, line.timed))
                best = Order(*map(list, vars(order).values())) if line.timed and has_work else best
                continue
            if not (can_move and order.inside and (has_work or is_free)):
                self._fixed_line = self._fixed_line or (statement.lineno if has_work else None)
                break
            (order.before if is_free else order.after).append(line)
        return best

    def _empty_starts(self, earlier: Lines, later: Lines) -> Lines:
        """Copies of lines such as ``loss = 0`` and ``outputs = []``, which a loop then adds to.

        The graph must start those anew by itself.
        """
        loops = (own for line in later for own in ast.walk(line) if isinstance(own, ast.For))
        filled = {name for own in loops for name in Effects(own, (), self._around).changes}
        found = []
        for line in reversed(earlier):
            is_start = isinstance(line, ast.Assign) and ast.unparse(line.value) in _EMPTY
            if is_start and filled.issuperset(assigned_by([line]) or [""]):
                found.append(placed_at(later[0], ast.unparse(line)))
            filled -= names_of(variables_in(line))
        return found

    def _best_order(self, block: Lines) -> Order | None:
        typed = self._typed_block(block)
        timed = [n for n, own in enumerate(typed) if any(encloses(own, other) for other in block)]
        found, done = list[Order](), -1
        for start in (n for n in timed if n > done):
            starts = self._empty_starts(typed[:start], later := typed[start : timed[-1] + 1])
            order = self._order_from(later, block, set(assigned_by(starts)))
            if order.inside:
                read = {name for line in order.inside for name in line.effects.reads}
                order.inside[0].timed[:0] = (s for s in starts if read & {*assigned_by([s])})
                found += [order] if self._trains(order.statements) else []
                done = typed.index(order.inside[-1].typed)
        return max(found, key=lambda order: len(order.inside), default=None)

    def _unsettling_line(self, order: Order, typed: Lines) -> int | None:
        """Outside a loop, a line before or after all of the graph's may be run only once."""
        loops = (own for own in ast.walk(self._around.code) if isinstance(own, ast.For | ast.While))
        inside, moved = [line.typed for line in order.inside], (*order.before, *order.after)
        is_repeated = any(encloses(loop, inside[0]) for loop in loops)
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
                return Span(block, order, self._host, unsettling)
        return None

    def obstacle_to(self, span: Span | None, filename: str) -> GraphObstacle | None:
        """Why there is no graph, given what ``among`` found."""
        number = span.unsettling_line if span else self._fixed_line
        return GraphObstacle(Line(filename, number), span is not None) if number else None
