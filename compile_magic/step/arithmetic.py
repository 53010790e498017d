"""Find the numbers that code only does arithmetic with, so that a tensor would do for each."""

from __future__ import annotations

import ast
import collections
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from compile_magic.step.redefinable import source_of_callee
from compile_magic.step.surroundings import called_name, value_of, variables_in

_OPERATORS = ast.Add | ast.Sub | ast.Mult | ast.Div | ast.USub
_MOST_NESTED_CALLS = 4


def _operands_of(node: ast.AST) -> Iterator[ast.AST]:
    """Those of a sum or a product, at any depth; for anything else, the node itself."""
    if isinstance(node, ast.BinOp | ast.UnaryOp) and isinstance(node.op, _OPERATORS):
        for part in ast.iter_child_nodes(node):
            yield from _operands_of(part)
    else:
        yield node


def _is_only_an_operand(name: str, callee: Any, tree: ast.FunctionDef, depth: int) -> bool:
    """Whether a function or method of the user's does nothing else with one of its parameters."""
    function = getattr(callee, "__func__", callee)
    own: dict[str, Any] = dict.fromkeys(function.__code__.co_varnames)
    if inspect.ismethod(callee):
        own[function.__code__.co_varnames[0]] = callee.__self__
    values = collections.ChainMap(own, function.__globals__)

    def is_only_numbers(node: ast.AST) -> bool:
        return all(getattr(part, "id", None) == name for part in variables_in(node))

    parts = list(ast.walk(tree))
    operands = {own for part in parts for own in operands_in(part, values, is_only_numbers, depth)}
    uses = (part for part in parts if isinstance(part, ast.Name) and part.id == name)
    return operands.issuperset(uses)


def _passed_as_operands(call: ast.Call, values: Mapping[str, Any], depth: int) -> list[ast.expr]:
    callee = value_of(call.func, values)
    if isinstance(callee, torch.nn.Module):
        callee = callee.forward
    is_spelt_out = all(own.arg for own in call.keywords) and not any(
        isinstance(own, ast.Starred) for own in call.args
    )
    if depth > _MOST_NESTED_CALLS or not is_spelt_out or not inspect.isroutine(callee):
        return []
    if (tree := source_of_callee(callee)) is None:
        return []
    keywords = {str(own.arg): own.value for own in call.keywords}
    try:
        given = inspect.signature(callee).bind(*call.args, **keywords).arguments
    except (TypeError, ValueError):  # the arguments do not fit
        return []
    variables = {n: own for n, own in given.items() if isinstance(own, ast.Name | ast.BinOp)}
    return [own for n, own in variables.items() if _is_only_an_operand(n, callee, tree, depth)]


def operands_in(
    node: ast.AST,
    values: Mapping[str, Any],
    is_only_numbers: Callable[[ast.AST], bool],
    depth: int = 0,
) -> list[ast.AST]:
    """What a node adds to a tensor, multiplies or bounds one by, or passes on for only that.

    ``values`` are those of the variables, as far as they are known.
    """
    terms: list[ast.expr] = []
    if isinstance(node, ast.Call) and called_name(node) in ("clamp", "clip"):
        terms = [*node.args, *(keyword.value for keyword in node.keywords)]
    elif isinstance(node, ast.Call):
        terms = _passed_as_operands(node, values, depth + 1)
    elif isinstance(node, ast.BinOp) and not is_only_numbers(node):
        terms = [node]
    elif isinstance(node, ast.AugAssign) and isinstance(node.op, _OPERATORS):
        terms = [node.value]
    return [part for term in terms for part in _operands_of(term)]
