"""The report's notes: what makes a figure unfair or unsure, and why one is absent."""

from __future__ import annotations

import statistics
from collections.abc import Iterator, Sequence

from compile_magic.compiler.captured import Graph
from compile_magic.compiler.features import Unavailable
from compile_magic.explain.accuracy import reason_of, zero_gradients
from compile_magic.measure import paging
from compile_magic.measure.measurements import Costs, Kept, Measurements, VariantMeasurements
from compile_magic.measure.statistics import least_rounds, spread
from compile_magic.measure.timing import Samples
from compile_magic.report.model import Note, Timing, Variant
from compile_magic.report.units import count, seconds, size

_NOISY = 0.25


def warning(text: str) -> Note:
    return Note(text=text, level="warning")


def is_disturbed(timing: Timing) -> bool:
    """Whether a profile is so far from the step's own time that it explains nothing."""
    kernel_s = timing.split.kernel_s if timing.split else None
    return (kernel_s or 0) > 1.3 * (timing.median_s or 0) + 5e-5


def of_unavailable(unavailable: Sequence[Unavailable]) -> Iterator[Note]:
    return (warning(f"{item.feature} could not be had ({item.error}).") for item in unavailable)


def of_as_typed(run: Measurements) -> Iterator[Note]:
    typed = run.as_typed
    if typed is None:
        return
    if typed.check is not None and typed.check.passed is False:
        cure = " If it was compiled before a change to the model, compile it again."
        yield warning(
            "The cell's own compiled code gives another answer than eager. "
            f"{reason_of(typed.check)}{cure * (not typed.recompiled)}"
        )
    if typed.samples is None:
        yield warning(
            f"The cell already runs compiled code, but that could not be timed ({typed.error}). "
            "The speed-up is against true eager, so it is more than you would gain."
        )
    elif typed.is_baseline:
        yield Note(
            text="The cell already compiles a part of this, so the speed-up is against the cell as "
            f"typed. With nothing compiled it takes {seconds(run.eager.guess_s)}."
        )
    else:
        yield Note(
            text=f"The cell already compiles this, and as typed takes {seconds(typed.guess_s)}. "
            "The speed-up is against eager."
        )
    if typed.recompiled:
        yield Note(
            text="To leave yours untouched, the cell's compiled code was compiled again for that."
        )


def _of_noise(run: Measurements, variants: Sequence[Variant]) -> Iterator[Note]:
    """Yield one warning on noisy timings or a disturbed profile, however many figures suffer."""
    samples = run.baseline.samples
    noise = spread(samples.times_s) if samples else 0.0
    unsure = [variant for variant in variants if variant.verdict == "inconclusive"]
    said = []
    if noise > _NOISY:
        said.append(
            f"The machine is noisy: the middle half of the baseline's samples spans {noise:.0%} "
            "of their median."
        )
    if samples and unsure:
        rounds = count(len(samples.times_s), "round")
        is_few = len(samples.times_s) < least_rounds(samples.times_s, unsure[0].samples_s)
        whose = f" on `{unsure[0].label}`" if unsure[0] is not variants[0] else ""
        said.append(
            f"No verdict{whose} comes from only {rounds}."
            if is_few
            else f"The times vary too much for a verdict{whose} from {rounds}."
        )
    if said:
        said.append("Time for longer with `--time 10`, on a quiet machine.")
    if any(map(is_disturbed, variants)):
        said.append(
            "The kernels' times add up to more than the step takes: something disturbed the "
            "profile. The speed-up does not rest on it. For kernel times, run again."
        )
    if said:
        yield warning(" ".join(said))


def of_run(run: Measurements, eager: Timing, variants: Sequence[Variant]) -> Iterator[Note]:
    step = run.step
    if step.kind == "inference" and step.builds_autograd_graph:
        yield warning(
            "Gradients are on, but no backward pass runs, so both sides pay for autograd. For "
            "inference, put the call in `with torch.no_grad():`. For training, add `--train`."
        )
    layers = step.layers_in_training
    if step.kind != "training" and layers:
        yield warning(
            f"The model is in training mode, so its {' and '.join(layers)} layers do other work "
            "than in inference. For inference, call `.eval()` first."
        )
    yield from _of_noise(run, variants)
    if step.changes_state and (eager.median_s or 1) < 1e-3:
        yield Note(
            text="The step changes its inputs or state, so each call is timed alone, after a "
            "reset. That adds the same small cost to both sides."
        )
    split = eager.split
    if split and not step.on_accelerator and (split.kernel_s or 0) < 1e-4 * (split.launches or 0):
        yield Note(
            text="Times for ops, kernels and lines are estimates: timing such short ones alone "
            "inflates them. Where they add up to more than the step, they are scaled to fit."
        )
    if step.long_loop is not None:
        yield Note(
            text="The whole loop is timed. The times and counts of its kernels, lines and parts "
            "are scaled up from the first {:,} of its {:,} turns.".format(*step.long_loop)
        )
    if run.tracer_stays_attached:
        yield warning(
            "CUDA's profiler cannot be detached here, so until a restart each launch is slower, "
            "also in later runs. `--no-profile` avoids that, as does CUDA 12.6 or newer."
        )
    if not run.profiled:
        yield Note(text="Times for kernels, lines and modules are absent: `--no-profile` is on.")
    yield from map(warning, step.warnings)
    if run.precision is not None:
        yield warning(
            f"Eager and compiled both ran in {run.precision}. The speed-up and the check are "
            "against that eager, whose answer differs from full precision's."
        )
    if step.scaler_skips:
        yield warning(
            "The scaled gradients overflow, so the scaler skips the optimizer in each repeat. "
            "Run the cell a few times, until its scale has settled."
        )
    if step.sharded:
        yield Note(
            text="FSDP's hooks cannot be compiled, so its innermost modules are, one by one. What "
            "lies outside them runs eagerly."
        )
    for name in step.replayed:
        yield Note(
            text=f"In each repeat `{name}` gives the items that it gave in the cell's own run, so "
            "fetching them is not timed."
        )
    yield from of_unavailable(run.unavailable)
    if not step.on_accelerator:
        yield from of_page_faults(run.eager.samples, run.variants[0].samples)
    if run.kept is not None:
        yield from _of_keeping(*run.kept)


