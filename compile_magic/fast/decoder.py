"""A model of transformers on buffers of fixed size, so that one graph serves every token."""

from __future__ import annotations

import functools
import types
from dataclasses import dataclass
from typing import Any

import torch

from compile_magic.fast.graphing import Graphed
from compile_magic.fast.tensors import power_of_two

_SHORTEST_PROMPT = 16
_MOST_GRAPHED_TOKENS = 1024
"""In all of a prompt's rows. More than these keep a GPU busy with no graph."""
_NEXT_TOKEN = "is_next_token"
"""An attribute that marks a decoder's buffer for that."""


@functools.cache
def any_length_layer() -> Any:
    """The class of a static cache's layer as long as a tensor, so that its length is dynamic."""
    from transformers.cache_utils import StaticLayer

    class AnyLengthLayer(StaticLayer):  # type: ignore[misc]
        __module__ = StaticLayer.__module__  # guards and checks look into no object of ours

        def __init__(self, like: torch.Tensor) -> None:
            super().__init__(like.shape[1])
            self.like, self.cumulative_length = like, like.new_zeros((), dtype=torch.long)

        def get_max_length(self) -> Any:
            return self.like.shape[1]

        def get_mask_sizes(self, *_: Any) -> Any:
            return self.get_max_length(), 0

    return AnyLengthLayer


@dataclass(frozen=True, kw_only=True)
class Prompt:
    """What ``generate`` has prepared for its loop."""

    tokens: torch.Tensor
    mask: torch.Tensor | None
    positions: torch.Tensor | None
    keeps_last: bool
    """Whether the model takes ``logits_to_keep``."""
    cache_keyword: str
    layers: int
    encoded: torch.Tensor | None = None
    encoded_mask: torch.Tensor | None = None
    encoded_class: Any = None
    """That of the encoder's output."""
    encodes_text: bool = False
    """Then the encoder's output may be padded."""

    @property
    def encoded_length(self) -> int:
        """With its padding."""
        length = 0 if self.encoded is None else self.encoded.shape[1]
        return power_of_two(length, 4 * _SHORTEST_PROMPT) if self.encodes_text else length

    @property
    def form(self) -> tuple[Any, ...]:
        """Prompts of the same form can share their buffers."""
        encoded, mask = self.encoded, None if self.encodes_text else self.encoded_mask
        return (
            (len(self.tokens), self.tokens.device, self.positions is None, self.layers),
            encoded is not None and (self.encoded_length, encoded.shape[2:], encoded.dtype),
            mask is not None and (mask.shape, mask.dtype),
        )


def is_for_next_token(kwargs: dict[str, Any]) -> bool:
    """Whether these arguments of a model are a decoder's, for one token after its prompt."""
    return hasattr(kwargs.get("input_ids", kwargs.get("decoder_input_ids")), _NEXT_TOKEN)


def _read_prompt(state: Any, given: dict[str, Any]) -> torch.Tensor:
    for layer in state.encoded_layers:
        state.encoded_layers[layer] = False
    logits: torch.Tensor = state.model(**{**state.arguments, **given}).logits
    return logits[:, -1].float()


def _read_token(state: Any) -> None:
    state.logits.copy_(state.model(**state.arguments).logits[:, -1])
    state.position.add_(1)


