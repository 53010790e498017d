"""The tuner's moves beyond the compiler's own switches. Each rewrites a line of the user's."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from compile_magic.backends.config import Config
from compile_magic.backends.rewrites import MASK_HOOK, Attention, Optimizer, Precision, Quantization
from compile_magic.backends.rewritten import with_loss
from compile_magic.benchmark.moves import (
    NOT_KEPT,
    Move,
    needs_gpu,
    needs_inference,
    overhead_text,
    products_text,
)
from compile_magic.benchmark.shares import Shares
from compile_magic.integrations import torchao, transformers
from compile_magic.measure.step_facts import abilities_of, can_fuse
from compile_magic.settings import Settings
from compile_magic.step.prepare import PreparedStep

Obstacle = Callable[[PreparedStep, Settings], str | None]
_ALWAYS = 0.05
"""A gain that is enough to be tried, whatever the profile says."""


def _setting(name: str, value: Any) -> Callable[[Config], Config | None]:
    return lambda c: None if getattr(c.rewrites, name) else c.rewritten(**{name: value})


def _any_of(*obstacles: Obstacle) -> Obstacle:
    return lambda prepared, settings: next(
        filter(None, (obstacle(prepared, settings) for obstacle in obstacles)), None
    )


def _unless_kept(prepared: PreparedStep, settings: Settings) -> str | None:
    return NOT_KEPT if settings.keep else None


def _needs_own_loop(prepared: PreparedStep, settings: Settings) -> str | None:
    if prepared.step.trainer is not None:
        return "The trainer has its own setting for this."
    return "FSDP owns the weights." if prepared.sharded else None


def _trains(prepared: PreparedStep, settings: Settings) -> bool:
    return prepared.kind == "training"


def _is_lossy_allowed(prepared: PreparedStep, settings: Settings) -> bool:
    return settings.max_error is not None


def _has_static_cache(prepared: PreparedStep) -> bool:
    return any(target.eager_prefill for target in prepared.targets)


def _needs_generator(prepared: PreparedStep, settings: Settings) -> str | None:
    model = prepared.eager_run.whole.generator
    is_target = any(t.callee is model and t.call is None for t in prepared.targets)
    if is_target and transformers.can_generate(model):
        return None
    return "It needs a model of transformers whose forward is what is compiled."


def _cache_obstacle(prepared: PreparedStep, settings: Settings) -> str | None:
    return "The step has one already." if _has_static_cache(prepared) else None


def _mask_obstacle(prepared: PreparedStep, settings: Settings) -> str | None:
    model = prepared.eager_run.whole.generator
    if hasattr(model, MASK_HOOK) or transformers.has_older_mask_method(model):
        return "The model prepares its mask in a way of its own."
    if not transformers.has_plain_causal_mask(model):
        return "It needs a decoder of text alone, with SDPA or eager attention and no window."
    return None


def _mask(*, has_cache: bool) -> Move:
    """``has_cache`` says whether it is for a step that is typed with a static cache."""

    def apply(config: Config) -> Config | None:
        can_add = (has_cache or config.rewrites.static_cache) and not config.blocks
        return _setting("mask", True)(config) if can_add else None

    return Move(
        name="mask compiled",
        apply=apply,
        is_listed=lambda prepared, settings: (
            prepared.kind == "generation" and _has_static_cache(prepared) == has_cache
        ),
        obstacle=_any_of(_unless_kept, _needs_generator, _mask_obstacle),
        gain=lambda shares: 0.25 * shares.overhead,
        evidence=overhead_text,
    )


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
        apply=_setting("optimizer", kind),
        is_listed=lambda prepared, settings: bool(prepared.optimizers),
        obstacle=_any_of(_unless_kept, _needs_own_loop, _optimizer_obstacle(kind)),
        gain=lambda shares: max(0.6 * shares.optimizer, _ALWAYS),
        evidence=lambda shares: f"The optimizer takes {shares.optimizer:.0%} of the step.",
        cost=0.5 if kind is Optimizer.FUSED else 1.0,
    )


def _attention(kind: Attention, device: str) -> Move:
    return Move(
        name=kind.value,
        apply=_setting("attention", kind),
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
            return _unless_kept(prepared, settings) if is_off else "You have set it yourself."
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
        apply=_setting("precision", kind),
        is_listed=_is_lossy_allowed,
        obstacle=_any_of(_needs_own_loop, _precision_obstacle(kind)),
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
        apply=_setting("quantization", kind),
        is_listed=_is_lossy_allowed,
        obstacle=_any_of(needs_inference, _unless_kept, obstacle),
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
        obstacle=_unless_kept,
        gain=lambda shares: 0.0,
        evidence=lambda shares: "It trades time for memory, until the step fits.",
        saves_memory=True,
    )


STATIC_CACHE = Move(
    name="static cache",
    apply=lambda c: None if c.freezes else _setting("static_cache", True)(c),
    is_listed=lambda prepared, settings: prepared.kind == "generation",
    obstacle=_any_of(_unless_kept, _cache_obstacle, _needs_generator),
    gain=lambda shares: 0.9,
    evidence=lambda shares: "With it, one graph of fixed shapes serves every token.",
)
MASK = _mask(has_cache=False)
REWRITING_MOVES = (
    STATIC_CACHE,
    MASK,
    _mask(has_cache=True),
    Move(
        name="loss compiled",
        apply=lambda c: None if c.blocks else _setting("loss", True)(c),
        is_listed=_trains,
        obstacle=_any_of(_unless_kept, _needs_own_loop, _loss_obstacle),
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
