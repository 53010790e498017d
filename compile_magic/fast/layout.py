"""Channels-last weights, which most convolution kernels are faster on."""

from __future__ import annotations

from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from compile_magic.fast.installing import Function, Stage, faster_for, result_for
from compile_magic.fast.weights import Copies, Replacements


def convolution_weights(model: torch.nn.Module) -> list[dict[str, Any]]:
    """The parameter tables of the 2-D convolutions whose weights are not channels-last yet."""
    kinds = torch.nn.Conv2d | torch.nn.ConvTranspose2d
    tables = (
        vars(module)["_parameters"] for module in model.modules() if isinstance(module, kinds)
    )
    plain = (table for table in tables if type(table.get("weight")) is torch.nn.Parameter)
    return [t for t in plain if not t["weight"].is_contiguous(memory_format=torch.channels_last)]


def _in_channels_last(model: torch.nn.Module) -> Replacements:
    for table in convolution_weights(model):
        copy = table["weight"].to(memory_format=torch.channels_last)
        yield table, "weight", torch.nn.Parameter(copy, requires_grad=False)


def _is_channels_last(value: Any) -> bool:
    is_image = isinstance(value, torch.Tensor) and value.ndim == 4 and not value.is_contiguous()
    return is_image and value.is_contiguous(memory_format=torch.channels_last)


def _with_usual_outputs(function: Function) -> Function:
    """The caller may ``view`` an output, which it could not if that came out channels-last."""

    def call(*args: Any, **kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        if any(map(_is_channels_last, tree_leaves(result))) and not torch.is_grad_enabled():
            if not any(map(_is_channels_last, tree_leaves((args, kwargs)))):
                return tree_map_only(_is_channels_last, torch.Tensor.contiguous, result)
        return result

    return call


def channels_last(model: Any) -> Any:
    """With gradients off, run a model's 2-D convolutions on channels-last copies of their weights.

    The weights themselves keep their layout, and the copies follow changes to them.
    """
    copies = Copies(faster := faster_for(model), _in_channels_last)
    faster.add(Stage.LAYOUT, lambda inner: _with_usual_outputs(copies.unless_training(inner)))
    return result_for(faster)
