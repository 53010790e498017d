"""A step's costs beside its time: peak memory, the parts of training, tokens and arithmetic."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Callable, Iterable

import torch

from compile_magic import fast
from compile_magic.backends.protocol import Runner
from compile_magic.backends.rewrites import Rewrites
from compile_magic.backends.rewritten import rewritten
from compile_magic.compiler import tensors
from compile_magic.compiler.memory import most_allocated
from compile_magic.fast.layout import convolution_weights
from compile_magic.integrations.transformers import tokens_generated
from compile_magic.measure.clock import clock_for
from compile_magic.measure.long_loop import LoopStart
from compile_magic.measure.profiles import passes
from compile_magic.measure.step_facts import abilities_of
from compile_magic.measure.training import split_once
from compile_magic.report.model import TrainingSplit
from compile_magic.runtime import devices, interrupts
from compile_magic.state.nested import tensors_in
from compile_magic.step.prepare import PreparedStep

_FASTEST_FIRST = torch.bfloat16, torch.float16, torch.float32, torch.float64


def peak_memory_bytes(runner: Runner, pooled_bytes: Callable[[], int] = int) -> int | None:
    """The most that the process holds on its accelerator in a step, as if no run went before.

    On a CPU it is what the step's own tensors hold.
    """
    prepared = runner.prepared
    with runner.active() as run:
        prepared.guard.reset()
        held = [t for t in prepared.guard.tensors if t.device == prepared.device]
        before = [(t, t.grad) for t in held if t.is_leaf and t.grad is not None]
        results = [t for t in tensors_in(prepared.step.results) if t.device == prepared.device]
        if prepared.accelerators:
            gc.collect()  # reference cycles of a compile or a check can hold large tensors
            peak = devices.peak_bytes(prepared.device, lambda: interrupts.allowed(run))
            if peak is None:
                return None
            peak -= prepared.copies_bytes()
        else:
            peak = _bytes_of([*held, *results]) + most_allocated(lambda: interrupts.allowed(run))
        # A rerun would free these: the last run's results, and the gradients that it drops.
        stale = [*results, *(old for weight, old in before if weight.grad is not old)]
        stale_ids = set(map(id, stale))
        needed = [t for t in held if id(t) not in stale_ids]
        return peak + pooled_bytes() - (_bytes_of([*needed, *stale]) - _bytes_of(needed))


def _bytes_of(values: Iterable[torch.Tensor]) -> int:
    parts = (part for tensor in values for part in tensors.dense_parts(tensor))
    return sum({tensors.storage_id(p): p.untyped_storage().nbytes() for p in parts}.values())


def training_split(runner: Runner) -> TrainingSplit:
    """The times of a training step's parts, from the pass with the median backward time."""
    clock, objects = clock_for(runner.prepared), runner.prepared.guard.objects
    start = LoopStart(runner)
    with start.active() as run:

        def split() -> TrainingSplit:
            clock.reset()
            return split_once(lambda: interrupts.allowed(run), objects, clock.synchronize)

        splits = sorted(passes(runner, split), key=lambda parts: parts.backward_s)
    parts_s = vars(splits[(len(splits) - 1) // 2]).items()
    return TrainingSplit(**{name: own_s and own_s / start.share for name, own_s in parts_s})


def tokens(runner: Runner) -> int | None:
    with runner.active() as run:
        runner.prepared.guard.reset()
        generator = runner.prepared.eager_run.whole.generator
        return tokens_generated(generator, lambda: interrupts.allowed(run))


def arithmetic_ceiling(prepared: PreparedStep, rewrites: Rewrites) -> tuple[str, float]:
    """In the fastest kind of number that a step's products may use with some rewrites."""
    dtypes = rewritten(prepared, rewrites).eager_run.float_dtypes
    dtype = next((own for own in _FASTEST_FIRST if own in dtypes), torch.float32)
    is_allowed = prepared.step.modes.values["matmul_precision"] != "highest" or rewrites.lossy
    has_tf32 = abilities_of(prepared.device).tf32 and dtype == torch.float32
    in_tf32 = has_tf32 and (is_allowed or any(map(convolution_weights, prepared.models)))
    with prepared.step.modes.applied(), fast.in_tf32() if in_tf32 else contextlib.nullcontext():
        most_per_s = devices.arithmetic_ceiling(prepared.device, dtype)
    return "TF32" if in_tf32 else str(dtype).removeprefix("torch."), most_per_s
