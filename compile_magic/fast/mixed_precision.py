"""Run a float32 model's products in 16 bits."""

from __future__ import annotations

from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from compile_magic.fast.installing import Function, Stage, faster_for, result_for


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

    def is_float32(args: Any, kwargs: dict[str, Any]) -> bool:
        given = [faster.owner, *args, *kwargs.values()]
        given += [next(v.parameters(), None) for v in given if isinstance(v, torch.nn.Module)]
        kinds = {v.dtype for v in given if isinstance(v, torch.Tensor) and v.is_floating_point()}
        return kinds <= {torch.float32} and not torch.is_autocast_enabled(device_type)

    def widened(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.float() if tensor.dtype == dtype else tensor

    def casting_back(function: Function) -> Function:
        def call(*args: Any, **kwargs: Any) -> Any:
            if not is_float32(args, kwargs):
                return faster.original(*args, **kwargs)
            return tree_map_only(torch.Tensor, widened, function(*args, **kwargs))

        return call

    # The autocast is compiled too: torch 2.11's cache does not tell an outer one's dtypes apart.
    faster.add(Stage.AUTOCAST, casting)
    faster.add(Stage.FLOAT32, casting_back)
    return result_for(faster)
