"""Keep transformers from building an attention mask that masks nothing, as it does when traced.

With no mask, attention keeps its fastest fused kernel.
"""

from __future__ import annotations

import contextlib
import importlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from compile_magic.fast.installing import Function, Stage, faster_for, holding, result_for

_SKIPPING = threading.local()
"""Other threads' models meet the same functions of transformers, and must get the usual answers."""
_SKIPPING_LOCK = threading.RLock()
_GIVES_POSITIONS = "create_position_ids_from_input_ids"


def _stand_ins(usual: dict[str, Any]) -> dict[str, Callable[..., Any]]:
    def is_tracing(tensor: Any = None) -> Any:
        """transformers asks this to learn whether it may read a tensor."""
        if tensor is None and hasattr(_SKIPPING, "masks"):
            return False
        return usual["is_tracing"](tensor)

    def is_torchdynamo_exporting() -> Any:
        """Before torch 2.14 it is true in any compile."""
        return not hasattr(_SKIPPING, "masks") and usual["is_torchdynamo_exporting"]()

    def find_packed_sequence_indices(positions: torch.Tensor) -> Any:
        if hasattr(_SKIPPING, "packing"):
            return None
        return usual["find_packed_sequence_indices"](positions)

    every = is_tracing, is_torchdynamo_exporting, find_packed_sequence_indices
    return {own.__name__: own for own in every if own.__name__ in usual}


def skip_masks(target: Any) -> Any:
    """Let a compiled model of transformers do without a mask wherever it would in eager.

    That is in a call with no padding mask and no cache. Given the model itself and no
    ``position_ids``, it also knows that no row holds several sequences.
    """
    faster, library = (
        faster_for(target),
        vars(importlib.import_module("transformers.masking_utils")),
    )
    stand_ins = _stand_ins(dict(library))
    is_model = hasattr(faster.owner, "base_model_prefix")
    counts_up = is_model and not any(hasattr(m, _GIVES_POSITIONS) for m in faster.owner.modules())

    @contextlib.contextmanager
    def skipping(*, is_unpacked: bool) -> Iterator[None]:
        flags = ["masks", "packing"] if is_unpacked else ["masks"]
        entries = [(library, name, function) for name, function in stand_ins.items()]
        with _SKIPPING_LOCK, holding([*entries, *((vars(_SKIPPING), f, True) for f in flags)]):
            yield

    def layer(function: Function) -> Function:
        def call(*args: Any, **kwargs: Any) -> Any:
            if any(hasattr(value, "get_seq_length") for value in (*args, *kwargs.values())):
                return function(*args, **kwargs)
            has_positions = len(args) > 1 or kwargs.get("position_ids") is not None
            with skipping(is_unpacked=counts_up and not has_positions):
                return function(*args, **kwargs)

        return call

    faster.add(Stage.MASKS, layer)
    return result_for(faster)
