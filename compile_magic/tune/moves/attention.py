"""Moves to another attention kernel, or that let attention keep its own."""

from __future__ import annotations

from compile_magic.backends.rewrites import Technique
from compile_magic.integrations import transformers
from compile_magic.tune.moves.move import WORTH_A_TRY, Move, adding, needs_own_loop


def _attention(label: str, kernel: str, device: str) -> Move:
    return adding(
        Technique(
            label=label, function="prefer_attention", arguments=(f'"{kernel}"',), kind="attention"
        ),
        is_listed=lambda prepared, settings: prepared.device.type == device,
        obstacles=(needs_own_loop,),
        gain=lambda shares: 0.3 * shares.attention,
        evidence=lambda shares: f"Fused attention takes {shares.attention:.0%} of the step.",
    )


ATTENTIONS = (
    _attention("cuDNN attention", "cudnn", "cuda"),
    _attention("flash attention", "flash", "cuda"),
    _attention("unfused attention", "math", "cpu"),
)
NO_MASKS = adding(
    Technique(label="masks skipped", function="skip_masks", kind="masks", takes_models=True),
    is_listed=lambda prepared, settings: (
        prepared.kind != "generation" and any(map(transformers.is_model, prepared.guard.objects))
    ),
    obstacles=(needs_own_loop,),
    gain=lambda shares: max(0.9 * shares.lost_attention + 0.5 * shares.attention, WORTH_A_TRY),
    is_customary=True,
    evidence=lambda shares: (
        "Attention lost its fused kernel, perhaps to a mask that only compiled code makes."
        if shares.lost_attention
        else f"Fused attention takes {shares.attention:.0%} of the step."
    ),
)
