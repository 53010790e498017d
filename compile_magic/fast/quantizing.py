"""Linear layers of 8 or 4 bits, by torchao."""

from __future__ import annotations

import contextlib
import copy
import functools
import threading
from collections.abc import Iterator
from typing import Any

import torch

from compile_magic.fast.installing import Stage, faster_for, holding, method_of, result_for
from compile_magic.fast.vocabulary import is_plain_linear
from compile_magic.fast.weights import Copies, Replacements, once_per_generate

_GENERATING = threading.local()
_INT4_GROUP = 64
"""How many weights in a row share a scale."""
_TORCHAO_CONFIGS: dict[str, tuple[str, dict[str, Any]]] = {
    "int8": ("Int8DynamicActivationInt8WeightConfig", {}),
    "int8 weights": ("Int8WeightOnlyConfig", {}),
    "int4 weights": (
        "Int4WeightOnlyConfig",
        {"group_size": _INT4_GROUP, "int4_packing_format": "tile_packed_to_4d"},
    ),
    "float8": ("Float8DynamicActivationFloat8WeightConfig", {}),
}


def _has_a_kernel(weight: torch.Tensor, kind: str) -> bool:
    if kind == "int4 weights":
        return weight.is_cuda and weight.dtype == torch.bfloat16
    return weight.dtype != torch.float64


def _with_bias_as_input(layer: torch.nn.Linear, input: torch.Tensor) -> torch.Tensor:
    """Autocast does not reach a float8 product, whose bias must have its input's dtype."""
    is_quantized = type(layer.weight) is not torch.nn.Parameter and layer.bias is not None
    bias = layer.bias.to(input.dtype) if is_quantized else layer.bias
    return torch.nn.functional.linear(input, layer.weight, bias)


def quantizable(model: torch.nn.Module, kind: str) -> list[torch.nn.Linear]:
    """The linear layers whose weights can be of a kind, but for the one that attention reads."""
    exempt = torch.nn.modules.linear.NonDynamicallyQuantizableLinear
    layers = (m for m in model.modules() if isinstance(m, torch.nn.Linear))
    plain = (m for m in layers if type(m._parameters.get("weight")) is torch.nn.Parameter)
    return [m for m in plain if not isinstance(m, exempt) and _has_a_kernel(m.weight, kind)]


@contextlib.contextmanager
def _in_generate(copies: Copies) -> Iterator[None]:
    with copies.in_place(), holding([(vars(_GENERATING), "replaced", copies.replaced)]):
        yield


def unquantized() -> contextlib.AbstractContextManager[None]:
    """For a block within ``generate``, put the model's own weights back."""
    return holding(getattr(_GENERATING, "replaced", ()))


def quantize(model: Any, kind: str = "int8") -> Any:
    """With gradients off, run a model's linear layers on quantized copies of their weights.

    ``kind`` is "int8", "float8", "int8 weights", or for bfloat16 on a GPU "int4 weights". This
    changes the answer, and pays only once it is compiled. The weights themselves are not rounded,
    and the copies follow changes to them.
    """
    if kind not in _TORCHAO_CONFIGS:
        raise ValueError(f"No quantization {kind!r}. Choose from {', '.join(_TORCHAO_CONFIGS)}.")
    from torchao import quantization

    name, options = _TORCHAO_CONFIGS[kind]
    # By default it would also set Inductor's options and TF32, for the whole process.
    config = getattr(quantization, name)(set_inductor_config=False, **options)

    def quantized(model: torch.nn.Module) -> Replacements:
        for layer in quantizable(model, kind):
            twin = copy.copy(layer)
            twin._parameters = dict(layer._parameters)
            quantization.quantize_(torch.nn.Sequential(twin), config)
            if twin.weight is not layer.weight:
                yield layer._parameters, "weight", twin.weight

    copies = Copies(faster := faster_for(model), quantized)
    for layer in quantizable(faster.owner, kind) if kind == "float8" else ():
        if layer.bias is not None and is_plain_linear(layer):
            forward = method_of(layer, "forward")
            forward.call = forward.when_traced = functools.partial(_with_bias_as_input, layer)
    faster.add(Stage.QUANTIZED, copies.unless_training)
    once_per_generate(faster, Stage.QUANTIZED, functools.partial(_in_generate, copies))
    return result_for(faster)
