"""Moves that keep fewer activations: a loss in chunks, or working them out again later."""

from __future__ import annotations

from dataclasses import replace

from compile_magic.backends.config import Config
from compile_magic.compiler.inductor.options import known_options
from compile_magic.settings import Settings
from compile_magic.step.prepare import PreparedStep
from compile_magic.tune.moves.extent import LOSS
from compile_magic.tune.moves.move import Move, with_option

_CHUNKS = "auto_chunker.enable"
_OF_ANY_WIDTH = {"auto_chunker.amplify_ratio_threshold": 1}
"""By default the logits must be eight times the size of the weights that give them."""


def _memory_budget(share: float) -> Move:
    def apply(config: Config) -> Config | None:
        is_less = share < (config.rewrites.memory_budget or 1)
        return config.rewritten(memory_budget=share) if is_less else None

    return Move(
        name=f"memory budget {share}",
        apply=apply,
        is_listed=_is_short_of_memory,
        gain=lambda shares: 0.0,
        evidence=lambda shares: "It trades time for memory, until the step fits.",
        saves_memory=True,
    )


def _in_chunks(config: Config) -> Config | None:
    """Inductor chunks only a loss that it compiles together with the logits."""
    chunked = None if config.blocks else with_option(LOSS.apply(config) or config, _CHUNKS)
    return chunked and replace(chunked, options={**chunked.options, **_OF_ANY_WIDTH})


def _needs_chunker(prepared: PreparedStep, settings: Settings) -> str | None:
    return None if _CHUNKS in known_options() else "This torch cannot work a loss out in chunks."


def _is_short_of_memory(prepared: PreparedStep, settings: Settings) -> bool:
    return prepared.kind == "training" and bool(settings.max_memory)


CHUNKED_LOSS = Move(
    name="loss in chunks",
    apply=_in_chunks,
    is_listed=_is_short_of_memory,
    obstacles=(*LOSS.obstacles, _needs_chunker),
    gain=lambda shares: 0.0,
    evidence=lambda shares: "It holds the logits of a few rows at a time, until the step fits.",
    saves_memory=True,
)
MEMORY_BUDGETS = tuple(map(_memory_budget, (0.6, 0.3, 0.1)))
