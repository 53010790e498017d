"""Pad a wide layer's outputs to a size that a GPU's fast matrix products take."""

from __future__ import annotations

import functools
from typing import Any

import torch

from compile_magic.fast.installing import method_of

_ALIGNED = 8
_PADDED_TO = 64
_LEAST_OUTPUTS = 16 * _PADDED_TO


def is_plain_linear(module: torch.nn.Module) -> bool:
    """Whether its ``forward`` is that of ``nn.Linear``, under whatever this library put on it."""
    forward = getattr(module.forward, "original", module.forward)
    return getattr(forward, "__func__", None) is torch.nn.Linear.forward


def misaligned_layers(model: torch.nn.Module) -> list[torch.nn.Linear]:
    """Its linear layers with many outputs, whose number is no multiple of 8."""
    plain: Any = filter(is_plain_linear, model.modules())
    return [m for m in plain if m.out_features >= _LEAST_OUTPUTS and m.out_features % _ALIGNED]


def _padded_linear(layer: torch.nn.Linear, input: torch.Tensor) -> torch.Tensor:
    weight, bias, pad = layer.weight, layer.bias, torch.nn.functional.pad
    outputs = weight.shape[0]
    spare = -outputs % _PADDED_TO
    # With few rows, the copy of the weight would cost more than the product.
    if type(weight) is not torch.nn.Parameter or input.numel() < weight.shape[1] ** 2:
        return torch.nn.functional.linear(input, weight, bias)
    longer = pad(weight, (0, 0, 0, spare)), None if bias is None else pad(bias, (0, spare))
    padded = torch.nn.functional.linear(input, *longer)
    return padded[..., :outputs].contiguous()


def pad_vocabulary(model: torch.nn.Module) -> Any:
    """In compiled code, pad the product that gives a model's logits, and cut the result back.

    The weights and the logits keep their shapes. It pays most if the loss is compiled too.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"pad_vocabulary takes a module, not a {type(model).__name__}.")
    for layer in misaligned_layers(model):
        method_of(layer, "forward").when_traced = functools.partial(_padded_linear, layer)
    return model
