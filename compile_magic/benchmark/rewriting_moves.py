"""The tuner's moves beyond the compiler's own switches. Each rewrites a line of the user's."""

from __future__ import annotations

import torch

from compile_magic.backends.config import Config
from compile_magic.backends.rewrites import Attention, Optimizer, Precision, Quantization
from compile_magic.backends.rewritten import with_loss
from compile_magic.benchmark.generation_moves import GENERATION_MOVES
from compile_magic.benchmark.moves import (
    Move,
    Obstacle,
    any_of,
    needs_gpu,
    needs_inference,
    products_text,
    rewriting,
    unless_kept,
)
from compile_magic.benchmark.shares import Shares
from compile_magic.integrations import torchao
from compile_magic.measure.step_facts import abilities_of, can_fuse
from compile_magic.settings import Settings
from compile_magic.step.prepare import PreparedStep

_ALWAYS = 0.05
"""A gain that is enough to be tried, whatever the profile says."""


def _needs_own_loop(prepared: PreparedStep, settings: Settings) -> str | None:
    if prepared.step.trainer is not None:
        return "The trainer has its own setting for this."
    return "FSDP owns the weights." if prepared.sharded else None


def _trains(prepared: PreparedStep, settings: Settings) -> bool:
    return prepared.kind == "training"


def _is_lossy_allowed(prepared: PreparedStep, settings: Settings) -> bool:
    return settings.max_error is not None


def _loss_obstacle(prepared: PreparedStep, settings: Settings) -> str | None:
    if with_loss(prepared) is not None:
        return None
    return "No assignments in a row lead from a call of the model to a loss outside it."


def _optimizer_obstacle(kind: Optimizer) -> Obstacle:
    def obstacle(prepared: PreparedStep, settings: Settings) -> str | None:
        optimizers = prepared.optimizers
        if any(id(optimizer) not in prepared.names for optimizer in optimizers):
            return "No variable holds the optimizer."
        if any(optimizer.defaults.get("fused") for optimizer in optimizers):
            return "The optimizer is fused already."
        has_fused_form = all(can_fuse([optimizer]) for optimizer in optimizers)
        if kind is Optimizer.FUSED:
            return None if has_fused_form else "This optimizer has no fused form."
        if has_fused_form:
            return "The fused optimizer does the same, with no compile."
        groups = (group for optimizer in optimizers for group in optimizer.param_groups)
        is_scheduled = any("initial_lr" in group for group in groups)
        return "Each new learning rate would compile it again." if is_scheduled else None

    return obstacle


def _optimizer(kind: Optimizer) -> Move:
    return Move(
        name=kind.value,
        apply=rewriting("optimizer", kind),
        is_listed=lambda prepared, settings: bool(prepared.optimizers),
        obstacle=any_of(unless_kept, _needs_own_loop, _optimizer_obstacle(kind)),
        gain=lambda shares: max(0.6 * shares.optimizer, _ALWAYS),
        evidence=lambda shares: f"The optimizer takes {shares.optimizer:.0%} of the step.",
        cost=0.5 if kind is Optimizer.FUSED else 1.0,
    )


def _attention(kind: Attention, device: str) -> Move:
    return Move(
        name=kind.value,
        apply=rewriting("attention", kind),
        is_listed=lambda prepared, settings: prepared.device.type == device,
        obstacle=_needs_own_loop,
        gain=lambda shares: 0.3 * shares.attention,
        evidence=lambda shares: f"Fused attention takes {shares.attention:.0%} of the step.",
    )


