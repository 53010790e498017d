"""Find the part of the autograd graph that one call made, to act when its backward pass runs."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol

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


class Switch(Protocol):
    """A setting that torch holds for the whole process. ``off`` may be called at any time."""

    def on(self) -> None: ...

    def off(self, *_: Any) -> None: ...


class _OffAtTheEnd:
    """Autograd drops its callbacks when a backward pass ends, even in an error."""

    def __init__(self, switch: Switch) -> None:
        self._switch = switch

    def __call__(self) -> None:
        self._switch.off()

    __del__ = __call__


def with_switch(make_switch: Callable[[], Switch], function: Function) -> Function:
    """Have a switch on during each call of a function, and during its part of a backward pass."""

    def call(*args: Any, **kwargs: Any) -> Any:
        switch = make_switch()
        try:
            switch.on()
            result, nodes = call_with_nodes(lambda: function(*args, **kwargs))
        finally:
            switch.off()

        def before_node(_: Any) -> None:
            torch.autograd.Variable._execution_engine.queue_callback(_OffAtTheEnd(switch))
            switch.on()

        for node in nodes:
            node.register_prehook(before_node)
            node.register_hook(switch.off)
        return result

    return call


def _is_freed(node: Any) -> bool:
    """A saved tensor is unpacked only if it looks gone, since that may run a checkpoint again."""
    try:
        for name in (name for name in dir(node) if name.startswith("_raw_saved_")):
            saved = getattr(node, name)  # which raises for a freed custom function
            is_one = isinstance(saved, torch._C._autograd.SavedTensor)
            if is_one and getattr(saved, "data", None) is None:
                getattr(node, name.removeprefix("_raw"))
    except RuntimeError:
        return True
    return False


def can_be_differentiated(tensor: torch.Tensor) -> bool:
    """False once a backward pass has freed a part of what made it."""
    waiting, seen = [tensor.grad_fn], set[Any]()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            if _is_freed(node):
                return False
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return tensor.requires_grad
