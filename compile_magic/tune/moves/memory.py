"""Moves that work activations out again in the backward pass, to keep fewer."""

from __future__ import annotations

from compile_magic.backends.config import Config
from compile_magic.tune.moves.move import Move


def _memory_budget(share: float) -> Move:
    def apply(config: Config) -> Config | None:
        is_less = share < (config.rewrites.memory_budget or 1)
        return config.rewritten(memory_budget=share) if is_less else None

    return Move(
        name=f"memory budget {share}",
        apply=apply,
        is_listed=lambda prepared, settings: (
            prepared.kind == "training" and bool(settings.max_memory)
        ),
        gain=lambda shares: 0.0,
        evidence=lambda shares: "It trades time for memory, until the step fits.",
        saves_memory=True,
    )


MEMORY_BUDGETS = tuple(map(_memory_budget, (0.6, 0.3, 0.1)))