def _precision_obstacle(kind: Precision) -> Obstacle:
    def obstacle(prepared: PreparedStep, settings: Settings) -> str | None:
        abilities, modes = abilities_of(prepared.device), prepared.step.modes
        dtypes, is_cpu = prepared.eager_run.float_dtypes, prepared.device.type == "cpu"
        if torch.float32 not in dtypes or dtypes & {torch.float16, torch.bfloat16}:
            return "The step does not run in float32."
        has_it = {
            Precision.TF32: abilities.tf32,
            Precision.FP16: abilities.float16,
            Precision.BF16: abilities.bfloat16 or is_cpu,  # on a CPU, a trial tells
        }
        if not has_it[kind]:
            return f"This device has no fast {kind.value}."
        if kind is Precision.TF32:
            is_off = modes.values["matmul_precision"] == "highest"
            return unless_kept(prepared, settings) if is_off else "You have set it yourself."
        if kind is Precision.FP16 and prepared.kind == "training":
            return "Training in float16 needs a GradScaler."
        return None

    return obstacle


def _precision(kind: Precision, saving: float) -> Move:
    def gain(shares: Shares) -> float:
        fusible = 0.0 if kind is Precision.TF32 else shares.fusible / 2
        return saving * (shares.products + shares.attention + fusible)

    return Move(
        name=kind.value,
        apply=rewriting("precision", kind),
        is_listed=_is_lossy_allowed,
        obstacle=any_of(_needs_own_loop, _precision_obstacle(kind)),
        gain=gain,
        evidence=products_text,
        saves_memory=kind is not Precision.TF32,
    )


def _quantization(kind: Quantization, saving: float) -> Move:
    def obstacle(prepared: PreparedStep, settings: Settings) -> str | None:
        if not torchao.linear_layers(prepared.models):
            return "The target is not a module with linear layers."
        if kind is Quantization.FLOAT8 and not abilities_of(prepared.device).float8:
            return needs_gpu(prepared, settings) or "This GPU has no float8."
        return None if torchao.is_installed() else "It needs torchao: pip install torchao."

    return Move(
        name=kind.value,
        apply=rewriting("quantization", kind),
        is_listed=_is_lossy_allowed,
        obstacle=any_of(needs_inference, unless_kept, obstacle),
        gain=lambda shares: saving * shares.matmul,
        evidence=lambda shares: f"Matrix products take {shares.matmul:.0%} of the step.",
        cost=1.2,
    )


def _memory_budget(share: float) -> Move:
    def apply(config: Config) -> Config | None:
        is_less = share < (config.rewrites.memory_budget or 1)
        return config.rewritten(memory_budget=share) if is_less else None

    return Move(
        name=f"memory budget {share}",
        apply=apply,
        is_listed=lambda prepared, settings: (
            _trains(prepared, settings) and settings.max_memory is not None
        ),
        obstacle=unless_kept,
        gain=lambda shares: 0.0,
        evidence=lambda shares: "It trades time for memory, until the step fits.",
        saves_memory=True,
    )


REWRITING_MOVES = (
    *GENERATION_MOVES,
    Move(
        name="loss compiled",
        apply=lambda c: None if c.blocks else rewriting("loss", True)(c),
        is_listed=_trains,
        obstacle=any_of(unless_kept, _needs_own_loop, _loss_obstacle),
        gain=lambda shares: max(0.6 * shares.loss, _ALWAYS),
        evidence=lambda shares: f"The loss takes {shares.loss:.0%} of the step.",
        saves_memory=True,
    ),
    *map(_optimizer, Optimizer),
    _attention(Attention.CUDNN_ATTENTION, "cuda"),
    _attention(Attention.FLASH_ATTENTION, "cuda"),
    _attention(Attention.MATH, "cpu"),
    # Where float16 does not overflow, it is as fast as bfloat16 and eight times as exact.
    _precision(Precision.FP16, 0.85),
    _precision(Precision.BF16, 0.8),
    _precision(Precision.TF32, 0.6),
    _quantization(Quantization.INT8, 0.4),
    _quantization(Quantization.FLOAT8, 0.35),
    _quantization(Quantization.INT8_WEIGHTS, 0.15),
    *map(_memory_budget, (0.6, 0.3, 0.1)),
)
