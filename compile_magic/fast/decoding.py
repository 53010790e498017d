"""A loop in place of that in transformers' ``generate``, which spends its time in Python."""

from __future__ import annotations

import contextlib
import math
import threading
from collections.abc import Iterator
from typing import Any

import torch

from compile_magic.fast.decodable import check_call, generation_library, prompt_of
from compile_magic.fast.decoder import Decoder, Prompt, is_for_next_token
from compile_magic.fast.generation import compiled_only_if
from compile_magic.fast.graphing import Graphed, Repeated, never_replaying
from compile_magic.fast.installing import Function, Stage, faster_for, method_of, result_for
from compile_magic.fast.next_token import Chooser, Rules
from compile_magic.fast.quantizing import unquantized
from compile_magic.fast.reads import CannotGraph
from compile_magic.fast.tensors import power_of_two

_LEAST_ROOM = 128
"""The tokens that a new text has room for. After those its cache doubles."""
_SPARE_BYTES = 2**28
"""What the caches of other lengths and batch sizes may hold, if the one in use is smaller."""
_MOST_DECODERS = 16


class _OnHost:
    """Copies that can be waited for while the GPU goes on with later work."""

    def __init__(self, *tensors: torch.Tensor) -> None:
        device, is_cuda = tensors[0].device, tensors[0].is_cuda
        self._copies = [own.to("cpu", non_blocking=is_cuda, copy=True) for own in tensors]
        self._event = torch.cuda.current_stream(device).record_event() if is_cuda else None

    def wait(self) -> list[torch.Tensor]:
        if self._event is not None:
            self._event.synchronize()
        return self._copies


