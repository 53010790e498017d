"""The least work that a matrix product, a convolution or an attention asks of the hardware."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch


def work_of(
    op: Any, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any
) -> tuple[int, int]:
    """Its floating-point operations, and the bytes of weights that it reads. Else two zeros."""
    from torch.utils.flop_counter import flop_registry  # which imports Triton

    formula = flop_registry.get(getattr(op, "overloadpacket", None))
    if formula is None or getattr(op, "namespace", None) != "aten":
        return 0, 0
    given = [value for value in args if isinstance(value, torch.Tensor)]
    if any(type(t) not in (torch.Tensor, torch.nn.Parameter) or t.is_nested for t in given):
        return 0, 0
    try:
        operations = int(formula(*args, **kwargs, out_val=result))
    except (AssertionError, TypeError, ValueError):  # shapes that torch's formula does not know
        return 0, 0
    if kwargs.get("is_causal") or ("attention" in op.__name__ and any(a is True for a in args)):
        operations //= 2  # the formula counts the masked half too
    weights = (t for t in given if any(isinstance(own, torch.nn.Parameter) for own in (t, t._base)))
    return operations, sum(min(t.nbytes, t.untyped_storage().nbytes()) for t in weights)
