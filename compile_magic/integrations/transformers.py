"""transformers' ``generate``: its tokens, its own compiling, and its static cache."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from compile_magic.compiler.dynamo.frames import CompiledPart
from compile_magic.fast.generation import static_cache_in
from compile_magic.runtime.patching import ABSENT, replaced

_WINDOWS = "sliding_window", "attention_chunk_size"


def is_model(value: Any) -> bool:
    library = sys.modules.get("transformers.modeling_utils")
    return library is not None and isinstance(value, library.PreTrainedModel)


def decoding_with(compiled: Callable[..., Any], eager: Callable[..., Any]) -> Callable[..., Any]:
    """A ``forward`` that is eager until the static cache is allocated, and compiled after.

    A cache made inside a CUDA graph would be overwritten by the graph for the next token.
    """

    def forward(*args: Any, **kwargs: Any) -> Any:
        made = getattr(static_cache_in(kwargs), "is_initialized", False)
        return (compiled if made else eager)(*args, **kwargs)

    return functools.update_wrapper(forward, eager, updated=())


class _Seen(BaseException):
    """Ends the step. Not an Exception, so that the user's code cannot swallow it."""


def makes_static_cache(model: torch.nn.Module, run: Callable[[], object]) -> bool:
    """Whether the model's first call is given a static cache that it has yet to allocate."""

    @functools.wraps(model.forward, updated=())
    def look(*args: Any, **kwargs: Any) -> Any:
        raise _Seen(not getattr(static_cache_in(kwargs), "is_initialized", True))

    try:
        with replaced(model, "forward", look):
            run()
    except _Seen as seen:
        return bool(seen.args[0])
    return False


def tokens_generated(model: Any, run: Callable[[], object]) -> int | None:
    """The new tokens of all sequences, over every call to ``model.generate`` in one step."""
    counts: list[int] = []
    generate = model.generate

    @functools.wraps(generate)
    def counting(*args: Any, **kwargs: Any) -> Any:
        result = generate(*args, **kwargs)
        sequences = getattr(result, "sequences", result)
        prompt = args[0] if args else kwargs.get("input_ids", kwargs.get("inputs"))
        if isinstance(sequences, torch.Tensor) and sequences.dim() == 2:
            if getattr(getattr(model, "config", None), "is_encoder_decoder", False):
                given = 1  # the decoder's start token
            else:
                given = prompt.shape[-1] if isinstance(prompt, torch.Tensor) else 0
            counts.append(sequences.shape[0] * max(sequences.shape[1] - given, 0))
        return result

    with replaced(model, "generate", counting):
        run()
    return sum(counts) or None


def automatic_compiles(objects: Iterable[Any]) -> Iterator[CompiledPart]:
    """The switch that lets ``generate`` compile itself, in each configuration."""
    for value in objects:
        if type(value).__name__ == "GenerationConfig":
            own = vars(value)
            yield CompiledPart(
                own, "disable_compile", own.get("disable_compile", ABSENT), True, None
            )


def defers_stop_if_compiled(device: torch.device) -> bool:
    """Whether a compiled ``generate`` queues a token's work before checking for the end."""
    check = getattr(sys.modules.get("transformers.generation.utils"), "DeferredStopCheck", None)
    if check is None or device.type != "cuda":
        return False
    return "is_compiled" in inspect.signature(check.is_supported).parameters


def own_compile(model: Any) -> Callable[..., Any] | None:
    """What ``generate`` has compiled of this model by itself, as it does on a GPU."""
    compiled: Callable[..., Any] | None = vars(model).get("_compiled_call")
    return compiled


def can_generate(module: Any) -> bool:
    return hasattr(module, "generation_config")


def has_plain_causal_mask(model: Any) -> bool:
    """Whether it is a decoder of text whose every layer attends to all the earlier tokens."""
    config = model.config
    if config.is_encoder_decoder or config.get_text_config() is not config:
        return False
    if kinds := getattr(config, "layer_types", None):
        is_full = set(kinds) == {"full_attention"}
    else:
        is_full = not any(getattr(config, name, None) for name in _WINDOWS)
    return is_full and config._attn_implementation in ("sdpa", "eager")


def has_older_mask_method(model: Any) -> bool:
    """Whether a model has the older mask method, which ``generate`` prefers in version 5.0."""
    name = "_prepare_4d_causal_attention_mask_with_cache_position"
    return any(hasattr(module, name) for module in model.modules())
