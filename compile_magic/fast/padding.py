"""Pad texts to a few lengths, so that a few graphs serve them all."""

from __future__ import annotations

import warnings
from typing import Any

import torch
from torch.utils._pytree import tree_flatten, tree_unflatten

from compile_magic.fast.installing import Faster, Function, Stage, faster_for, result_for
from compile_magic.fast.reads import is_constant
from compile_magic.fast.tensors import power_of_two

_SHORTEST = 32
_PER_TOKEN = "input_ids", "attention_mask", "token_type_ids"
_CALLS_AHEAD = 24
"""Enough for a bucket's graph to be captured, after several others."""
Lengthwise = list[list[int]]
"""For each of a result's values, the dimensions that are as long as the text."""


def _bucket_of(length: int) -> int:
    return power_of_two(length, _SHORTEST)


def _is_text(given: dict[str, Any]) -> bool:
    tokens = given.get("input_ids")
    if type(tokens) is not torch.Tensor or tokens.ndim != 2 or not tokens.numel():
        return False
    others = (value for name, value in given.items() if name not in _PER_TOKEN)
    own = (given[name] for name in _PER_TOKEN if name in given)
    return all(map(is_constant, others)) and all(
        torch.is_tensor(value) and value.shape == tokens.shape for value in own
    )


def _cut(result: Any, dimensions: Lengthwise, length: int) -> Any:
    if not any(dimensions):
        return result
    values, layout = tree_flatten(result)
    for index, own in enumerate(dimensions):
        for dimension in own:
            values[index] = values[index].narrow(dimension, 0, length).contiguous()
    return tree_unflatten(values, layout)


def _lengthwise(plain: Any, padded: Any, length: int, eps: float) -> Lengthwise | None:
    """None unless the padded text's result holds the plain one's."""
    (wanted, layout), (found, other_layout) = tree_flatten(plain), tree_flatten(padded)
    if layout != other_layout:
        return None
    dimensions: Lengthwise = []
    for want, got in zip(wanted, found, strict=True):
        dimensions.append([])
        if not (torch.is_tensor(want) and torch.is_tensor(got) and want.ndim == got.ndim):
            if is_constant(want) and is_constant(got) and want == got:
                continue
            return None
        for dimension in (d for d in range(want.ndim) if want.shape[d] != got.shape[d]):
            if (want.shape[dimension], got.shape[dimension]) != (length, _bucket_of(length)):
                return None
            got = got.narrow(dimension, 0, length)
            dimensions[-1].append(dimension)
        rounding = max(eps, torch.finfo(want.dtype).eps) if want.is_floating_point() else 0.0
        if not (got.double() - want.double()).norm() <= 8 * rounding * want.double().norm():
            return None
    return dimensions


class _Buckets:
    """Calls a function with its text padded, wherever that is shown to be harmless."""

    def __init__(self, function: Function, faster: Faster, longest: int) -> None:
        self._function, self._model, self._longest = function, faster.owner, longest
        self._plain = faster.inside_compile()
        self._is_cast = Stage.AUTOCAST in faster.layers
        self._known: dict[Any, Lengthwise | None] = {}

    def _at_length(self, given: dict[str, Any], length: int) -> dict[str, Any]:
        """Cut short, or filled with tokens that are masked."""
        spare = length - given["input_ids"].shape[1]
        filling = {"input_ids": getattr(self._model.config, "pad_token_id", None) or 0}
        return {
            name: torch.nn.functional.pad(value, (0, spare), value=filling.get(name, 0))
            if name in _PER_TOKEN
            else value
            for name, value in given.items()
        }

    def _dimensions(self, given: dict[str, Any], size: int) -> Lengthwise | None:
        """Each bucket is tried once, on a text that leaves much of it to the padding."""
        key = size, *((name, None if name in _PER_TOKEN else own) for name, own in given.items())
        if key not in self._known:
            length = min(given["input_ids"].shape[1], size // 2 + 1)
            text, device = self._at_length(given, length), given["input_ids"].device.type
            text["attention_mask"] = torch.ones_like(text["attention_mask"])
            is_cast = self._is_cast or torch.is_autocast_enabled(device)
            eps = max(torch.finfo(torch.bfloat16 if is_cast else self._model.dtype).eps, 1e-4)
            results = self._plain(**text), self._plain(**self._at_length(text, size))
            self._known[key] = _lengthwise(*results, length, eps)
            if self._known[key] is None:
                warnings.warn(
                    f"fast.buckets does not pad to {size} tokens: that changes the result.",
                    stacklevel=2,
                )
        return self._known[key]

    def _warm_up(self, given: dict[str, Any]) -> None:
        longest, self._longest = self._longest, 0
        size = _SHORTEST
        while longest and size <= _bucket_of(longest):
            text = {
                name: own[:, :1].repeat(1, size // 2 + 1) if name in _PER_TOKEN else own
                for name, own in given.items()
            }
            for _ in range(_CALLS_AHEAD):
                self(**text)
            size *= 2

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        given = {name: value for name, value in kwargs.items() if value is not None}
        is_inference = not (torch.is_grad_enabled() or self._model.training)
        is_named = len(args) + ("input_ids" in kwargs) == 1 and not torch.compiler.is_compiling()
        given |= {"input_ids": args[0]} if args else {}
        if not (is_inference and is_named and _is_text(given)):
            return self._function(*args, **kwargs)
        length = given["input_ids"].shape[1]
        size, most = (
            _bucket_of(length),
            getattr(self._model.config, "max_position_embeddings", None),
        )
        if "attention_mask" not in given:
            given["attention_mask"] = torch.ones_like(given["input_ids"])
        if size > (most or size) or (dimensions := self._dimensions(given, size)) is None:
            return self._function(*args, **kwargs)
        self._warm_up(given)
        return _cut(self._function(**self._at_length(given, size)), dimensions, length)


def takes_tokens(model: Any) -> bool:
    """Whether it is a model of transformers whose one sequence is ``input_ids``."""
    has_one = not getattr(getattr(model, "config", None), "is_encoder_decoder", True)
    return has_one and getattr(model, "main_input_name", None) == "input_ids"


def buckets(model: Any, longest: int = 0) -> Any:
    """In inference, pad and mask a transformers model's texts to 32, 64, 128 or more tokens.

    Results are cut back to the text's length. Combine it with ``graphed`` or CUDA graphs. A bucket
    is used only if a trial shows that its padding leaves the result alone. With ``longest``, the
    first call warms up every bucket for texts up to that length.
    """
    faster = faster_for(model)
    if not takes_tokens(faster.owner):
        raise TypeError("buckets takes a model of transformers that reads input_ids alone.")
    faster.add(Stage.BUCKETS, lambda function: _Buckets(function, faster, longest))
    return result_for(faster)
