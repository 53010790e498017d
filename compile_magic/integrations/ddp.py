"""``DistributedDataParallel``: its wrapper, and what its reducer keeps in C++."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

from compile_magic.compiler import tensors

REDUCER_FLAGS = ("_has_rebuilt_buckets", "_static_graph_delay_allreduce_enqueued", "_lazy_init_ran")
"""The attributes in which DDP notes what its reducer has done once and for all."""


def is_wrapper(value: Any) -> bool:
    return isinstance(value, torch.nn.parallel.DistributedDataParallel)


def unwrapped(module: Any) -> Any:
    """The module to compile: the wrapper's own code only gives graph breaks."""
    return module.module if is_wrapper(module) else module


def is_used_weights_map(tensor: torch.Tensor, users: Iterable[torch.Tensor]) -> bool:
    """Whether this is the reducer's map of used weights, which a static graph fills only once."""
    if tensor.dtype != torch.int32:
        return False
    known = (part for own in users for part in tensors.dense_parts(own))
    return tensors.storage_id(tensor) not in map(tensors.storage_id, known)
