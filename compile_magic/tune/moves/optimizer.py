"""Moves that speed up the optimizer's step."""

from __future__ import annotations

from dataclasses import replace

from compile_magic.backends.rewrites import FUSED, Technique
from compile_magic.measure.step_facts import can_fuse
from compile_magic.settings import Settings
from compile_magic.step.prepare import PreparedStep
from compile_magic.tune.moves.move import (
    WORTH_A_TRY,
    Move,
    Tried,
    adding,
    needs_own_loop,
    unless_kept,
)


def _optimizer(technique: Technique) -> Move:
    compiles = technique.compiles

    def obstacle(prepared: PreparedStep, settings: Settings) -> str | None:
        optimizers = prepared.optimizers
        if any(id(optimizer) not in prepared.names for optimizer in optimizers):
            return "No variable holds the optimizer."
        if any(optimizer.defaults.get("fused") for optimizer in optimizers):
            return "The optimizer is fused already."
        has_fused_form = all(can_fuse([optimizer]) for optimizer in optimizers)
        if not compiles:
            return None if has_fused_form else "This optimizer has no fused form."
        if has_fused_form:
            return "The fused optimizer does the same, with no compile."
        groups = (group for optimizer in optimizers for group in optimizer.param_groups)
        is_scheduled = any("initial_lr" in group for group in groups)
        return "Each new learning rate would compile it again." if is_scheduled else None

    return adding(
        technique,
        apply=lambda config: None if config.rewrites.graph else config.with_technique(technique),
        is_listed=lambda prepared, settings: bool(prepared.optimizers),
        obstacles=(unless_kept, needs_own_loop, obstacle),
        gain=lambda shares: max(0.6 * shares.optimizer, WORTH_A_TRY),
        evidence=lambda shares: f"The optimizer takes {shares.optimizer:.0%} of the step.",
        cost=1.0 if compiles else 0.5,
        tried=Tried.COMPILED if compiles else Tried.BOTH,
        is_customary=not compiles,
    )


OPTIMIZERS = (
    _optimizer(FUSED),
    _optimizer(
        replace(FUSED, label="compiled optimizer", function="compile_optimizer", compiles=True)
    ),
)
