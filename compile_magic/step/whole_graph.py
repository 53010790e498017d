"""Find the lines of a training step that can be one CUDA graph. The rest stay on the host."""

from __future__ import annotations

import ast
import copy
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import torch

from compile_magic.step.cutting import TypedLines, blocks_in, names_in
from compile_magic.step.loss import backward_in

_HOST_METHODS = ("item", "tolist", "cpu", "numpy", "cuda", "synchronize", "append", "extend")
_HOST_FUNCTIONS = ("float", "int", "bool", "print", "next")


def _value_of(node: ast.expr, values: Mapping[str, Any]) -> Any:
    """What a variable, or an attribute of one, holds. No code of the user's is run for it."""
    if isinstance(node, ast.Attribute):
        return getattr(_value_of(node.value, values), "__dict__", {}).get(node.attr)
    return values.get(node.id) if isinstance(node, ast.Name) else None


def _is_on_the_host(call: ast.Call, values: Mapping[str, Any]) -> bool:
    function = call.func
    if isinstance(function, ast.Attribute):
        holder = _value_of(function.value, values)
        is_copy = function.attr == "to" and "device" in ast.unparse(call)
        is_scheduler = isinstance(holder, torch.optim.lr_scheduler.LRScheduler)
        return is_copy or is_scheduler or function.attr in _HOST_METHODS
    return getattr(function, "id", None) in _HOST_FUNCTIONS


def _varying_numbers(around: ast.AST, values: Mapping[str, Any]) -> set[str]:
    """Those that a loop sets. Each new value would need a graph of its own."""
    loops = (node for node in ast.walk(around) if isinstance(node, ast.For | ast.While))
    return {n for n in names_in(loops, ast.Store) if isinstance(values.get(n), int | float)}


class GraphLines:
    """``values`` are the step's variables. ``recorded`` are lines that a repeat runs otherwise."""

    def __init__(
        self, values: Mapping[str, Any], around: ast.AST, recorded: Collection[int]
    ) -> None:
        self._values, self._typed, self._recorded = values, TypedLines(around), recorded
        self._varying = _varying_numbers(around, values)

    def _fits(self, statement: ast.stmt, own: Collection[str]) -> bool:
        """``own`` are the variables that the lines before it in the graph assign."""
        inner = names_in([statement], ast.Store) if hasattr(statement, "body") else []
        for part in ast.walk(statement):
            if isinstance(part, ast.stmt):
                kinds = ast.Assign | ast.AugAssign | ast.Expr | ast.With | ast.For
                if not isinstance(part, kinds) or part.lineno in self._recorded:
                    return False
            if isinstance(part, ast.AugAssign) and isinstance(part.target, ast.Name):
                if part.target.id not in own and part.target.id not in inner:
                    return False
            if isinstance(part, ast.Attribute | ast.Subscript) and isinstance(part.ctx, ast.Store):
                return False
            if isinstance(part, ast.Call) and _is_on_the_host(part, self._values):
                return False
        is_steady = self._varying.isdisjoint(names_in([statement], ast.Load))
        return is_steady and not self._typed.has_untimed_among([statement])

    def _runs(self, block: list[ast.stmt]) -> Iterator[list[ast.stmt]]:
        run, own = list[ast.stmt](), set[str]()
        for statement in block:
            if run and self._typed.has_untimed_among([run[-1], statement]):
                yield run
                run, own = [], set()
            if self._fits(statement, own):
                run.append(statement)
                own.update(names_in([statement], ast.Store))
            else:
                yield run
                run, own = [], set()
        yield run

    def among(
        self, body: list[ast.stmt], trains: Callable[[list[ast.stmt]], bool]
    ) -> list[ast.stmt] | None:
        """The first statements in a row that ``trains`` accepts. Of a loop, they are one pass."""
        statements = (statement for block in blocks_in(body) for statement in block)
        passes = [own.body for own in statements if isinstance(own, ast.For)]
        blocks = [*reversed(passes), *blocks_in(body)]
        return next((run for block in blocks for run in self._runs(block) if trains(run)), None)


class Span:
    """Where ``lines`` stand in ``body``, also once the loss has been cut out of them."""

    def __init__(self, body: list[ast.stmt], lines: list[ast.stmt]) -> None:
        self.block = block = next(block for block in blocks_in(body) if lines[0] in block)
        self.first, self.last = copy.deepcopy([lines[0], lines[-1]])
        self._before = block[: block.index(lines[0])]
        self._after = block[block.index(lines[-1]) + 1 :]

    @property
    def place(self) -> slice:
        return slice(len(self._before), len(self.block) - len(self._after))

    def holds_all_of(self, stand_in: str) -> bool:
        """Whether the lines that ``stand_in`` has replaced were all among its own."""
        is_inside = stand_in in names_in(self.block[self.place], ast.Load)
        return is_inside and all(own in self.block for own in (*self._before, *self._after))


def losses_in(lines: list[ast.stmt]) -> list[str]:
    """The variables that their backward passes start from."""
    statements = (statement for block in blocks_in(lines) for statement in block)
    return names_in(filter(None, map(backward_in, statements)), ast.Load)
