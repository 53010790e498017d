"""Moves that change how the weights are held: frozen, channels-last, quantized or padded."""

from __future__ import annotations

import importlib.util
from dataclasses import replace

from compile_magic.backends.config import Config
from compile_magic.backends.rewrites import AppliesTo, Technique
from compile_magic.fast.layout import convolution_weights, hook_tables
from compile_magic.fast.quantizing import quantizable
from compile_magic.fast.vocabulary import misaligned_layers
from compile_magic.measure.step_facts import abilities_of
from compile_magic.settings import Settings
from compile_magic.step.prepare import PreparedStep
from compile_magic.tune.moves.generation import BLOCK_SIZES
from compile_magic.tune.moves.move import (
    Move,
    Tried,
    adding,
    matmul_text,
    needs_gpu,
    needs_inference,
    needs_own_loop,
    products_text,
    unless_kept,
    with_option,
)
from compile_magic.tune.moves.precision import with_autocast_alone

_LAYOUT = Technique(
    label="channels-last", function="channels_last", subject=AppliesTo.MODEL, kind="layout"
)


def _needs_no_cache(prepared: PreparedStep, settings: Settings) -> str | None:
    """An index into a frozen cache goes out of range, which on a GPU ends the CUDA context."""
    return "It would freeze the static cache too." if prepared.has_static_cache else None


def _needs_convolutions(prepared: PreparedStep, settings: Settings) -> str | None:
    if not (models := list(filter(convolution_weights, prepared.models))):
        return "The model has no convolution weights to convert."
    have_hooks = all(any(hook_tables(model)) for model in models)
    return "The model's hooks would be shown the other layout." if have_hooks else None


def _quantizing(kind: str, saving: float, *, in_decoding: float) -> Move:
    """Each saving is a share of the products' time. With few rows that goes to reading weights."""
    technique = Technique(
        label=kind,
        function="quantize",
        arguments=(f'"{kind}"',),
        subject=AppliesTo.MODEL,
        kind="quantization",
        is_lossy=True,
    )

    def apply(config: Config) -> Config | None:
        """Inductor's usual block sizes are not the best for a kernel that reads 8-bit weights."""
        made = config.with_technique(technique)
        return (made and kind == "int8 weights" and BLOCK_SIZES.apply(made)) or made

    def obstacle(prepared: PreparedStep, settings: Settings) -> str | None:
        if not any(quantizable(model, kind) for model in prepared.models):
            needs = " in bfloat16 on a GPU" if kind == "int4 weights" else ""
            return f"The target is not a module with linear layers{needs}."
        if kind == "float8" and not abilities_of(prepared.device).float8:
            return needs_gpu(prepared, settings) or "This GPU has no float8."
        is_installed = importlib.util.find_spec("torchao")
        return None if is_installed else "It needs torchao: pip install torchao."

    return adding(
        technique,
        apply=apply,
        is_listed=lambda prepared, settings: bool(saving) or prepared.kind == "generation",
        obstacles=(needs_inference, obstacle),
        gain=lambda shares: (in_decoding if shares.decodes else saving) * shares.matmul,
        evidence=matmul_text,
        cost=1.2,
    )


def _frozen(config: Config) -> Config | None:
    """It folds autocast's casts. Copies of the weights would only add a wait to each call."""
    if config.rewrites.decoding or config.blocks:
        return None
    return with_option(with_autocast_alone(config), "freezing")


FREEZING = Move(
    name="freezing",
    apply=_frozen,
    obstacles=(_needs_no_cache, needs_inference),
    gain=lambda shares: 0.3 * shares.products + 0.15 * (shares.products > 0),
    evidence=products_text,
)
CHANNELS_LAST = adding(
    _LAYOUT,
    # Freezing lays the weights out by itself.
    apply=lambda c: None if c.freezes or c.rewrites.takes_loss else c.with_technique(_LAYOUT),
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
INT8_WEIGHTS = _quantizing("int8 weights", 0.15, in_decoding=0.45)
QUANTIZING = (
    _quantizing("int8", 0.4, in_decoding=0.1),
    _quantizing("float8", 0.35, in_decoding=0.1),
    INT8_WEIGHTS,
    _quantizing("int4 weights", 0.0, in_decoding=0.4),
)
PADDED_VOCABULARY = adding(
    Technique(
        label="vocabulary padded",
        function="pad_vocabulary",
        subject=AppliesTo.LAYERS,
        kind="vocabulary",
    ),
    is_listed=lambda prepared, settings: (
        prepared.kind != "generation" and any(map(misaligned_layers, prepared.models))
    ),
    obstacles=(needs_gpu, needs_own_loop, unless_kept),
    gain=lambda shares: 0.2 * shares.matmul,
    evidence=products_text,
    is_customary=True,
)
