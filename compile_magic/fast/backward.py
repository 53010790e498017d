"""Find the part of the autograd graph that one call made, to act when its backward pass runs."""

from __future__ import annotations

from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from compile_magic.fast.installing import Function


def call_with_nodes(
    function: Function, ends_at: Function = lambda node: False
) -> tuple[Any, list[Any]]:
    """Call a function. Returns its result, and the autograd nodes that it made for that.

    Nothing is looked for beyond a node that it ``ends_at``.
    """
    first = torch._C._autograd._get_sequence_nr()
    result = function()
    nodes: dict[Any, None] = {}
    if (last := torch._C._autograd._get_sequence_nr()) > first:
        waiting = [getattr(value, "grad_fn", None) for value in tree_leaves(result)]
        while waiting:
            node = waiting.pop()
            if node and node not in nodes and first <= node._sequence_nr() < last:
                nodes[node] = None
                waiting += [
                    earlier for earlier, _ in (() if ends_at(node) else node.next_functions)
                ]
    return result, list(nodes)
