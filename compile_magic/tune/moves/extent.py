"""Moves that change what one graph covers: the loss too, the blocks alone, or every size."""

from __future__ import annotations

from dataclasses import replace

from compile_magic.backends.config import Config
from compile_magic.backends.rewrites import AppliesTo, Decoding
from compile_magic.backends.rewritten import with_loss
from compile_magic.fast.derivatives import can_trace_derivatives
from compile_magic.report.units import count
from compile_magic.settings import Settings
from compile_magic.step import blocks
from compile_magic.step.prepare import PreparedStep
from compile_magic.tune.moves.launches import without_graphs
from compile_magic.tune.moves.move import (
    WORTH_A_TRY,
    Move,
    needs_gpu,
    needs_own_loop,
    unless_kept,
)


def _in_blocks(config: Config) -> Config | None:
    """A CUDA graph for each block would cost more than it spares, and so would frozen weights."""
    rewrites = config.rewrites
    if config.blocks or config.freezes or rewrites.takes_loss or rewrites.has_decode_loop:
        return None
    return replace(config, blocks=True, mode=without_graphs(config.mode))


def _with_shared_blocks(config: Config) -> Config | None:
    """Each block is then a call from Python, which only the loop's CUDA graphs spare."""
    is_due = config.rewrites.decoding is Decoding.GRAPHED_LOOP and not config.rewrites.shared_blocks
    return config.rewritten(shared_blocks=True) if is_due else None


def _with_loss(config: Config, **rewrites: bool) -> Config | None:
    """The target is then a function, and the model's own call is traced through."""
    if config.blocks or config.rewrites.takes_loss:
        return None
    return config.rewritten(techniques=config.rewrites.without(AppliesTo.MODEL), **rewrites)


def _needs_blocks(prepared: PreparedStep, settings: Settings) -> str | None:
    has_blocks = blocks.stacks_of(prepared)
    return None if has_blocks else "The model is not made of repeated blocks of one shape."


def _needs_loss(prepared: PreparedStep, settings: Settings) -> str | None:
    if with_loss(prepared) is not None:
        return None
    return "No assignments in a row lead from a call of the model to a loss outside it."


def _needs_newer_torch(prepared: PreparedStep, settings: Settings) -> str | None:
    return None if can_trace_derivatives() else "This torch cannot trace torch.autograd.grad."


BLOCKS = Move(
    name="blocks only",
    apply=_in_blocks,
    obstacles=(_needs_blocks, unless_kept),
    gain=lambda shares: 0.8 * shares.lost_attention,  # else it comes last, or as a way out
    evidence=lambda shares: (
        "Attention lost its fused kernel, perhaps to a mask that is made outside the blocks."
        if shares.lost_attention
        else "It shortens the compile."
    ),
    cost=0.4,
)
SHARED_BLOCKS = Move(
    name="blocks shared",
    apply=_with_shared_blocks,
    is_listed=lambda prepared, settings: prepared.kind == "generation",
    obstacles=(needs_gpu, _needs_blocks),
    gain=lambda shares: WORTH_A_TRY,
    evidence=lambda shares: "It shortens the compile.",
    cost=0.4,
    is_customary=True,
)
LOSS = Move(
    name="loss compiled",
    apply=lambda config: _with_loss(config, loss=True),
    is_listed=lambda prepared, settings: prepared.kind == "training",
    obstacles=(unless_kept, needs_own_loop, _needs_loss),
    gain=lambda shares: max(0.6 * shares.loss, WORTH_A_TRY),
    evidence=lambda shares: f"The loss takes {shares.loss:.0%} of the step.",
    saves_memory=True,
    is_customary=True,
)
DERIVATIVES = Move(
    name="derivatives traced",
    apply=lambda config: _with_loss(config, derivatives=True),
    is_listed=lambda prepared, settings: prepared.eager_run.has_second_derivative,
    obstacles=(unless_kept, needs_own_loop, _needs_newer_torch),
    gain=lambda shares: WORTH_A_TRY,
    evidence=lambda shares: "Compiled code has no second derivative, unless it takes the first.",
    is_customary=True,
)
DYNAMIC = Move(
    name="dynamic shapes",
    apply=lambda config: replace(config, dynamic=True) if config.dynamic is None else None,
    is_listed=lambda prepared, settings: prepared.kind != "generation",
    gain=lambda shares: 0.1 * (shares.input_shapes > 1),
    evidence=lambda shares: f"The step's inputs come in {count(shares.input_shapes, 'shape')}.",
)