class DecodeLoop:
    """Stands in for one model's ``generate``."""

    def __init__(self, generate: Function, model: Any) -> None:
        self._generate, self._model, self._lock = generate, model, threading.Lock()
        self._decoders: dict[Any, Decoder] = {}
        """The one used last comes last."""
        self._choosers: dict[Decoder, Chooser] = {}
        self.unserved: str | None = None
        """Why the latest call ran as it is, as a clause."""

    def _graphs(self) -> Iterator[Graphed]:
        for decoder in self._decoders.values():
            yield from (decoder.steps, decoder.prompts)
        yield from (chooser.choices for chooser in self._choosers.values())

    @property
    def replays(self) -> int:
        """Of the model's call for one token."""
        return sum(decoder.steps.replays for decoder in self._decoders.values())

    @property
    def refusal(self) -> str | None:
        """Why the latest call ran as it is, or why its tokens are no graph."""
        reasons = (decoder.steps.refusal for decoder in self._decoders.values())
        return self.unserved or next(filter(None, reasons), None)

    def pools(self) -> set[tuple[int, ...]]:
        """The ids of its graphs' memory pools."""
        return {pool for graphed in self._graphs() for pool in graphed.pools()}

    def unreplayed(self) -> contextlib.AbstractContextManager[None]:
        """For a block, the loop calls the model for every token."""
        return never_replaying()

    def _decoder_for(self, prompt: Prompt, length: int) -> Decoder:
        model, device = self._model, prompt.tokens.device.type
        modes = torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device)
        words = model.config.get_text_config(decoder=True).vocab_size
        key = prompt.form, length, model.dtype, words, modes, torch.is_inference_mode_enabled()
        is_known = key in self._decoders
        self._decoders[key] = (
            self._decoders.pop(key) if is_known else Decoder(model, prompt, length)
        )
        return self._decoders[key]

    def _chooser_for(self, decoder: Decoder) -> Chooser:
        """Call it once the decoder has its cache. Older ones make way for that."""
        spare_bytes = max(decoder.cache_bytes, _SPARE_BYTES)
        for count, (key, old) in enumerate(list(self._decoders.items())[-2::-1], 2):
            spare_bytes -= old.cache_bytes
            if spare_bytes < 0 or count > _MOST_DECODERS:
                self._choosers.pop(self._decoders.pop(key), None)
        if decoder not in self._choosers:
            self._choosers[decoder] = Chooser(decoder)
        return self._choosers[decoder]

    def _decoded(self, prompt: Prompt, rules: Rules, streamer: Any) -> torch.Tensor:
        most, config = rules.criteria.max_length or math.inf, self._model.config
        limits = (
            getattr(config, f"max_{n}", 0) for n in ("target_positions", "position_embeddings")
        )
        positions = next(filter(None, limits), math.inf)
        given = prompt.tokens.shape[1]
        wanted = given + int(min(max(most - given, 0), _LEAST_ROOM))
        decoder = self._decoder_for(prompt, power_of_two(wanted, _LEAST_ROOM))
        with unquantized():  # a prompt runs uncompiled, where quantized weights are only slower
            decoder.read(prompt)
        (chooser := self._chooser_for(decoder)).begin(rules, prompt.tokens, True)
        step = Repeated(decoder.steps)
        while True:
            chooser.choose()
            chosen = _OnHost(chooser.goes_on, *([] if streamer is None else [decoder.token]))
            # A replay is queued before the text is known to go on, so that the GPU never idles.
            has_room = chooser.length < min(most, positions, decoder.length)
            if is_ahead := has_room and step.is_replayed:
                step()
            goes_on, *token = chosen.wait()
            if streamer is not None:
                streamer.put(token[0][:, 0])
            if chooser.length >= most or not goes_on.any():
                _OnHost(decoder.token).wait()  # the next text may be on another stream
                return chooser.text.clone()
            if chooser.length > decoder.length:
                full, decoder = decoder, self._decoder_for(prompt, 2 * decoder.length)
                decoder.go_on_from(full, prompt)
                so_far = chooser.text, chooser.goes_on
                (chooser := self._chooser_for(decoder)).begin(rules, *so_far)
                step = Repeated(decoder.steps)
            if not is_ahead:
                step()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        streamer = kwargs.get("streamer")

        def loop(
            model: Any,
            input_ids: torch.Tensor,
            logits_processor: Any,
            stopping_criteria: Any,
            generation_config: Any,
            **model_kwargs: Any,
        ) -> Any:
            """transformers calls it with all prepared, and knows its parameters by name."""
            rules = logits_processor, stopping_criteria, generation_config
            mode = generation_config.get_generation_mode()
            usual = generation_library().GENERATION_MODES_MAPPING[mode]
            try:
                is_same = model is self._model and usual == "_sample"
                if not is_same or generation_config.return_dict_in_generate:
                    raise CannotGraph("the model's own `generate` asks for more")
                prompt = prompt_of(model, input_ids, model_kwargs, generation_config.max_length)
            except CannotGraph as error:
                self.unserved = str(error)
                model_kwargs |= {} if streamer is None else {"streamer": streamer}
                return getattr(model, usual)(input_ids, *rules, **model_kwargs)
            text = self._decoded(prompt, Rules(*rules), streamer)
            if streamer is not None:
                streamer.end()
            return text

        with contextlib.ExitStack() as stack:
            try:
                check_call(self._model, args, kwargs)
                if not self._lock.acquire(blocking=False):
                    raise CannotGraph("another call is using the cache")
                stack.callback(self._lock.release)
                self.unserved, kwargs["custom_generate"] = None, loop
            except CannotGraph as error:
                self.unserved = str(error)
            return self._generate(*args, **kwargs)


def decode_loop(model: Any) -> Any:
    """Let ``model.generate`` decode on a static cache, and on a GPU by replaying CUDA graphs.

    Greedy search and sampling are served, with padding, stopping criteria and streamers. For any
    other call the original runs. With ``compile``, only the call for one token is compiled, and
    that once for texts of all lengths.
    """
    faster = faster_for(model)
    if not isinstance(faster.owner, generation_library().GenerationMixin):
        raise TypeError(
            "decode_loop takes a model of transformers that can generate. Of a wrapper, pass the "
            "model inside, such as PEFT's model.get_base_model()."
        )
    compiled_only_if(faster, is_for_next_token)
    method_of(faster.owner, "generate").add(
        Stage.COMPILE, lambda own: DecodeLoop(own, faster.owner)
    )
    return result_for(faster)
