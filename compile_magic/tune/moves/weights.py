"""Moves that change how the weights are held: frozen, channels-last or quantized."""

from __future__ import annotations

import importlib.util
from dataclasses import replace

from compile_magic.backends.rewrites import AppliesTo, Technique
from compile_magic.fast.layout import convolution_weights
from compile_magic.fast.quantizing import quantizable
from compile_magic.measure.step_facts import abilities_of
from compile_magic.settings import Settings
from compile_magic.step.prepare import PreparedStep
from compile_magic.tune.moves.move import (
    Move,
    Tried,
    adding,
    needs_gpu,
    needs_inference,
    needs_own_loop,
    products_text,
    with_option,
)

_LAYOUT = Technique(
    label="channels-last", function="channels_last", subject=AppliesTo.MODEL, kind="layout"
)


def _needs_no_cache(prepared: PreparedStep, settings: Settings) -> str | None:
    """An index into a frozen cache goes out of range, which on a GPU ends the CUDA context."""
    return "It would freeze the static cache too." if prepared.has_static_cache else None


def _needs_convolutions(prepared: PreparedStep, settings: Settings) -> str | None:
    has_any = any(map(convolution_weights, prepared.models))
    return None if has_any else "The model has no convolution weights to convert."


def _quantizing(kind: str, saving: float) -> Move:
    def obstacle(prepared: PreparedStep, settings: Settings) -> str | None:
        if not any(map(quantizable, prepared.models)):
            return "The target is not a module with linear layers."
        if kind == "float8" and not abilities_of(prepared.device).float8:
            return needs_gpu(prepared, settings) or "This GPU has no float8."
        is_installed = importlib.util.find_spec("torchao")
        return None if is_installed else "It needs torchao: pip install torchao."

    return adding(
        Technique(
            label=kind,
            function="quantize",
            arguments=(f'"{kind}"',),
            subject=AppliesTo.MODEL,
            kind="quantization",
            is_lossy=True,
        ),
        obstacles=(needs_inference, obstacle),
        gain=lambda shares: saving * shares.matmul,
        evidence=lambda shares: f"Matrix products take {shares.matmul:.0%} of the step.",
        cost=1.2,
    )


FREEZING = Move(
    name="freezing",
    apply=lambda c: None if c.rewrites.static_cache or c.blocks else with_option(c, "freezing"),
    obstacles=(_needs_no_cache, needs_inference),
    gain=lambda shares: 0.3 * shares.products + 0.15 * (shares.products > 0),
    evidence=products_text,
)
CHANNELS_LAST = adding(
    _LAYOUT,
    # Freezing lays the weights out by itself.
    apply=lambda config: None if config.freezes else config.with_technique(_LAYOUT),
    is_listed=lambda prepared, settings: prepared.kind != "training",
    obstacles=(_needs_convolutions, needs_inference),
    gain=lambda shares: 0.14 * shares.convolution,
    evidence=lambda shares: f"Convolutions take {shares.convolution:.0%} of the step.",
    tried=Tried.BOTH,
)
CHANNELS_LAST_IN_TRAINING = replace(
    CHANNELS_LAST,
    is_listed=lambda prepared, settings: prepared.kind == "training",
    obstacles=(_needs_convolutions, needs_own_loop),
    tried=Tried.UNCOMPILED,  # Inductor chooses layouts by itself
)
QUANTIZING = (
    _quantizing("int8", 0.4),
    _quantizing("float8", 0.35),
    _quantizing("int8 weights", 0.15),
)
