"""Which of a cell's statements the step needs, and which values depend on what it computes."""

from __future__ import annotations

import ast
import collections
from collections.abc import Iterator
from typing import Any, TypeGuard

import torch

from compile_magic.cell.choose import Choice, buffers_among, updates_by_hand, weights_read_by
from compile_magic.cell.instrument import (
    LOOPS,
    SIMPLE,
    names_changed,
    names_read,
    names_written,
    number,
    own_parts,
)
from compile_magic.cell.recorder import Recorder, is_users_code
from compile_magic.cell.shared import SharedGlobals
from compile_magic.state.nested import holds_tensor
from compile_magic.step.scopes import assigned_by
from compile_magic.step.surroundings import called_name

WAITS = ("item", "tolist", "cpu", "numpy", "float", "int")
_ON_A_GRADIENT = ("retain_grad", "register_hook")
_NOT_ALWAYS_RUN = (
    ast.BoolOp,
    ast.IfExp,
    ast.Lambda,
    ast.DictComp,
    ast.GeneratorExp,
    ast.ListComp,
    ast.SetComp,
)


class Needs:
    """Works out which statements a repeat must run. Its sets of numbers are of nodes."""

    def __init__(self, recorder: Recorder, choice: Choice, read_as_globals: set[str]) -> None:
        """``read_as_globals`` are the variables that any of the user's functions reads."""
        self._recorder, self._cell = recorder, recorder.cell
        self.core = {number(statement.node) for statement in choice.statements}
        self.work = {number(site.node) for site in choice.sites}
        self.work |= {number(choice.expression)} if choice.expression else set()
        self.around_work = self._cell.holders(self.work)
        self.top = self._enclosing_block()
        self.span = [s for top in self.top for s in ast.walk(top) if self.ran(s)]
        self.span.sort(key=lambda node: (node.lineno, node.col_offset))
        self._first_written: dict[str, tuple[int, int]] = {}
        for node in self.span:
            for name in names_written(node) | names_changed(node):
                self._first_written.setdefault(
                    name, (node.end_lineno or 0, node.end_col_offset or 0)
                )
        after = self._after_first_work()
        self._computed = {number(part) for node in after for part in self._computed_in(node)}
        """The nodes that read no weight, but are the step's work and so are not recorded."""
        if any(map(updates_by_hand, choice.statements)):
            self._computed.update(self._reading_weights(choice))
        buffers = buffers_among(choice.statements)
        self._computed.update(number(part) for own in buffers for part in own_parts(own.node))
        self.live: set[str] = set()
        """The variables that depend on what the step computes."""
        self._find_live_names()
        self.waits = {number(node): waits for node in after if (waits := self._waits_in(node))}
        """By statement, what stays of it if it only logs or saves: its waits for the device."""
        self.shared: set[str] = set()
        """The variables that the step sets, and its functions read as globals."""
        self.whole = self._needed(after)
        """The statements that a repeat runs whole."""
        assigned = read_as_globals.intersection(assigned_by(self.top))
        while more := self._read_by_functions(assigned - self.shared):
            self.shared |= more
            self.whole = self._needed(after)
        self.kept = self.whole | self.waits.keys()
        self.around_kept = self._cell.holders(self.kept)

    def ran(self, node: ast.AST) -> TypeGuard[ast.stmt]:
        return isinstance(node, ast.stmt) and number(node) in self._recorder.statements

    def _read_by_functions(self, names: set[str]) -> set[str]:
        statements = (self._recorder.statements[key] for key in self.whole)
        reads = (value for statement in statements for value in statement.reads.values())
        return set(SharedGlobals.among(names, reads).readers)

    def _enclosing_block(self) -> list[ast.stmt]:
        """The shortest run of statements that holds the core, and any loop around it."""
        body, around = self._cell.tree.body, self._cell.holders(self.core)
        while True:
            holding = [index for index, node in enumerate(body) if number(node) in around]
            body = body[holding[0] : holding[-1] + 1]
            if len(body) > 1 or isinstance(body[0], LOOPS) or number(body[0]) in self.core:
                return body
            body = [s for child in ast.iter_child_nodes(body[0]) for s in _statements_in(child)]

    def _after_first_work(self) -> list[ast.stmt]:
        """The simple statements from the one that first calls a model to the step's end."""
        simple = [node for node in self.span if isinstance(node, SIMPLE)]
        first = next(
            (i for i, s in enumerate(simple) if number(s) in self.around_work), len(simple)
        )
        last = max((i for i, s in enumerate(simple) if number(s) in self.core), default=-1)
        return [
            s for i, s in enumerate(simple) if first <= i and (i <= last or self._cell.repeats(s))
        ]

    def _computed_in(self, node: ast.stmt) -> Iterator[ast.AST]:
        """What a statement computes, less fetching an item and making a model or its arguments."""
        statement, value = self._recorder.statements[number(node)], getattr(node, "value", None)
        sites = [site for site in statement.calls if site.callee is not next]
        if number(node) not in self.around_work and value is not None and names_written(node):
            is_fetch = any(site.node is value for site in statement.calls if site not in sites)
            is_users = any(is_users_code(site.callee) for site in sites)
            if (statement.gives_tensor or is_users) and not is_fetch and not statement.gives_state:
                yield from (node, value, *(site.node for site in sites))
        for site in (site for site in sites if site.is_data):
            is_argument = any(number(up) in self.work for up in self._cell.ancestors(site.node))
            if not is_argument and self._tensors_read(site.node, node):
                yield site.node

    def _reading_weights(self, choice: Choice) -> Iterator[int]:
        """The nodes that lead a gradient to a plain tensor, as in ``model(x + noise)``."""
        for statement in choice.statements:
            weights = weights_read_by(statement)
            yield from (number(n) for n in own_parts(statement.node) if weights & names_read(n))

    def _tensors_read(self, part: ast.AST, node: ast.stmt) -> set[str]:
        reads = self._recorder.statements[number(node)].reads
        return {name for name in names_read(part) if holds_tensor(reads.get(name))}

    def _waits_in(self, node: ast.stmt) -> list[ast.expr]:
        """The waits for the device, such as ``loss.item()`` in ``log.write(f"{loss.item()}")``."""

        def found(part: ast.AST) -> Iterator[ast.expr]:
            if isinstance(part, ast.Call) and called_name(part) in WAITS:
                live = names_read(part) & self.live
                calls = (self._recorder.sites.get(number(inner)) for inner in ast.walk(part))
                is_plain = all(site is None or site.role == "other" for site in calls)
                if live and is_plain and live <= self._tensors_read(part, node):
                    yield part
                    return
            if not isinstance(part, _NOT_ALWAYS_RUN):
                for child in ast.iter_child_nodes(part):
                    yield from found(child)

        return [] if number(node) in self.core else list(found(node))

    def _asks_for_a_gradient(self, node: ast.stmt) -> bool:
        value = getattr(node, "value", None)
        is_request = isinstance(value, ast.Call) and called_name(value) in _ON_A_GRADIENT
        return is_request and self.is_live(node)

    def is_live(self, node: Any) -> bool:
        """Whether a value depends on what the step computes."""
        if number(node) in self.around_work or number(node) in self._computed:
            return True
        read = names_read(node) & self.live
        if self._cell.repeats(node):
            return bool(read)
        return any(self._first_written[name] <= (node.lineno, node.col_offset) for name in read)

    def _find_live_names(self) -> None:
        waiting = [node for node in self.span if isinstance(node, SIMPLE)]
        while True:  # a loop carries values back to earlier lines
            left = []
            for node in waiting:
                if self.is_live(node):
                    self.live |= names_written(node) | names_changed(node)
                else:
                    left.append(node)
            if len(left) == len(waiting):
                return
            waiting = left

    def _switches_mode(self, node: ast.stmt) -> bool:
        """Whether it calls a module's ``eval`` or ``train``, which decides what later lines do."""
        return isinstance(node, ast.Expr) and any(
            called_name(site.node) in ("train", "eval")
            and isinstance(getattr(site.callee, "__self__", None), torch.nn.Module)
            for site in self._recorder.statements[number(node)].calls
        )

    def _prepares_the_model(self, node: ast.stmt) -> bool:
        """Whether it changes a model in each pass of the step's loop, as a reset does."""
        statement = self._recorder.statements[number(node)]
        runs_it = any(site.is_work for site in statement.calls)
        around = self._cell.parents[id(node)]
        is_in_the_loop = isinstance(around, LOOPS) and number(around) in self.around_work
        return bool(statement.model_changes.changed) and is_in_the_loop and not runs_it

    def _changed_by(self, node: ast.stmt, *, is_after_first_work: bool) -> set[str]:
        """A tensor that is filled anew between two calls of a model must be so in a repeat."""
        if self.is_live(node):
            return names_changed(node)
        reads = self._recorder.statements[number(node)].reads
        changed = names_changed(node) if is_after_first_work else ()
        return {name for name in changed if isinstance(reads.get(name), torch.Tensor)}

    def _needed(self, after_first_work: list[ast.stmt]) -> set[int]:
        """The core, and the statements that make what it and the blocks around it read."""
        later = set(after_first_work)
        makers: dict[str, list[ast.stmt]] = collections.defaultdict(list)
        for node in self.span:
            if isinstance(node, SIMPLE):
                changed = self._changed_by(node, is_after_first_work=node in later)
                for name in names_written(node) | changed:
                    makers[name].append(node)
        in_span, kept, seen = set(map(number, self.span)), set[int](), set[int]()
        todo = [
            s for s in self.span if number(s) in self.core or self._switches_mode(s) or has_jump(s)
        ]
        todo += filter(self._prepares_the_model, self.span)
        todo += [maker for name in self.shared for maker in makers.pop(name, ())]
        todo += filter(self._asks_for_a_gradient, after_first_work)
        for key, waits in self.waits.items():
            around = (
                up for up in self._cell.ancestors(self._cell.nodes[key]) if number(up) in in_span
            )
            read = {name for part in (*waits, *around) for name in names_read(part)}
            todo += [maker for name in read for maker in makers.pop(name, ())]
        while todo:
            node = todo.pop()
            kept |= (
                {number(node)} if isinstance(node, SIMPLE) or number(node) in self.core else set()
            )
            for block in (node, *self._cell.ancestors(node)):
                if number(block) in in_span and number(block) not in seen:
                    seen.add(number(block))
                    todo += [maker for name in names_read(block) for maker in makers.pop(name, ())]
        return kept


def _statements_in(node: ast.AST) -> list[ast.stmt]:
    if isinstance(node, ast.ExceptHandler | ast.match_case):
        return node.body
    return [node] if isinstance(node, ast.stmt) else []


def has_jump(node: ast.stmt) -> bool:
    """Whether a branch decides when the loop around it goes on."""
    jumps = (isinstance(part, ast.Break | ast.Continue) for part in ast.walk(node))
    return isinstance(node, ast.If | ast.Match) and any(jumps)
