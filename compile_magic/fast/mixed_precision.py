"""Run a float32 model's products in 16 bits."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from compile_magic.fast.installing import Function, Stage, faster_for, holding, result_for
from compile_magic.fast.weights import Copies, Replacements, once_per_generate

_HALVED = threading.local()
"""Has an attribute for each model whose 16-bit copies this thread has put in place."""


def _halved_name(model: Any) -> str:
    return str(id(model))


def _is_float32(given: list[Any], device_type: str) -> bool:
    """Whether a model and its arguments have chosen no precision of their own."""
    given = given + [next(v.parameters(), None) for v in given if isinstance(v, torch.nn.Module)]
    kinds = {v.dtype for v in given if isinstance(v, torch.Tensor) and v.is_floating_point()}
    return kinds <= {torch.float32} and not torch.is_autocast_enabled(device_type)


def autocast(target: Any, device_type: str, dtype: torch.dtype) -> Any:
    """Run each call under ``torch.autocast``, and cast its outputs back to float32.

    This changes the answer. The weights stay float32. A call that has chosen a precision of its
    own, by its inputs, its weights or an autocast around it, runs as it would have.
    """
    faster = faster_for(target)

    def casting(function: Function) -> Function:
        def call(*args: Any, **kwargs: Any) -> Any:
            with torch.autocast(device_type, dtype=dtype):
                return function(*args, **kwargs)

        return call

    def widened(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.float() if tensor.dtype == dtype else tensor

    def casting_back(function: Function) -> Function:
        def call(*args: Any, **kwargs: Any) -> Any:
            is_halved = hasattr(_HALVED, _halved_name(faster.owner))
            if not (is_halved or _is_float32([faster.owner, *args, *kwargs.values()], device_type)):
                return faster.original(*args, **kwargs)
            return tree_map_only(torch.Tensor, widened, function(*args, **kwargs))

        return call

    # The autocast is compiled too: torch 2.11's cache does not tell an outer one's dtypes apart.
    faster.add(Stage.AUTOCAST, casting)
    faster.add(Stage.FLOAT32, casting_back)
    return result_for(faster)


def product_weights(model: torch.nn.Module, device_type: str) -> Replacements:
    """The float32 weights and biases that go into matrix products and convolutions."""
    others = torch.nn.Embedding | torch.nn.EmbeddingBag | torch.nn.LayerNorm | torch.nn.RMSNorm
    for module in (module for module in model.modules() if not isinstance(module, others)):
        table = vars(module)["_parameters"]
        plain = {name: own for name, own in table.items() if type(own) is torch.nn.Parameter}
        if "weight" in plain and plain["weight"].ndim > 1:
            for name in sorted({"weight", "bias"} & plain.keys()):
                if (plain[name].dtype, plain[name].device.type) == (torch.float32, device_type):
                    yield table, name, plain[name]


def half_weights(model: Any, device_type: str, dtype: torch.dtype) -> Any:
    """As ``autocast``, and with gradients off the products read 16-bit copies of their weights.

    That spares a cast of every weight in every call, and half of the memory traffic. The weights
    themselves are not rounded, and the copies follow changes to them.
    """

    def halved(module: torch.nn.Module) -> Replacements:
        for table, name, weight in product_weights(module, device_type):
            yield table, name, torch.nn.Parameter(weight.to(dtype), requires_grad=False)

    copies = Copies(faster := faster_for(model), halved, are_casts=True)

    @contextlib.contextmanager
    def with_copies(*given: Any) -> Iterator[bool]:
        with copies.lock, contextlib.ExitStack() as stack:
            if is_served := _is_float32([faster.owner, *given], device_type):
                stack.enter_context(copies.in_place())
                stack.enter_context(holding([(vars(_HALVED), _halved_name(faster.owner), True)]))
            yield is_served

    @contextlib.contextmanager
    def in_generate() -> Iterator[None]:
        """All of it is under autocast, since it calls an encoder by itself."""
        with with_copies() as is_served, contextlib.ExitStack() as stack:
            if is_served:
                stack.enter_context(torch.autocast(device_type, dtype=dtype))
            yield

    def layer(function: Function) -> Function:
        def call(*args: Any, **kwargs: Any) -> Any:
            with copies.lock if torch.is_grad_enabled() else with_copies(*args, *kwargs.values()):
                return function(*args, **kwargs)

        return call

    autocast(faster, device_type, dtype)
    faster.add(Stage.HALF_WEIGHTS, layer)
    once_per_generate(faster, Stage.HALF_WEIGHTS, in_generate)
    return result_for(faster)
