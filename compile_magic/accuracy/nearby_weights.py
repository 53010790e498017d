"""Tell a wrong gradient from one that rounding moved across a kink.

Where a ReLU's input is within rounding of zero, or two values in a pool nearly tie, the forward
pass hardly changes but a whole term of the gradient comes or goes. That is chance, and it goes
away at weights close by. A wrong backward pass does not.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Sequence

import torch

from compile_magic.accuracy.answers import GRADIENT
from compile_magic.compiler import tensors
from compile_magic.report.model import OutputCheck

TRIALS = 6
"""Each may meet kinks of its own."""
REASON = "Rounding crossed a kink, such as ReLU's: it matches at weights 0.1% away."
_NUDGE = 1e-3
_MOST_ERROR = 0.1


def could_explain(failed: Sequence[OutputCheck]) -> bool:
    return all(
        check.name.endswith(GRADIENT) and 0 < (check.relative_error or 0) < _MOST_ERROR
        for check in failed
    )


def _is_weight(tensor: torch.Tensor) -> bool:
    """Frozen matrices are left out, since copying them could take far more memory."""
    is_bias_or_norm = isinstance(tensor, torch.nn.Parameter) and tensor.dim() == 1
    is_dense = tensors.is_plain(tensor) and tensor.layout == torch.strided
    is_learnt = tensor.requires_grad and tensor.is_leaf
    return is_dense and tensor.is_floating_point() and (is_learnt or is_bias_or_norm)


@contextlib.contextmanager
def nudged(state: Iterable[torch.Tensor], seed: int) -> Iterator[None]:
    """Move the weights a little, in place: CUDA graphs hold their addresses."""
    # Writing through .data leaves the version alone, which the user's pending graphs check.
    weights = [tensor.data for tensor in state if _is_weight(tensor) and all(tensor.stride())]
    copies = [weight.to("cpu", copy=True) for weight in weights]
    generator = torch.Generator().manual_seed(seed)
    try:
        for weight, copy in zip(weights, copies, strict=True):
            factors = torch.normal(1.0, _NUDGE, copy.shape, generator=generator, device="cpu")
            weight.copy_(copy.to(torch.promote_types(copy.dtype, factors.dtype)) * factors)
        yield
    finally:
        for weight, copy in zip(weights, copies, strict=True):
            weight.copy_(copy)
