"""Find the part of the autograd graph that one call made, to act when its backward pass runs."""

from __future__ import annotations

from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from compile_magic.fast.installing import Function


def call_with_nodes(function: Function, /, *args: Any, **kwargs: Any) -> tuple[Any, list[Any]]:
    """Call a function. Returns its result, and the autograd nodes that it made for that."""
    first = torch._C._autograd._get_sequence_nr()
    result = function(*args, **kwargs)
    nodes: dict[Any, None] = {}
    if torch._C._autograd._get_sequence_nr() > first:
        waiting = [getattr(value, "grad_fn", None) for value in tree_leaves(result)]
        while waiting:
            node = waiting.pop()
            is_weights = hasattr(node, "variable")
            if node and not is_weights and node not in nodes and node._sequence_nr() >= first:
                nodes[node] = None
                waiting += [earlier for earlier, _ in node.next_functions]
    return result, list(nodes)
