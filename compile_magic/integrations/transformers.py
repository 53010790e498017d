"""transformers' ``generate``: its tokens, its own compiling, and its static cache."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from compile_magic.compiler.dynamo.frames import CompiledPart
from compile_magic.fast.generation import has_its_cache, static_cache_in
from compile_magic.runtime.patching import ABSENT, replaced


def is_model(value: Any) -> bool:
    library = sys.modules.get("transformers.modeling_utils")
    return library is not None and isinstance(value, library.PreTrainedModel)


def decoding_with(compiled: Callable[..., Any], eager: Callable[..., Any]) -> Callable[..., Any]:
    """A ``forward`` that is eager until the static cache is allocated, and compiled after.

    A cache made inside a CUDA graph would be overwritten by the graph for the next token.
    """

    def forward(*args: Any, **kwargs: Any) -> Any:
        return (compiled if has_its_cache(kwargs) else eager)(*args, **kwargs)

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


def own_compile(model: Any) -> Callable[..., Any] | None:
    """What ``generate`` has compiled of this model by itself, as it does on a GPU."""
    compiled: Callable[..., Any] | None = vars(model).get("_compiled_call")
    return compiled


def as_if_capturing() -> contextlib.AbstractContextManager[None]:
    """For a block, transformers builds the masks that it builds in a CUDA graph.

    A mask changes attention's kernel, and so its rounding and its dropout.
    """
    library = sys.modules.get("transformers.utils.import_utils")
    if not hasattr(library, "is_cuda_stream_capturing"):
        return contextlib.nullcontext()
    return replaced(library, "is_cuda_stream_capturing", lambda: True)


def can_generate(module: Any) -> bool:
    return hasattr(module, "generation_config")