def _of_keeping(name: str, kept: Kept) -> Iterator[Note]:
    if kept is Kept.NOTHING:
        yield warning(
            f"Nothing was bound to `{name}`: no configuration compiled and matched eager."
        )
    elif kept is Kept.IN_PLACE_ONLY:
        yield warning(
            f"Nothing was bound to `{name}`: FSDP allows no copy. Paste the code instead."
        )
    elif kept is Kept.PARTLY_EAGER:
        yield warning(f"Torch's recompile limit is spent, so a part of `{name}` runs eagerly.")


def of_page_faults(eager: Samples | None, compiled: Samples | None) -> Iterator[Note]:
    amounts = []
    for side, samples in (("eager", eager), ("compiled", compiled)):
        if samples and samples.faulted_bytes:
            faulted_bytes = statistics.median(samples.faulted_bytes)
            if paging.weighs(faulted_bytes, samples.median_s):
                amounts.append(f"{size(faulted_bytes)} {side}")
    if amounts:
        yield Note(
            text=f"Each call faults in fresh memory ({', '.join(amounts)}) and hands it back, "
            "which adds time inside and outside the kernels. That depends on the heap, so another "
            "process may see another speed-up. To time without it, start Python with "
            f"`{paging.KEEP_MEMORY}`."
        )


def of_graphs(graphs: Sequence[Graph], backend: str) -> Iterator[Note]:
    wrappers = [wrapper for graph in graphs for wrapper in graph.wrappers]
    if buckets := sum(graph.buckets for graph in graphs):
        yield Note(
            text=f"DDP cuts the model into {buckets} graphs, one for each bucket of gradients, so "
            "that sending them overlaps the backward pass. Nothing is fused across a cut. A larger "
            "`bucket_cap_mb` gives fewer."
        )
    if graphs and not wrappers:
        yield Note(text=f"The backend {backend} generates no kernels, so its graph is shown.")
    if any(wrapper.provenance is None for wrapper in wrappers):
        yield Note(
            text="Source lines are estimates and fusion figures are absent, as when torch's cache "
            "serves code that was compiled without this extension. `--cold` gives both."
        )


def of_variant(
    variant: Variant, measured: VariantMeasurements, eager: Costs, graphs: Sequence[Graph]
) -> Iterator[Note]:
    if measured.check is not None and (text := zero_gradients(measured.check)):
        yield warning(text)
    if variant.speedup is not None and variant.accuracy and variant.accuracy.passed is None:
        yield warning(f"The answer was not checked. {variant.accuracy.reason}")
    if measured.hits_recompile_limit:
        yield warning(
            "It recompiles until it reaches torch's recompile limit, and later calls run eagerly. "
            "The compiled time is that of calls before the limit, so it is no gain that you would "
            "keep."
        )
    if measured.in_use is not None:
        yield warning(
            "The step changes something that the compiled code depends on. Each repeat here "
            "starts from the same state, but in use it will recompile: see the guard."
        )
    if measured.runs and measured.options.get("freezing"):
        yield Note(text="The weights are frozen into the code, so a change to them compiles again.")
    if measured.runs and measured.own_compile is not None:
        yield Note(
            text="The compile time is that of the cell's own `torch.compile` or an earlier trial, "
            "which made the same code first."
        )
    if variant.cache_hit:
        part = "a part of " if (measured.own_compile or measured.capture).cache_misses else ""
        yield Note(text=f"A cache served {part}this compile. `--cold` shows the first-ever cost.")
    if measured.runs:
        yield from of_graphs(graphs, variant.backend)
    if variant.kernels and variant.split and all(k.time_s is None for k in variant.kernels):
        yield Note(text="Kernel times are absent: the C++ wrapper's launches cannot be marked.")
    if error := measured.code.traced_after:
        yield warning(
            f"`torch.jit.script` failed ({error}), so this is `torch.jit.trace`, which fixes the "
            "branches that these inputs took."
        )
    if measured.tokens and eager.tokens and measured.tokens != eager.tokens:
        yield warning(
            f"It generates {measured.tokens:,} tokens and eager {eager.tokens:,}, so compare "
            "tokens a second, or set `min_new_tokens` to `max_new_tokens`."
        )
    yield from of_unavailable(measured.capture.unavailable)
    yield from of_unavailable(measured.check.unavailable if measured.check else ())
