"""The lines of a loop that do none of a step's work, but without which it would be another step."""

from __future__ import annotations

import ast
import itertools
from collections.abc import Collection, Mapping
from typing import Any

import torch

from compile_magic.cell.instrument import SIMPLE, names_updated, names_written
from compile_magic.step.redefinable import source_of_callee
from compile_magic.step.surroundings import called_name, value_of


def buffer_makers(feeding: list[ast.stmt], writers: list[ast.stmt]) -> list[ast.stmt]:
    """Lines such as ``outputs = torch.zeros(...)``, whose tensor the ``writers`` then fill."""
    filled = {name for node in writers for name in names_updated(node)}
    made = (n for n in feeding if isinstance(n, ast.Assign) and isinstance(n.value, ast.Call))
    return [node for node in made if filled & names_written(node)]


def _changed_attributes(code: ast.AST) -> list[ast.Attribute]:
    """Those that it assigns, or cuts from their history."""
    parts = list(ast.walk(code))
    calls = (own for own in parts if isinstance(own, ast.Call) and called_name(own) == "detach_")
    stored = (own for own in parts if isinstance(getattr(own, "ctx", None), ast.Store))
    changed = (*stored, *(getattr(call.func, "value", None) for call in calls))
    return [own for own in changed if isinstance(own, ast.Attribute)]


def _changes_a_model(node: ast.stmt, variables: Mapping[str, Any]) -> bool:
    def is_a_model(part: ast.expr) -> bool:
        return isinstance(value_of(part, variables), torch.nn.Module)

    if any(is_a_model(own.value) for own in _changed_attributes(node)):
        return True
    if not (isinstance(node, ast.Expr) and isinstance(call := node.value, ast.Call)):
        return False
    callee = value_of(call.func, variables)
    tree = source_of_callee(callee)
    has_a_model = any(map(is_a_model, (getattr(call.func, "value", call), *call.args)))
    return bool(tree and has_a_model and _changed_attributes(tree))


def model_changers(
    body: list[ast.stmt],
    step: list[ast.stmt],
    models: Collection[int],
    variables: Mapping[str, Any],
) -> list[ast.stmt]:
    """Those next to a ``step`` that change a model, as a reset of its hidden state does.

    ``models`` are the lines that call one.
    """
    if step[0] not in body:
        return []

    def is_plain(node: ast.stmt) -> bool:
        return isinstance(node, SIMPLE) and node.lineno not in models

    sides = body[: body.index(step[0])][::-1], body[body.index(step[-1]) + 1 :]
    near = (node for side in sides for node in itertools.takewhile(is_plain, side))
    return [node for node in near if _changes_a_model(node, variables)]
