"""A step's costs beside its time: peak memory, the parts of training, and tokens."""

from __future__ import annotations

from collections.abc import Callable

from compile_magic.backends.protocol import Runner
from compile_magic.compiler import tensors
from compile_magic.compiler.memory import most_allocated
from compile_magic.integrations.transformers import tokens_generated
from compile_magic.measure.clock import clock_for
from compile_magic.measure.profiles import passes
from compile_magic.measure.training import split_once
from compile_magic.report.model import TrainingSplit
from compile_magic.runtime import devices, interrupts


def peak_memory_bytes(runner: Runner, pooled_bytes: Callable[[], int] = int) -> int | None:
    """All that the process holds on its accelerator during one step, but for the guard's copies.

    On a CPU it is what the step's own tensors hold.
    """
    prepared = runner.prepared
    with runner.active() as run:
        prepared.guard.reset()
        if not prepared.accelerators:
            parts = (part for t in prepared.guard.tensors for part in tensors.dense_parts(t))
            held = {tensors.storage_id(part): part.untyped_storage().nbytes() for part in parts}
            return sum(held.values()) + most_allocated(lambda: interrupts.allowed(run))
        peak = devices.peak_bytes(prepared.device, lambda: interrupts.allowed(run))
        return None if peak is None else peak + pooled_bytes() - prepared.copies_bytes()


def training_split(runner: Runner) -> TrainingSplit:
    """Of a few passes, the one with the median backward time."""
    clock, objects = clock_for(runner.prepared), runner.prepared.guard.objects
    with runner.active() as run:

        def split() -> TrainingSplit:
            clock.reset()
            return split_once(lambda: interrupts.allowed(run), objects, clock.synchronize)

        splits = sorted(passes(runner, split), key=lambda parts: parts.backward_s)
    return splits[(len(splits) - 1) // 2]


def tokens(runner: Runner) -> int | None:
    with runner.active() as run:
        runner.prepared.guard.reset()
        generator = runner.prepared.eager_run.whole.generator
        return tokens_generated(generator, lambda: interrupts.allowed(run))
