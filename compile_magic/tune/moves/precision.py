"""Moves to a lower precision for a float32 step."""

from __future__ import annotations

from dataclasses import replace

import torch

from compile_magic.backends.config import Config
from compile_magic.backends.rewrites import AppliesTo, Technique
from compile_magic.fast.mixed_precision import product_weights
from compile_magic.measure.step_facts import abilities_of
from compile_magic.settings import Settings
from compile_magic.step.prepare import PreparedStep
from compile_magic.tune.moves.move import (
    Move,
    Tried,
    adding,
    needs_inference,
    needs_own_loop,
    products_text,
)
from compile_magic.tune.shares import Shares

_LABELS = {"float16": "fp16", "bfloat16": "bf16", None: "tf32"}


def _technique(dtype: str | None) -> Technique:
    return Technique(
        label=_LABELS[dtype],
        function="autocast" if dtype else "tf32",
        arguments=('"{device}"', f"{{torch}}.{dtype}") if dtype else (),
        kind="precision",
        is_lossy=True,
        dtype=dtype,
    )


def _precision(dtype: str | None, saving: float) -> Move:
    """With no ``dtype`` it is TF32."""

    def obstacle(prepared: PreparedStep, settings: Settings) -> str | None:
        dtypes = prepared.eager_run.float_dtypes
        if torch.float32 not in dtypes or dtypes & {torch.float16, torch.bfloat16}:
            return "The step does not run in float32."
        trial_tells = dtype == "bfloat16" and prepared.device.type == "cpu"
        if not (trial_tells or getattr(abilities_of(prepared.device), dtype or "tf32")):
            return f"This device has no fast {_LABELS[dtype]}."
        if dtype is None and prepared.step.modes.values["matmul_precision"] != "highest":
            return "You have set it yourself."
        if dtype == "float16" and prepared.kind == "training":
            return "Training in float16 needs a GradScaler."
        return None

    def gain(shares: Shares) -> float:
        return saving * (shares.products + shares.attention + (shares.fusible / 2 if dtype else 0))

    return adding(
        _technique(dtype),
        obstacles=(needs_own_loop, obstacle),
        gain=gain,
        evidence=products_text,
        saves_memory=dtype is not None,
    )


def _needs_products(prepared: PreparedStep, settings: Settings) -> str | None:
    found = (list(product_weights(model, prepared.device.type)) for model in prepared.models)
    if len(prepared.models) == len(prepared.targets) and any(found):
        return None
    return "The target is not a module with linear layers or convolutions."


def _half_weights(autocast: Move, dtype: str) -> Move:
    """It does all that the ``autocast`` move does, and so takes that one's place."""
    technique = replace(
        _technique(dtype),
        label=f"{autocast.name} weights",
        function="half_weights",
        subject=AppliesTo.MODEL,
    )

    def apply(config: Config) -> Config | None:
        if config.freezes:
            return None
        others = tuple(t for t in config.rewrites.techniques if t.function != "autocast")
        return config.rewritten(techniques=others).with_technique(technique)

    return adding(
        technique,
        apply=apply,
        is_listed=lambda prepared, settings: prepared.kind != "training",
        obstacles=(*autocast.obstacles, needs_inference, _needs_products),
        gain=autocast.gain,
        evidence=products_text,
        tried=Tried.UNCOMPILED,
    )


def with_autocast_alone(config: Config) -> Config:
    """With plain autocast in the place of 16-bit weights, if it has those."""
    techniques = (
        _technique(own.dtype) if own.function == "half_weights" else own
        for own in config.rewrites.techniques
    )
    return config.rewritten(techniques=tuple(techniques))


def _only_if(move: Move, *, trains: bool) -> Move:
    def is_listed(prepared: PreparedStep, settings: Settings) -> bool:
        return (prepared.kind == "training") == trains and move.is_listed(prepared, settings)

    return replace(move, is_listed=is_listed)


# Where float16 does not overflow, it is as fast as bfloat16 and eight times as exact.
_FP16, _BF16 = _precision("float16", 0.85), _precision("bfloat16", 0.8)
PRECISIONS = (
    _FP16,
    _only_if(_BF16, trains=False),
    # With no compile it shows in seconds what it is worth, as 16-bit weights do in inference.
    replace(_only_if(_BF16, trains=True), tried=Tried.BOTH),
    _precision(None, 0.6),
)
HALF_WEIGHTS = _half_weights(_FP16, "float16"), _half_weights(_BF16, "bfloat16")
