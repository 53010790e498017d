"""Make the CUDA graphs of ``mode="reduce-overhead"`` safe in an ordinary loop.

A graph writes to the same memory at every replay. So its outputs and gradients are copied out, and
it is not replayed while that would overwrite what an earlier call's backward pass still needs.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

import torch

from compile_magic.fast.backward import call_with_nodes
from compile_magic.fast.installing import Function, Layer
from compile_magic.fast.tensors import memory_id, span_of


class _OwedBackward:
    """The backward pass of one call. It lives as long as the call's autograd graph."""

    def __init__(self) -> None:
        self.is_overtaken = False
        """Whether a backward pass has run since, which makes torch take all memory to be free."""
        _OWED.add(self)

    def __call__(self, gradients: Sequence[Any], _: Any) -> tuple[Any, ...]:
        if not torch._C._autograd._get_current_graph_task_keep_graph():
            _OWED.discard(self)
        for owed in _OWED:
            owed.is_overtaken = True
        present = [gradient for gradient in gradients if gradient is not None]
        copies = iter(torch._foreach_mul(present, 1) if present else ())  # in a few launches
        return tuple(None if gradient is None else next(copies) for gradient in gradients)


_OWED: weakref.WeakSet[_OwedBackward] = weakref.WeakSet()


def unless_backward_is_owed(compiled: Function, plain: Function) -> Function:
    """Call ``plain`` where a replay is not safe, as between the two backward passes of a GAN."""

    def call(*args: Any, **kwargs: Any) -> Any:
        is_safe = not (_OWED and any(owed.is_overtaken for owed in _OWED))
        return (compiled if is_safe else plain)(*args, **kwargs)

    return call


def _is_a_graph(node: Any) -> bool:
    return bool(node.name().startswith("CompiledFunction"))


def _memory_of(node: Any) -> int | None:
    value = getattr(node, "meta", {}).get("example_value")
    if isinstance(value, torch.Tensor) and value.layout == torch.strided:
        return memory_id(value)
    return None


def _holds(base: torch.Tensor, view: torch.Tensor) -> bool:
    """Whether a view can be made again from a clone of ``base``, with its values and gradient."""
    start = view.storage_offset() - base.storage_offset()
    is_inside = start >= 0 and start + span_of(view) <= base.numel()
    is_alike = (view.dtype, view.is_conj()) == (base.dtype, base.is_conj())
    has_gradient = base.requires_grad or not view.requires_grad
    return bool(is_inside and is_alike and has_gradient and span_of(base) == base.numel())


def _copies(views: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Copies of tensors that share memory. They share it too, if one of them holds the rest."""
    wholes = (view if view._base is None else view._base for view in views if len(views) > 1)
    base = next((own for own in wholes if all(_holds(own, view) for view in views)), None)
    if base is None:
        return [view.clone() for view in views]
    copy, start = base.clone(), base.storage_offset()
    placed = (copy.as_strided(v.shape, v.stride(), v.storage_offset() - start) for v in views)
    return [
        new if old.requires_grad else new.detach() for old, new in zip(views, placed, strict=True)
    ]


def with_own_outputs(graph: torch.fx.GraphModule) -> Layer:
    """The layer that copies out what a graph makes. A view of one of its inputs stays a view."""
    given = {_memory_of(node) for node in graph.graph.find_nodes(op="placeholder")}
    made: dict[int, list[int]] = {}
    for index, node in enumerate(graph.graph.find_nodes(op="output")[0].args[0]):
        if (memory := _memory_of(node)) is not None and memory not in given:
            made.setdefault(memory, []).append(index)

    def layer(compiled: Function) -> Function:
        def call(*inputs: Any) -> list[Any]:
            result, nodes = call_with_nodes(lambda: compiled(*inputs), ends_at=_is_a_graph)
            for node in filter(_is_a_graph, nodes):
                node.register_hook(_OwedBackward())
            outputs = list(result)
            for places in made.values():
                for place, copy in zip(places, _copies([outputs[p] for p in places]), strict=True):
                    outputs[place] = copy
            return outputs

        return call

    return layer
