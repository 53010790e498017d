"""Give weights copies of the gradients that a CUDA graph makes, since it writes over its own."""

from __future__ import annotations

import operator
import sys
from collections.abc import Sequence
from typing import Any

import torch

_TENSOR_USES = getattr(torch.Tensor, "_use_count", None)
_STORAGE_USES = getattr(torch._C, "_storage_Use_Count", None)
_address_of = operator.attrgetter("_cdata")


def _holders_of_gradients(weights: Sequence[torch.Tensor]) -> list[int] | None:
    """Numbers that change if anything else comes to hold a gradient, a view of it or its memory."""
    gradients: list[Any] = [weight.grad for weight in weights]
    if not (_TENSOR_USES and _STORAGE_USES) or set(map(type, gradients)) != {torch.Tensor}:
        return None
    try:
        storages = list(map(torch.Tensor.untyped_storage, gradients))
    except NotImplementedError:  # a sparse one has none
        return None
    return [
        *map(sys.getrefcount, gradients),
        *map(sys.getrefcount, storages),
        *map(_TENSOR_USES, gradients),
        *map(_STORAGE_USES, map(_address_of, storages)),
        *map(torch.Tensor.data_ptr, gradients),
    ]


class GradientCopies:
    """To spare new tensors, the last copies are written over if only their weights hold them."""

    def __init__(self, weights: Sequence[torch.Tensor]) -> None:
        """Make it while the weights have the graph's own gradients."""
        self._weights = weights
        self._in_the_graph: list[Any] = [weight.grad for weight in weights]
        self._holders_when_new: list[int] | None = None

    def _make_new(self) -> None:
        for weight in self._weights:  # first, to free their memory
            weight.grad = None
        copies = torch._foreach_mul(self._in_the_graph, 1)
        for weight, gradient in zip(self._weights, copies, strict=True):
            weight.grad = gradient

    def hand_out(self) -> None:
        """Call it after each replay."""
        if not self._weights:
            return
        holders = _holders_of_gradients(self._weights)
        if holders and holders == self._holders_when_new:
            gradients: list[Any] = [weight.grad for weight in self._weights]
            torch._foreach_copy_(gradients, self._in_the_graph)
        else:
            self._make_new()
            self._holders_when_new = holders and _holders_of_gradients(self._weights)
