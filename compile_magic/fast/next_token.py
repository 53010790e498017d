"""Choose each next token as transformers does, in a CUDA graph wherever its options allow."""

from __future__ import annotations

import functools
import math
import types
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from compile_magic.fast.decoder import Decoder
from compile_magic.fast.graphing import Graphed, Repeated

_BANS: dict[str, Callable[[Any, int], Any]] = {
    "MinLengthLogitsProcessor": lambda own, length: length < own.min_length,
    "MinNewTokensLengthLogitsProcessor": lambda own, length: (
        length - own.prompt_length_to_skip < own.min_new_tokens
    ),
    "SuppressTokensAtBeginLogitsProcessor": lambda own, length: length == own.begin_index,
    "SuppressTokensLogitsProcessor": lambda own, length: True,
}
"""The processors that forbid some tokens, and whether each does so after a text of some length."""
_PENALTY = "RepetitionPenaltyLogitsProcessor"
_WARPERS = (
    *("TemperatureLogitsWarper", "TopKLogitsWarper", "TopPLogitsWarper", "MinPLogitsWarper"),
    *("EpsilonLogitsWarper", "LogitNormalization"),
)
"""The processors that read the scores alone."""


def library_name(value: Any) -> str:
    """The name of its class, if that is one of transformers' own."""
    kind = type(value)
    return kind.__name__ if kind.__module__.startswith("transformers.") else ""


@dataclass(frozen=True)
class Rules:
    """How ``generate`` was asked to choose tokens, and to stop."""

    processors: Any
    criteria: Any
    config: Any

    @functools.cached_property
    def fit_a_graph(self) -> bool:
        """A graph applies the bans first, so none may follow a warper."""
        has_warped = False
        for own in self.processors:
            name = library_name(own)
            is_penalty = name == _PENALTY and getattr(own, "prompt_ignore_length", None) is None
            has_warped |= name in _WARPERS
            if not (is_penalty or name in _WARPERS or (name in _BANS and not has_warped)):
                return False
        return True

    @functools.cached_property
    def other_criteria(self) -> list[Any]:
        """All but the length and the tokens that end a text."""
        usual = "MaxLengthCriteria", "EosTokenCriteria"
        return [own for own in self.criteria if library_name(own) not in usual]

    def bans(self, length: int) -> list[Any]:
        named = ((own, library_name(own)) for own in self.processors)
        return [own for own, name in named if name in _BANS and _BANS[name](own, length)]


def _take_token(state: Any, scores: torch.Tensor) -> None:
    if state.samples:
        token = torch.multinomial(scores.softmax(-1), 1)
    else:
        token = scores.argmax(-1, keepdim=True)
    state.token.copy_(token if state.pad is None else token.where(state.goes_on, state.pad))
    state.text.index_copy_(1, state.length, state.token)
    state.length.add_(1)
    state.goes_on.logical_and_(state.is_no_end[token])


def _choose_token(state: Any) -> None:
    scores = state.logits.masked_fill(state.is_banned, -math.inf)
    for processor in state.processors:
        scores = processor(state.text, scores)
    _take_token(state, scores)


class Chooser:
    """Reads a decoder's logits, and writes its next token."""

    def __init__(self, decoder: Decoder) -> None:
        token, words = decoder.token, decoder.logits.shape[1]
        self._state = types.SimpleNamespace(
            logits=decoder.logits,
            token=token,
            text=token.new_zeros(len(token), decoder.length + 1),
            length=token.new_zeros(1),
            goes_on=torch.ones_like(token, dtype=torch.bool),
            is_banned=token.new_zeros(1, words, dtype=torch.bool),
            is_no_end=token.new_ones(words, dtype=torch.bool),
        )
        function = functools.partial(_choose_token, self._state)
        self.choices = Graphed(function, "the choice of a token", token.device)
        self.length = 0

    @property
    def text(self) -> torch.Tensor:
        found: torch.Tensor = self._state.text[:, : self.length]
        return found

    @property
    def goes_on(self) -> torch.Tensor:
        """For each row, whether it has yet to end."""
        found: torch.Tensor = self._state.goes_on
        return found

    def begin(self, rules: Rules, text: torch.Tensor, goes_on: torch.Tensor | bool) -> None:
        state, self._rules, self.length = self._state, rules, text.shape[1]
        state.text[:] = text[:, :1]  # a penalty for repeats counts each token once
        state.text[:, : self.length] = text
        state.length.fill_(self.length)
        state.goes_on[:] = goes_on
        state.is_no_end.fill_(True)
        words = torch.arange(len(state.is_no_end), device=text.device)
        for own in (own for own in rules.criteria if library_name(own) == "EosTokenCriteria"):
            state.is_no_end &= ~torch.isin(words, own.eos_token_id.to(text.device))
        pads = any(hasattr(own, "eos_token_id") for own in rules.criteria)
        pad = rules.config.pad_token_id
        state.pad = int(rules.config._pad_token_tensor if pad is None else pad) if pads else None
        state.samples = bool(rules.config.do_sample)
        in_graph = rules.processors if rules.fit_a_graph else ()
        state.processors = [own for own in in_graph if library_name(own) not in _BANS]
        self._choose = Repeated(self.choices)
        self._bans: list[Any] | None = None

    def _ban(self, bans: list[Any]) -> None:
        scores, self._bans = torch.zeros_like(self._state.logits[:1]), bans
        for ban in bans:
            scores = ban(self.text[:1], scores)
        self._state.is_banned.copy_(scores.isinf())

    def choose(self) -> None:
        rules, state = self._rules, self._state
        if rules.fit_a_graph:
            if (bans := rules.bans(self.length)) != self._bans:
                self._ban(bans)
            self._choose()
        else:  # the user's own code may keep what it is given
            _take_token(state, rules.processors(self.text.clone(), state.logits.clone()))
        self.length += 1
        for criterion in rules.other_criteria:
            state.goes_on[:, 0] &= ~(
                state.goes_on.new_zeros(()) | criterion(self.text.clone(), None)
            )
