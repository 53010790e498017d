"""Keep transformers from building an attention mask that masks nothing, as it does when traced.

With no mask, attention keeps its fastest fused kernel.
"""

from __future__ import annotations

import contextlib
import importlib
import logging
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from compile_magic.fast.installing import (
    Function,
    Stage,
    faster_for,
    holding,
    method_of,
    result_for,
)

_SKIPPING = threading.local()
"""Other threads' models meet the same functions of transformers, and must get the usual answers."""
_SKIPPING_LOCK = threading.RLock()
_IGNORED_LOGGING = "ignore_logging_functions", "ignore_logger_methods"
"""Dynamo's setting, by its newer and its older name."""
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
        if getattr(_SKIPPING, "packing", False):
            return None
        return usual["find_packed_sequence_indices"](positions)

    every = is_tracing, is_torchdynamo_exporting, find_packed_sequence_indices
    return {own.__name__: own for own in every if own.__name__ in usual}


class _Notice(str):
    """In a set it stands for ``warning_once``, which transformers gives every logger.

    torch 2.11 writes that set as JSON after each compile, and a function there prints a traceback.
    """

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Notice) or other is vars(logging.Logger)["warning_once"]

    def __hash__(self) -> int:
        return hash(vars(logging.Logger)["warning_once"])


@contextlib.contextmanager
def _without_notices() -> Iterator[None]:
    """What transformers logs once would break the graph at every call. Eager calls still log it."""
    from torch._dynamo import config

    name = next(own for own in _IGNORED_LOGGING if hasattr(config, own))
    before = getattr(config, name)
    try:  # config.patch would define a class at every call
        setattr(config, name, {*before, _Notice("warning_once")})
        yield
    finally:
        setattr(config, name, before)


def _counts_positions_up(model: Any) -> bool:
    """Whether it is a model whose own positions start again nowhere in a row."""
    is_model = hasattr(model, "base_model_prefix")
    return is_model and not any(hasattr(module, _GIVES_POSITIONS) for module in model.modules())


def _has_positions(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    return len(args) > 1 or kwargs.get("position_ids") is not None


def _has_cache(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    return any(hasattr(value, "get_seq_length") for value in (*args, *kwargs.values()))


def _noting_positions(forward: Function) -> Function:
    """For a model inside a compiled function. ``finally`` would forbid a graph break in it."""

    def call(*args: Any, **kwargs: Any) -> Any:
        before = getattr(_SKIPPING, "packing", False)
        _SKIPPING.packing = not _has_positions(args, kwargs)
        result = forward(*args, **kwargs)
        _SKIPPING.packing = before
        return result

    return call


def skip_masks(target: Any, *models: Any) -> Any:
    """Let a compiled model of transformers do without a mask wherever it would in eager.

    That is in a call with no padding mask and no cache. If the model gets no ``position_ids``, it
    also knows that no row holds several sequences. For a function, name the ``models`` it calls.
    Compiled code also leaves out the notices that transformers logs once, which break its graph.
    """
    faster, library = (
        faster_for(target),
        vars(importlib.import_module("transformers.masking_utils")),
    )
    stand_ins = _stand_ins(dict(library))
    counts_up = _counts_positions_up(faster.owner)
    for model in filter(_counts_positions_up, models):
        inner = method_of(model, "forward")
        inner.when_traced = _noting_positions(inner.original)

    @contextlib.contextmanager
    def skipping(*, is_unpacked: bool) -> Iterator[None]:
        flags = {"masks": True, "packing": is_unpacked}
        entries: list[Any] = [(library, name, function) for name, function in stand_ins.items()]
        entries += ((vars(_SKIPPING), *flag) for flag in flags.items())
        with _SKIPPING_LOCK, holding(entries), _without_notices():
            yield

    def layer(function: Function) -> Function:
        def call(*args: Any, **kwargs: Any) -> Any:
            if _has_cache(args, kwargs):
                return function(*args, **kwargs)
            with skipping(is_unpacked=counts_up and not _has_positions(args, kwargs)):
                return function(*args, **kwargs)

        return call

    faster.add(Stage.MASKS, layer)
    return result_for(faster)
