"""Compile a loss that holds a derivative, and on a CPU its gradients in the same graph.

Such a loss keeps many activations for its backward pass. In one graph their memory is used again
as soon as it is free, where glibc would give it back and fault it in at every step.
"""

from __future__ import annotations

import importlib
import operator
from collections.abc import Sequence
from typing import Any

import torch

from compile_magic.fast.installing import Function, Layer


def can_trace_derivatives() -> bool:
    return hasattr(importlib.import_module("torch._dynamo.config"), "trace_autograd_ops")


def tracing_derivatives(function: Function) -> Function:
    def call(*args: Any, **kwargs: Any) -> Any:
        with torch._dynamo.config.patch(trace_autograd_ops=True):
            return function(*args, **kwargs)

    return call


class _KnownGradients(torch.autograd.Function):
    """Ties a loss to the inputs whose gradients came with it."""

    @staticmethod
    def forward(ctx: Any, results: Sequence[Any], *inputs: torch.Tensor) -> Any:
        ctx.save_for_backward(*results[1:])
        return results[0].clone()

    @staticmethod
    def backward(ctx: Any, incoming: torch.Tensor) -> Any:
        if torch.is_grad_enabled():
            raise RuntimeError(
                "A compiled loss has no derivative with create_graph=True. Take that derivative "
                "inside the function that is compiled."
            )
        return None, *(own if own is None else own * incoming for own in ctx.saved_tensors)


def _example_of(node: Any) -> Any:
    return getattr(node, "meta", {}).get("example_value")


def _needs_gradient(node: Any) -> bool:
    return getattr(_example_of(node), "requires_grad", False)


def _is_plain_cpu_work(node: torch.fx.Node) -> bool:
    """Not so for hooks and custom gradients, nor for 16 bits, whose loss may be scaled later."""
    if not isinstance(value := _example_of(node), torch.Tensor):
        return node.op != "get_attr" and not isinstance(node.target, torch._ops.HigherOrderOperator)
    is_wide = value.dtype.itemsize >= 4 or not value.is_floating_point()
    is_plain = type(value) is torch._subclasses.FakeTensor and not value.is_complex()
    return is_plain and is_wide and value.device.type == "cpu"


def with_gradients(graph: torch.fx.GraphModule) -> Layer:
    """Have a graph that takes a derivative work out its loss's gradients too, where that is right.

    The layer that is returned makes the compiled graph give its first results again.
    """
    nodes = list(graph.graph.nodes)
    results = list(nodes[-1].args[0])
    inputs = [node for node in nodes if node.op == "placeholder"]
    wanted = [index for index, node in enumerate(inputs) if _needs_gradient(node)]
    losses = [index for index, node in enumerate(results) if _needs_gradient(node)]
    if not (
        torch.is_grad_enabled()
        and any(node.target is torch.autograd.grad for node in nodes)
        and [_example_of(results[index]).dim() for index in losses] == [0]
        and all(_example_of(inputs[index]).is_leaf for index in wanted)  # none leads to another
        and all(map(_is_plain_cpu_work, nodes))
    ):
        return lambda compiled: compiled
    place, count = losses[0], len(results)
    loss, add = results[place], graph.graph.call_function
    with graph.graph.inserting_before(nodes[-1]):
        given = loss, [inputs[index] for index in wanted]
        gradients = add(torch.autograd.grad, given, {"allow_unused": True})
        gradients.meta["stack_trace"] = loss.meta.get("stack_trace")
        results += [add(operator.getitem, (gradients, index)) for index in range(len(wanted))]
        results[place] = add(torch.detach, (loss,))
    nodes[-1].args = (tuple(results),)
    graph.recompile()

    def layer(compiled: Function) -> Function:
        def call(*args: Any) -> Any:
            made = list(compiled(*args))
            with torch.enable_grad():
                known = made[place], *made[count:]
                made[place] = _KnownGradients.apply(known, *(args[index] for index in wanted))
            return tuple(made[:count])

        return call

    return layer