class Decoder:
    """Holds ``length`` tokens of each row. After each call, ``logits`` score the next token."""

    def __init__(self, model: Any, prompt: Prompt, length: int) -> None:
        from transformers.cache_utils import Cache, EncoderDecoderCache

        self.length, rows, device = length, len(prompt.tokens), prompt.tokens.device
        self.token, self._position = (prompt.tokens.new_zeros(rows, 1) for _ in range(2))
        setattr(self.token, _NEXT_TOKEN, True)
        self._mask = prompt.tokens.new_zeros(rows, length)
        self._own = [any_length_layer()(self._mask) for _ in range(prompt.layers)]
        self._cross: list[Any] = []
        self._cached: list[torch.Tensor] = []
        self._context: list[torch.Tensor] = []
        self._tokens_keyword = "input_ids" if prompt.encoded is None else "decoder_input_ids"
        arguments, cache = {self._tokens_keyword: self.token}, Cache(layers=self._own)
        if prompt.encoded is None:
            arguments["attention_mask"] = self._mask
        else:
            arguments |= {"decoder_attention_mask": self._mask, **self._context_for(prompt)}
            cache = EncoderDecoderCache(cache, Cache(layers=self._cross))
        options: dict[str, Any] = {"use_cache": True, "return_dict": True}
        options |= {} if prompt.positions is None else {"position_ids": self._position}
        options |= {"logits_to_keep": 1} if prompt.keeps_last else {}
        self._state = state = types.SimpleNamespace(
            model=model,
            arguments={**arguments, **options, prompt.cache_keyword: cache},
            encoded_layers=getattr(cache, "is_updated", {}),
            position=self._position,
            logits=None,
        )
        """All that its graphs read, where their guards can find it."""
        name = f"`{type(model).__name__}`"
        self.prompts = Graphed(functools.partial(_read_prompt, state), name, device)
        self.steps = Graphed(functools.partial(_read_token, state), name, device)

    def _context_for(self, prompt: Any) -> dict[str, Any]:
        """Make the buffers for what the encoder gave. Returns the model's arguments for them."""
        rows, length = len(prompt.tokens), prompt.encoded_length
        self._context.append(prompt.encoded.new_zeros(rows, length, *prompt.encoded.shape[2:]))
        self._cross += (any_length_layer()(self._context[0]) for _ in range(prompt.layers))
        arguments = {"encoder_outputs": prompt.encoded_class(last_hidden_state=self._context[0])}
        if prompt.encodes_text:
            self._context.append(prompt.tokens.new_zeros(rows, length))
        elif prompt.encoded_mask is not None:
            self._context.append(torch.zeros_like(prompt.encoded_mask))
        return arguments | dict(zip(["attention_mask"], self._context[1:], strict=False))

    @property
    def logits(self) -> torch.Tensor:
        found: torch.Tensor = self._state.logits
        return found

    @property
    def cache_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self._cached)

    def _complete(self, logits: torch.Tensor, prompt: Prompt) -> None:
        """Once the cache is allocated. Its lengths are dynamic, so one compile serves them all."""
        layers = [layer for layer in (*self._own, *self._cross) if layer.is_initialized]
        tensors = [t for own in layers for t in (own.keys, own.values, own.cumulative_length)]
        self._state.logits, self._cached = torch.empty_like(logits), tensors
        for tensor in tensors:  # transformers' mark has torch 2.8 compile again for each cache
            torch._dynamo.mark_static_address(tensor, guard=False)
        for layer in (own for own in layers if own in self._own or prompt.encodes_text):
            torch._dynamo.maybe_mark_dynamic(layer.keys, 2)
            torch._dynamo.maybe_mark_dynamic(layer.values, 2)
        for tensor in (self._mask, *(self._context if prompt.encodes_text else ())):
            torch._dynamo.maybe_mark_dynamic(tensor, 1)

    def _arguments_for(self, prompt: Prompt, length: int) -> dict[str, Any]:
        """Tokens that follow the prompt's own change nothing before them, and are written over."""
        rows, own = prompt.tokens.shape

        def padded(tensor: torch.Tensor) -> torch.Tensor:
            return torch.nn.functional.pad(tensor.expand(rows, own), (0, length - own)).contiguous()

        given = {self._tokens_keyword: padded(prompt.tokens)}
        given |= {} if prompt.positions is None else {"position_ids": padded(prompt.positions)}
        last = prompt.tokens.new_full((1,), own - 1)
        return given | ({"logits_to_keep": last} if prompt.keeps_last else {})

    def read(self, prompt: Prompt) -> None:
        """Start a new text."""
        rows, length = prompt.tokens.shape
        torch._foreach_zero_([self._mask, *self._context, *self._cached])
        self._mask[:, :length] = 1 if prompt.mask is None else prompt.mask
        for buffer, given in zip(
            self._context, (prompt.encoded, prompt.encoded_mask), strict=False
        ):
            width = (prompt.encoded if given is None else given).shape[1]  # type: ignore[union-attr]
            buffer[:, :width] = 1 if given is None else given
        can_pad = prompt.keeps_last and prompt.positions is not None and self.prompts.is_on
        padded = power_of_two(length, _SHORTEST_PROMPT)
        is_short = rows * padded <= _MOST_GRAPHED_TOKENS
        arguments = self._arguments_for(prompt, padded if can_pad and is_short else length)
        has_few_lengths = is_short and (can_pad or prompt.encoded is not None)
        is_graphed = has_few_lengths and self._state.logits is not None
        logits = (self.prompts if is_graphed else self.prompts.function)(arguments)
        if self._state.logits is None:
            self._complete(logits, prompt)
        self.logits.copy_(logits)
        counts = [layer.cumulative_length for layer in self._own]
        torch._foreach_zero_(counts)
        torch._foreach_add_(counts, length)
        self._mask[:, length:] = 1
        if prompt.positions is not None:
            self._position.copy_(prompt.positions[:, -1:] + 1)

    def go_on_from(self, full: Decoder, prompt: Prompt) -> None:
        """Take over the text of a shorter one."""
        pairs = zip((*self._own, *self._cross), (*full._own, *full._cross), strict=True)
        for layer, old in (pair for pair in pairs if pair[1].is_initialized):
            if not layer.is_initialized:
                layer.lazy_initialization(old.keys, old.values)
            layer.reset()
            layer.keys[:, :, : old.max_cache_len] = old.keys
            layer.values[:, :, : old.max_cache_len] = old.values
            layer.cumulative_length.copy_(old.cumulative_length)
        if self._state.logits is None:
            self._complete(full.logits, prompt)
        self._state.encoded_layers.update(full._state.encoded_layers)
        self._mask.fill_(1)[:, : full.length] = full._mask
        torch._foreach_copy_(
            [self.token, self._position, *self._context],
            [full.token, full._position, *full._context],
        )
