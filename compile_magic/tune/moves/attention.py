"""Moves to another attention kernel."""

from __future__ import annotations

from compile_magic.backends.rewrites import Technique
from compile_magic.tune.moves.move import Move, adding, needs_own_loop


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
