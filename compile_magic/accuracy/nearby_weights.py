"""Tell a wrong gradient from one that rounding moved across a corner.

Where a ReLU's input is within rounding of zero, or two values in a pool nearly tie, the forward
pass hardly changes but a whole term of the gradient comes or goes. That is chance, and it goes
away at weights close by. A wrong backward pass does not.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch

from compile_magic.accuracy.call import CheckedCall
from compile_magic.compiler import tensors
from compile_magic.measure.checked import Judgement, Kind, Value

TRIALS = 4
"""How many sets of nearby weights are tried, since each may meet corners of its own."""
_NUDGE = 1e-3
_MOST_ERROR = 0.1


def could_explain(failed: Sequence[Value]) -> bool:
    by_value = (Judgement.BEYOND_ROUNDING, Judgement.SCALED)
    return all(
        value.kind is Kind.GRADIENT
        and value.result in by_value
        and (value.relative_error or 1) < _MOST_ERROR
        for value in failed
    )


def is_movable(tensor: torch.Tensor) -> bool:
    is_dense = tensors.is_plain(tensor) and tensor.layout == torch.strided and all(tensor.stride())
    return is_dense and tensor.is_floating_point()


def nudge(call: CheckedCall, seed: int, least_share: float = _NUDGE) -> None:
    """Move a call's weights a little, in place. Frozen matrices stay, since they have no copy."""
    for tensor in filter(is_movable, call.copied):
        if tensor.requires_grad or (isinstance(tensor, torch.nn.Parameter) and tensor.dim() == 1):
            generator = torch.Generator(tensor.device).manual_seed(seed := seed + 1000)
            share = max(least_share, torch.finfo(tensor.dtype).eps)
            factors = torch.empty_like(tensor, dtype=torch.float32).normal_(
                1, share, generator=generator
            )
            tensor.data.mul_(factors)
