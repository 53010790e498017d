"""Which of a cell's statements the step needs, and which values depend on what it computes."""

from __future__ import annotations

import ast
import collections
from typing import Any, TypeGuard

import torch

from compile_magic.cell.choose import Choice
from compile_magic.cell.instrument import (
    LOOPS,
    SIMPLE,
    called_name,
    names_changed,
    names_read,
    names_written,
    number,
)
from compile_magic.cell.recorder import Recorder


class Needs:
    """The numbers in its sets are those of nodes."""

    def __init__(self, recorder: Recorder, choice: Choice) -> None:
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
        self.live: set[str] = set()
        """The variables that depend on what the step computes."""
        self._find_live_names()
        self.kept = self._needed()
        self.around_kept = self._cell.holders(self.kept)

    def ran(self, node: ast.AST) -> TypeGuard[ast.stmt]:
        return isinstance(node, ast.stmt) and number(node) in self._recorder.statements

    def _enclosing_block(self) -> list[ast.stmt]:
        """The shortest run of statements that holds the core, and any loop around it."""
        body, around = self._cell.tree.body, self._cell.holders(self.core)
        while True:
            holding = [index for index, node in enumerate(body) if number(node) in around]
            body = body[holding[0] : holding[-1] + 1]
            if len(body) > 1 or isinstance(body[0], LOOPS) or number(body[0]) in self.core:
                return body
            body = [s for child in ast.iter_child_nodes(body[0]) for s in _statements_in(child)]

    def is_live(self, node: Any) -> bool:
        """Whether a value depends on what the step computes."""
        if number(node) in self.around_work:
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
        """``model.eval()`` between the step's lines decides what the later ones do."""
        return isinstance(node, ast.Expr) and any(
            called_name(site.node) in ("train", "eval")
            and isinstance(getattr(site.callee, "__self__", None), torch.nn.Module)
            for site in self._recorder.statements[number(node)].calls
        )

    def _needed(self) -> set[int]:
        """The core, and the statements that make what it and the blocks around it read."""
        makers: dict[str, list[ast.stmt]] = collections.defaultdict(list)
        for node in self.span:
            if isinstance(node, SIMPLE):
                changed = names_changed(node) if self.is_live(node) else set()
                for name in names_written(node) | changed:
                    makers[name].append(node)
        in_span, kept, seen = set(map(number, self.span)), set[int](), set[int]()
        todo = [
            s for s in self.span if number(s) in self.core or self._switches_mode(s) or has_jump(s)
        ]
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
