"""Describe a prepared step as plain data."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any

import torch

from compile_magic.compiler.tensors import cpu_has_bfloat16
from compile_magic.fast.derivatives import can_trace_derivatives
from compile_magic.measure.measurements import Abilities, StepFacts
from compile_magic.state.stand_ins import Replaying
from compile_magic.step.prepare import PreparedStep
from compile_magic.step.strings import strings_given


def abilities_of(device: torch.device) -> Abilities:
    if device.type == "cpu":
        return Abilities(tf32=False, bfloat16=cpu_has_bfloat16(), float16=False)
    if device.type != "cuda":
        has_bfloat16 = getattr(torch.get_device_module(device), "is_bf16_supported", None)
        if device.type == "mps":
            has_bfloat16 = functools.partial(torch.backends.mps.is_macos_or_newer, 14, 0)
        return Abilities(tf32=False, bfloat16=has_bfloat16 is None or has_bfloat16())
    return abilities_of_gpu(
        torch.cuda.get_device_properties(device), is_amd=bool(torch.version.hip)
    )


def abilities_of_gpu(gpu: Any, *, is_amd: bool) -> Abilities:
    """What a GPU supports. On ROCm the architecture's name tells, not the compute capability."""
    if is_amd:
        name = gpu.gcnArchName
        tf32, float8 = name.startswith("gfx94"), name.startswith(("gfx94", "gfx95", "gfx12"))
        bfloat16 = float8 or name.startswith(("gfx908", "gfx90a", "gfx11"))
    else:
        tf32 = bfloat16 = gpu.major >= 8
        float8 = (gpu.major, gpu.minor) >= (8, 9)
    return Abilities(
        tf32=tf32,
        bfloat16=bfloat16,
        float8=float8,
        # Inductor does not autotune matrix products on a smaller GPU of NVIDIA's.
        autotunes_products=is_amd or gpu.multi_processor_count >= 68,
        memory_bytes=gpu.total_memory,
    )


def can_fuse(objects: Iterable[Any]) -> bool:
    """Whether an optimizer has a fused form that it does not use."""
    optimizers = (value for value in objects if isinstance(value, torch.optim.Optimizer))
    return any(not optimizer.defaults.get("fused", True) for optimizer in optimizers)


def targets_of(prepared: PreparedStep) -> dict[str, bool]:
    """By its name, whether each target is compiled in place."""
    return {target.name: target.call is None for target in prepared.compiled_targets}


def facts_of(prepared: PreparedStep) -> StepFacts:
    step, eager_run = prepared.step, prepared.eager_run
    return StepFacts(
        code=step.code,
        lines=tuple((line.filename, line.number) for line in step.lines),
        targets=targets_of(prepared),
        kind=prepared.kind,
        names=dict(prepared.names),
        on_accelerator=bool(prepared.accelerators),
        changes_state=prepared.changes_state,
        grad=step.modes.grad,
        builds_autograd_graph=eager_run.builds_autograd_graph,
        second_derivative=eager_run.has_second_derivative and can_trace_derivatives(),
        can_compile_loss=step.with_loss is not None,
        added_backward=prepared.added_backward,
        layers_in_training=tuple(prepared.layers_in_training),
        scaler_skips=prepared.scaler_skips,
        float_dtypes=frozenset(str(d).removeprefix("torch.") for d in eager_run.float_dtypes),
        matmul_precision=step.modes.values["matmul_precision"],
        replayed=tuple(v.name for v in prepared.guard.objects if isinstance(v, Replaying)),
        abilities=abilities_of(prepared.device),
        can_fuse_optimizer=can_fuse(prepared.guard.objects),
        sharded=bool(prepared.sharded),
        trainer=step.trainer,
        strings=strings_given(step),
        long_loop=(loop.profiled, loop.turns) if (loop := prepared.long_loop) else None,
        left_out=tuple(prepared.safety.barrier.left_out),
        narrowed_for=step.narrowed_for,
        warnings=tuple(step.notes),
    )
