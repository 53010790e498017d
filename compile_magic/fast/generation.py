"""transformers' ``generate`` on a cache of fixed size, so that one graph serves every token."""

from __future__ import annotations

import copy
import os
import threading
from typing import Any

import torch

from compile_magic.fast.installing import (
    MISSING,
    Function,
    Stage,
    faster_for,
    holding,
    method_of,
    result_for,
)

MASK_HOOK = "create_masks_for_generate"
"""If a model has this attribute, ``generate`` calls it to prepare the mask for a static cache."""
_LEFT_ON_THE_MODEL = "_cache", "_previous_max_cache_length"
"""What ``generate`` remembers between calls, in one version of transformers or another."""
_NEED_A_GROWING_CACHE = (
    *("cache", "past_key_values", "cache_implementation", "assistant_model", "custom_generate"),
    *("assistant_early_exit", "prompt_lookup_num_tokens", "prefill_chunk_size", "penalty_alpha"),
    *("output_attentions", "return_dict_in_generate"),
)


def static_cache_in(kwargs: dict[str, Any]) -> Any:
    """The static cache among a model's arguments, if any. Its keyword differs between models."""
    caches = (getattr(value, "self_attention_cache", value) for value in kwargs.values())
    fixed = (cache for cache in caches if getattr(cache, "is_compileable", False))
    return next((cache for cache in fixed if type(cache).__name__ != "DynamicCache"), None)


def takes_static_cache(model: Any) -> bool:
    """Whether transformers vouches for the model's answers with a static cache."""
    return bool(getattr(model, "_can_compile_fullgraph", False))


def _padded_mask(attention_mask: torch.Tensor | None, **kwargs: Any) -> torch.Tensor | None:
    """The padding mask at the cache's full length. The model makes the causal mask from it."""
    if attention_mask is None:
        return None
    spare = static_cache_in(kwargs).layers[0].max_cache_len - attention_mask.shape[1]
    return torch.nn.functional.pad(attention_mask, (0, spare))


def _is_served(model: Any, config: Any, kwargs: dict[str, Any]) -> bool:
    def option(name: str) -> Any:
        own = kwargs.get(name, getattr(config, name, None))
        return getattr(model.generation_config, name, None) if own is None else own

    if option("cache_implementation") == "static":
        return True
    is_usual = all(option(name) is None or option(name) is False for name in _NEED_A_GROWING_CACHE)
    return takes_static_cache(model) and is_usual and option("use_cache") is not False


def static_cache(model: Any, *, compile_mask: bool = False, defer_stop: bool = False) -> Any:
    """Let ``model.generate`` use a static cache, and run compiled code only on that cache.

    Combine it with ``compile``. A model or an option that needs a growing cache gets one, and runs
    uncompiled. With ``compile_mask``, a decoder of text makes its causal mask inside the graph.
    With ``defer_stop``, ``generate`` queues the next token before it knows that the last is no end.
    """
    faster = faster_for(model)
    owner, lock, remembered = faster.owner, threading.RLock(), dict[str, Any]()
    if not hasattr(owner, "generation_config"):
        raise TypeError("static_cache takes a model of transformers that can generate.")
    own = vars(owner)
    settings = {"cache_implementation": "static", "disable_compile": not defer_stop}
    hooks: dict[str, Any] = {MASK_HOOK: _padded_mask} if compile_mask else {}
    if defer_stop:  # transformers does it only for code that it takes to be its own compile
        hooks["get_compiled_call"] = lambda config: owner

    def decoding(compiled: Function) -> Function:
        plain = faster.through(stage for stage in Stage if stage < Stage.COMPILE)

        def call(*args: Any, **kwargs: Any) -> Any:
            # A cache that was allocated inside a CUDA graph would be overwritten by the next one.
            is_made = getattr(static_cache_in(kwargs), "is_initialized", False)
            return (compiled if is_made else plain)(*args, **kwargs)

        return call

    def generating(generate: Function) -> Function:
        def call(*args: Any, **kwargs: Any) -> Any:
            config = kwargs.get("generation_config")
            if len(args) > 1 or not _is_served(owner, config, kwargs):
                return generate(*args, **kwargs)
            if config is None:
                kwargs.update(settings)
            else:
                kwargs["generation_config"] = config = copy.deepcopy(config)
                vars(config).update(settings)
            with lock:
                held = {name: remembered.get(name, MISSING) for name in _LEFT_ON_THE_MODEL} | hooks
                variable = "TOKENIZERS_PARALLELISM"  # which generate would set for good
                entries = [(os.environ, variable, os.environ.get(variable, MISSING))]
                with holding([*entries, *((own, *entry) for entry in held.items())]):
                    result = generate(*args, **kwargs)
                    remembered.update({n: own[n] for n in _LEFT_ON_THE_MODEL if n in own})
                if not torch.is_tensor(result):  # it may hold the cache, which is then the caller's
                    remembered.pop("_cache", None)
            return result

        return call

    faster.add(Stage.DECODING, decoding)
    method_of(owner, "generate").add(Stage.COMPILE, generating)
    return result_for(faster)
