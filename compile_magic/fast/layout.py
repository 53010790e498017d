"""The channels-last layout, which most convolution kernels are faster on."""

from __future__ import annotations

from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from compile_magic.fast.installing import Function, Stage, faster_for, result_for
from compile_magic.fast.tensors import is_dense_tensor
from compile_magic.fast.weights import Copies, Replacements


def convolution_weights(model: torch.nn.Module) -> list[dict[str, Any]]:
    """The parameter tables of the 2-D convolutions whose weights are not channels-last yet."""
    kinds = torch.nn.Conv2d | torch.nn.ConvTranspose2d
    tables = (
        vars(module)["_parameters"] for module in model.modules() if isinstance(module, kinds)
    )
    plain = (table for table in tables if type(table.get("weight")) is torch.nn.Parameter)
    return [t for t in plain if not t["weight"].is_contiguous(memory_format=torch.channels_last)]


def hook_tables(model: torch.nn.Module) -> list[dict[int, Any]]:
    """Those of the hooks that are shown a layer's values or gradients, which they may ``view``."""
    names = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"
    return [vars(module)[name] for module in model.modules() for name in names]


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
        if any(map(_is_channels_last, tree_leaves(result))):
            if not any(map(_is_channels_last, tree_leaves((args, kwargs)))):
                return tree_map_only(_is_channels_last, torch.Tensor.contiguous, result)
        return result

    return call


def _is_image(value: Any) -> bool:
    is_plain = type(value) is torch.Tensor and is_dense_tensor(value)
    return is_plain and value.ndim == 4 and value.is_floating_point()


def _with_image_in_training(function: Function) -> Function:
    """A convolution hands its input's layout on, and each gradient takes that of its weight."""

    def call(*args: Any, **kwargs: Any) -> Any:
        given = [*args, *kwargs.values()]
        image = next(filter(_is_image, given), None) if torch.is_grad_enabled() else None
        if image is None or _is_channels_last(image):
            return function(*args, **kwargs)
        laid_out = image.clone(memory_format=torch.channels_last)
        version = laid_out._version
        given = [laid_out if value is image else value for value in given]
        result = function(*given[: len(args)], **dict(zip(kwargs, given[len(args) :], strict=True)))
        if laid_out._version != version:  # the call has changed it in place
            image.copy_(laid_out)
        return result

    return call


def channels_last(model: Any) -> Any:
    """Run a model's 2-D convolutions channels-last. Its weights keep their own layout.

    With gradients off it uses copies of the weights, which follow changes to them. With gradients
    on it lays out a copy of the first image among the arguments. While a layer has a hook, the
    model runs in its usual layout.
    """
    copies = Copies(faster := faster_for(model), _in_channels_last)
    hooks = hook_tables(faster.owner)

    def layer(function: Function) -> Function:
        laid_out = _with_usual_outputs(_with_image_in_training(copies.unless_training(function)))

        def call(*args: Any, **kwargs: Any) -> Any:
            return (function if any(hooks) else laid_out)(*args, **kwargs)

        return call

    faster.add(Stage.LAYOUT, layer)
    return result_for(faster)
