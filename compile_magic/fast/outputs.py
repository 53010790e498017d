"""Hand out copies of what a CUDA graph returns, since it writes over its own at each replay."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_flatten, tree_unflatten

from compile_magic.fast.inputs import Inputs

_COPIED_TOGETHER = torch.float16, torch.bfloat16, torch.float32, torch.float64
"""The dtypes whose tensors are copied exactly by a product with 1, many in one launch."""


class Outputs:
    """Make it from the result of the captured call."""

    def __init__(self, result: Any, inputs: Inputs) -> None:
        leaves, self._layout = tree_flatten(result)
        self._is_flat = type(result) is tuple and [*map(id, result)] == [*map(id, leaves)]
        self._is_one_leaf = len(leaves) == 1 and leaves[0] is result
        self._constants = [None if torch.is_tensor(own) else own for own in leaves]
        self._arguments: dict[int, int] = {}
        """By a leaf's index, the place of the argument that it is."""
        self._made: dict[torch.dtype, dict[int, torch.Tensor]] = {}
        """The other tensors, by their dtype and index."""
        for index, own in enumerate(leaves):
            if (place := inputs.place_of(own)) is not None:
                self._arguments[index] = place
            elif torch.is_tensor(own):
                self._made.setdefault(own.dtype, {})[index] = own.detach()

    def copied(self, arguments: Sequence[torch.Tensor]) -> Any:
        """The result of the latest replay, whose call had these tensors as arguments."""
        leaves = self._constants.copy()
        for dtype, made in self._made.items():
            tensors = list(made.values())
            is_one_launch = dtype in _COPIED_TOGETHER and len(tensors) > 1
            copies = torch._foreach_mul(tensors, 1) if is_one_launch else map(torch.clone, tensors)
            for index, copy in zip(made, copies, strict=True):
                leaves[index] = copy
        for index, place in self._arguments.items():
            leaves[index] = arguments[place]
        if self._is_one_leaf:
            return leaves[0]
        return tuple(leaves) if self._is_flat else tree_unflatten(leaves, self._layout)
