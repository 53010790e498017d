"""Let Inductor write the products of one row itself, also where a layer has a bias.

Under coordinate descent it makes a tuned reduction of such a product, fused with the ops around
it, which is faster than the library's kernel. It leaves one that adds a bias to the library.
"""

from __future__ import annotations

import operator
from typing import Any

import torch


def _example_of(node: Any) -> Any:
    return getattr(node, "meta", {}).get("example_value")


def _is_one_row(node: torch.fx.Node) -> bool:
    sizes = _example_of(node).shape[:-1]
    return all(isinstance(size, int) and size == 1 for size in sizes)


def _without_bias(node: torch.fx.Node) -> tuple[Any, tuple[Any, ...], Any] | None:
    """For a product that adds a bias: the op that does not, its arguments, and the bias."""
    if node.kwargs or len(node.args) != 3:
        return None
    if node.target is torch.nn.functional.linear and node.args[2] is not None:
        return node.target, node.args[:2], node.args[2]
    return (torch.mm, node.args[1:], node.args[0]) if node.target is torch.addmm else None


def add_biases_apart(module: torch.fx.GraphModule) -> None:
    """Change one of Dynamo's graphs in place."""
    graph = module.graph
    for node in list(graph.nodes):
        if (parts := _without_bias(node)) is None or not _is_one_row(node):
            continue
        (op, factors, bias), dtype = parts, _example_of(node).dtype
        with graph.inserting_before(node):
            product = graph.call_function(op, factors)
            cast = graph.call_method("to", (bias, dtype))  # as autocast would have
        product.meta.update(node.meta)
        cast.meta.update(node.meta, example_value=_example_of(bias))
        node.target, node.args = operator.add, (product, cast)
    module.recompile()
