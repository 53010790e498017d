"""transformers' ``generate`` on a cache of fixed size, so that one graph serves every token."""

from __future__ import annotations

import copy
import threading
from collections.abc import Callable
from typing import Any

import torch

from compile_magic.fast.installing import (
    MISSING,
    Faster,
    Function,
    Stage,
    faster_for,
    holding,
    method_of,
    result_for,
)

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


def generate_option(model: Any, config: Any, kwargs: dict[str, Any], name: str) -> Any:
    """What a call of ``generate`` has for an option: its own, its ``config``'s or the model's."""
    own = kwargs.get(name, getattr(config, name, None))
    return getattr(model.generation_config, name, None) if own is None else own


def growing_cache_option(model: Any, config: Any, kwargs: dict[str, Any]) -> str | None:
    """The name of an option of a call that rules out a static cache of ours, if it has one."""
    for name in _NEED_A_GROWING_CACHE:
        value = generate_option(model, config, kwargs, name)
        if not (value is None or value is False or (isinstance(value, str) and value == "static")):
            return name
    return "use_cache" if generate_option(model, config, kwargs, "use_cache") is False else None


def _is_served(model: Any, config: Any, kwargs: dict[str, Any]) -> bool:
    if generate_option(model, config, kwargs, "cache_implementation") == "static":
        return True
    return takes_static_cache(model) and growing_cache_option(model, config, kwargs) is None


def compiled_only_if(faster: Faster, is_served: Callable[[dict[str, Any]], bool]) -> None:
    """Let a model run its compiled code only for calls whose keywords pass a test."""

    def layer(compiled: Function) -> Function:
        plain = faster.inside_compile()
        return lambda *args, **kwargs: (compiled if is_served(kwargs) else plain)(*args, **kwargs)

    faster.add(Stage.DECODING, layer)


def has_its_cache(kwargs: dict[str, Any]) -> bool:
    """A cache that was allocated inside a CUDA graph would be overwritten by the next one."""
    return bool(getattr(static_cache_in(kwargs), "is_initialized", False))


def static_cache(model: Any) -> Any:
    """Let ``model.generate`` use a static cache, and run compiled code only on that cache.

    Combine it with ``compile``. It is slower than ``decode_loop``, but serves beam search too. A
    model or an option that needs a growing cache gets one, and runs uncompiled.
    """
    faster = faster_for(model)
    owner, lock, remembered = faster.owner, threading.RLock(), dict[str, Any]()
    if not hasattr(owner, "generation_config"):
        raise TypeError("static_cache takes a model of transformers that can generate.")
    own, settings = vars(owner), {"cache_implementation": "static", "disable_compile": True}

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
                with holding((own, n, remembered.get(n, MISSING)) for n in _LEFT_ON_THE_MODEL):
                    result = generate(*args, **kwargs)
                    remembered.update({n: own[n] for n in _LEFT_ON_THE_MODEL if n in own})
                if not torch.is_tensor(result):  # it may hold the cache, which is then the caller's
                    remembered.pop("_cache", None)
            return result

        return call

    compiled_only_if(faster, has_its_cache)
    method_of(owner, "generate").add(Stage.COMPILE, generating)
    return result_for(faster)
