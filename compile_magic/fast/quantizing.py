"""8-bit linear layers, by torchao."""

from __future__ import annotations

import copy
from typing import Any

import torch

from compile_magic.fast.installing import Stage, faster_for, result_for
from compile_magic.fast.weights import Copies, Replacements, once_per_generate

_TORCHAO_CONFIGS = {
    "int8": "Int8DynamicActivationInt8WeightConfig",
    "int8 weights": "Int8WeightOnlyConfig",
    "float8": "Float8DynamicActivationFloat8WeightConfig",
}


def quantizable(model: torch.nn.Module) -> list[torch.nn.Linear]:
    """The linear layers with ordinary weights, but for the one that attention reads itself."""
    exempt = torch.nn.modules.linear.NonDynamicallyQuantizableLinear
    layers = (m for m in model.modules() if isinstance(m, torch.nn.Linear))
    plain = (m for m in layers if type(m._parameters.get("weight")) is torch.nn.Parameter)
    return [layer for layer in plain if not isinstance(layer, exempt)]


def quantize(model: Any, kind: str = "int8") -> Any:
    """With gradients off, run a model's linear layers on quantized copies of their weights.

    ``kind`` is "int8", "int8 weights" or "float8". This changes the answer, and pays only once it
    is compiled. The weights themselves are not rounded, and the copies follow changes to them.
    """
    if kind not in _TORCHAO_CONFIGS:
        raise ValueError(f"No quantization {kind!r}. Choose from {', '.join(_TORCHAO_CONFIGS)}.")
    from torchao import quantization

    # By default it would also set Inductor's options and TF32, for the whole process.
    config = getattr(quantization, _TORCHAO_CONFIGS[kind])(set_inductor_config=False)

    def quantized(model: torch.nn.Module) -> Replacements:
        for layer in quantizable(model):
            twin = copy.copy(layer)
            twin._parameters = dict(layer._parameters)
            if layer.weight.dtype != torch.float64:
                quantization.quantize_(torch.nn.Sequential(twin), config)
            if twin.weight is not layer.weight:
                yield layer._parameters, "weight", twin.weight

    copies = Copies(faster := faster_for(model), quantized)
    faster.add(Stage.QUANTIZED, copies.unless_training)
    once_per_generate(faster, Stage.QUANTIZED, copies.in_place)
    return result_for(faster)
