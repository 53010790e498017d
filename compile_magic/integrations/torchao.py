"""torchao's quantized weights, made beside the user's own."""

from __future__ import annotations

import copy
import importlib.util
from collections.abc import Iterable, Iterator

import torch


def is_installed() -> bool:
    return importlib.util.find_spec("torchao") is not None


def linear_layers(models: Iterable[torch.nn.Module]) -> list[torch.nn.Linear]:
    found = (part for model in models for part in model.modules())
    return list({id(part): part for part in found if isinstance(part, torch.nn.Linear)}.values())


def quantized_weights(
    layers: Iterable[torch.nn.Linear], config: str
) -> Iterator[tuple[torch.nn.Linear, torch.Tensor]]:
    """Each layer that ``quantize_`` would change, with the weight that it would get."""
    from torchao import quantization

    # By default it also sets Inductor's options and TF32, for the whole process.
    settings = getattr(quantization, config)(set_inductor_config=False)
    for layer in layers:
        if type(layer.weight) is torch.nn.Parameter:
            twin = copy.copy(layer)
            vars(twin)["_parameters"] = dict(vars(layer)["_parameters"])
            quantization.quantize_(torch.nn.Sequential(twin), settings)
            if twin.weight is not layer.weight:
                yield layer, twin.weight
