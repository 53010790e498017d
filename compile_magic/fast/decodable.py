"""Which models and calls of ``generate`` the decode loop serves: those of plain text decoding."""

from __future__ import annotations

import copy
import functools
import importlib
import sys
from typing import Any

import torch

from compile_magic.fast.decoder import Prompt
from compile_magic.fast.generation import generate_option, growing_cache_option, takes_static_cache
from compile_magic.fast.next_token import library_name
from compile_magic.fast.reads import CannotGraph

_LOOP_METHODS = (
    *("_sample", "_prefill"),
    *("_update_model_kwargs_for_generation", "_prepare_position_ids_for_generation"),
)
_PLAIN_LAYERS = (
    *("DynamicLayer", "DynamicSlidingWindowLayer"),
    *("StaticLayer", "StaticSlidingWindowLayer"),
)


def generation_library() -> Any:
    return importlib.import_module("transformers.generation.utils")


def unfit_for_a_loop(model: Any) -> str | None:
    """Why no call of this model's ``generate`` can be served, as a clause."""
    usual = generation_library().GenerationMixin
    usual_layer = importlib.import_module("transformers.cache_utils").StaticLayer
    if not takes_static_cache(model):
        return "transformers marks the model as unfit for a static cache"
    if not torch.is_tensor(getattr(usual_layer(1), "cumulative_length", None)):
        return "it needs a newer transformers"
    own = (getattr(getattr(model, name, None), "__func__", None) for name in _LOOP_METHODS)
    if list(own) != [getattr(usual, name, None) for name in _LOOP_METHODS]:
        return "the model has a loop of its own"
    if model.config._attn_implementation not in ("sdpa", "eager"):
        return f"the model's attention is {model.config._attn_implementation}"
    return None


def check_call(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Raise CannotGraph for a call of ``generate`` that asks for more than plain decoding."""
    library, config = generation_library(), kwargs.get("generation_config")
    if reason := unfit_for_a_loop(model):
        raise CannotGraph(reason)
    if len(args) > 1:
        raise CannotGraph("its options are not passed by name")
    if model.training:
        raise CannotGraph("the model is in training mode")
    if library.is_fsdp_managed_module(model) or library.is_deepspeed_zero3_enabled():
        raise CannotGraph("the model is sharded")
    others = (name for name in ("tokenizer", "synced_gpus") if kwargs.get(name))
    if name := growing_cache_option(model, config, kwargs) or next(others, None):
        raise CannotGraph(f"it is given `{name}`")
    asked = copy.copy(model.generation_config)
    given = (*kwargs, *(vars(config) if config else ()))
    vars(asked).update({name: generate_option(model, config, kwargs, name) for name in given})
    if (mode := asked.get_generation_mode().value) not in ("greedy_search", "sample"):
        raise CannotGraph(f"it is a {mode.replace('_', ' ')}")


def _are_same_inputs(own: dict[str, Any], usual: dict[str, Any]) -> bool:
    def is_same(one: Any, other: Any) -> bool:
        are_tensors = torch.is_tensor(one) and torch.is_tensor(other)
        return torch.equal(one, other) if are_tensors else one is other

    return all(is_same(own.get(name), usual.get(name)) for name in own.keys() | usual.keys())


def _prepares_as_usual(model: Any, tokens: torch.Tensor, given: dict[str, Any], most: int) -> bool:
    """A model's own way to make its inputs is tried for the prompt, and for the last token."""
    own = model.prepare_inputs_for_generation
    usual = generation_library().GenerationMixin.prepare_inputs_for_generation
    if getattr(own, "__func__", None) is usual:
        return True
    spare = 0, max(most - 1 - tokens.shape[1], 0)
    longer = functools.partial(torch.nn.functional.pad, pad=spare, value=1)
    mask = "decoder_attention_mask" if model.config.is_encoder_decoder else "attention_mask"
    last = given | ({mask: longer(given[mask])} if given.get(mask) is not None else {})
    calls = (
        (tokens, {**given, "is_first_iteration": True}),
        (longer(tokens), {**last, "next_sequence_length": 1}),
    )
    return all(_are_same_inputs(own(t, **more), usual(model, t, **more)) for t, more in calls)


def _masks_its_window(model: Any) -> bool:
    """Else only a cache that forgets keeps to a window that its configuration names."""
    makers = {"create_sliding_window_causal_mask", "create_chunked_causal_mask"}
    return bool(makers & vars(sys.modules[type(model.get_decoder()).__module__]).keys())


def prompt_of(model: Any, tokens: torch.Tensor, arguments: dict[str, Any], most: int) -> Prompt:
    """For a text of at ``most`` so many tokens.

    Raises CannotGraph if the model is to get more than text and an encoder's output.
    """
    given = {name: own for name, own in arguments.items() if own is not None and own is not False}
    keyword = next((name for name in ("cache", "past_key_values") if name in given), "")
    cache, context = given.pop(keyword, None), dict[str, Any]()
    layers = getattr(getattr(cache, "self_attention_cache", cache), "layers", ())
    is_plain = layers and all(library_name(layer) in _PLAIN_LAYERS for layer in layers)
    if not (is_plain and given.pop("use_cache", False)):
        raise CannotGraph("the model's cache is not one of keys and values alone")
    windows = (vars(own).get("sliding_window", 0) for own in layers if own.is_sliding)
    if min(windows, default=most) < most and not _masks_its_window(model):
        raise CannotGraph("the model's cache has a window, and its mask has none")
    if model.config.is_encoder_decoder:
        encoded = given.pop("encoder_outputs")
        if not library_name(encoded) or list(encoded) != ["last_hidden_state"]:
            raise CannotGraph("the encoder gives more than its last hidden state")
        context = {"encoded": encoded[0], "encoded_mask": given.pop("attention_mask", None)}
        context |= {"encoded_class": type(encoded)}
        context |= {"encodes_text": model.main_input_name == "input_ids"}
    prompt = Prompt(
        tokens=tokens,
        mask=given.pop("decoder_attention_mask" if context else "attention_mask", None),
        positions=None if context else given.pop("position_ids", None),
        keeps_last=given.pop("logits_to_keep", None) is not None,
        cache_keyword=keyword,
        layers=len(layers),
        **context,
    )
    if given:
        raise CannotGraph(f"the model is given `{next(iter(given))}`")
    per_token = (own for own in (prompt.mask, prompt.positions) if own is not None)
    is_text = all(own.shape[1:] == tokens.shape[1:] for own in per_token) and tokens.numel() > 0
    devices = set(getattr(model, "hf_device_map", {}).values())
    if (
        not is_text
        or tokens.dtype != torch.long
        or tokens.device != model.device
        or len(devices) > 1
    ):
        raise CannotGraph("its prompt is not plain text on the model's one device")
    if not _prepares_as_usual(model, tokens, arguments, most):
        raise CannotGraph("the model prepares each token's inputs in a way of its own")
    return prompt
