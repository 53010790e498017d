"""Word the loop around the step: its parts, what it gains, and what limits it."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

from compile_magic.explain.places import Places, without_home
from compile_magic.measure.looped import Looped, NoPatch, Part, Patched
from compile_magic.measure.measurements import Measurements
from compile_magic.report import labels
from compile_magic.report.model import Finding, Loop, LoopPart, PartKind, Patch, Variant
from compile_magic.report.units import count, place, seconds

DATA_BOUND = 0.25
"""The share of a pass spent waiting for data, from which that is the first thing to mend."""
_WORTH_NAMING, _WORTH_A_ROW, _MOST_ROWS = 0.1, 0.02, 4
_NO_PATCH = {
    NoPatch.NOT_RIGHT: "no configuration compiled for good and gave eager's answer",
    NoPatch.NO_WINNER: "nothing was shown to be faster",
    NoPatch.NOT_A_FILE: "the code belongs in a cell or a library, and not in a file of yours",
    NoPatch.FILE_CHANGED: "the file has changed since the program started. Run it again",
    NoPatch.NO_PLACE: "no safe place was found for the code. Put it in by hand",
}


def _rows(looped: Looped) -> list[Part]:
    """The parts in a pass's order. A small one is counted with the largest of its kind."""
    rows: list[Part] = []
    for kind in labels.PART:
        own = sorted((p for p in looped.parts if p.kind == kind), key=lambda part: -part.time_s)
        apart = [
            part for part in own[1:_MOST_ROWS] if part.time_s >= _WORTH_A_ROW * looped.time_s()
        ]
        if own:
            rest_s = sum(part.time_s for part in own) - sum(part.time_s for part in apart)
            rows += [replace(own[0], time_s=rest_s), *apart]
    return rows


def _speedup(run: Measurements, variant: Variant) -> tuple[float, float] | None:
    """The variant's speed-up over the step as the loop ran it, and that step's time."""
    if variant.speedup is None or run.step.added_backward:
        return None
    stream = run.loop.stream if run.loop else None
    if stream is not None and stream.compiled is None:
        return None
    if stream is not None and stream.speedup is not None:
        return stream.speedup, stream.eager.median_s
    ran = run.as_typed.samples if run.as_typed else None
    ran = ran or (run.precision_alone[0] if run.precision_alone else None)
    ran_s = ran.median_s if ran else run.baseline.guess_s
    return variant.speedup * ran_s / run.baseline.guess_s, ran_s


def loop_of(run: Measurements, variant: Variant, places: Places) -> Loop | None:
    if (looped := run.loop) is None:
        return None
    measured = run.variants[0]
    causes = [c for c in looped.recompiles if c == "evaluation" or not measured.dynamic]
    loop = Loop(
        seconds=looped.time_s(),
        passes=looped.passes,
        origin=places.origin(looped.position),
        parts=[
            LoopPart(kind=part.kind, seconds=part.time_s, origin=places.origin(part.position))
            for part in _rows(looped)
        ],
        recompiles=causes,
        stream=looped.stream,
        loaders=list(looped.loader_trials),
    )
    if (gain := _speedup(run, variant)) is None:
        return loop
    after_s = looped.time_with_s(*gain, on_accelerator=run.step.on_accelerator)
    loop = replace(loop, speedup=loop.seconds / after_s)
    if variant.verdict != "faster" or variant.compile_s is None or after_s >= loop.seconds:
        return loop
    cold_s = variant.compile_s + (measured.own_compile or measured.capture).saved_s
    # A loop that is timed whole has met its own shapes already.
    more = [c for c in causes if c == "evaluation" or not looped.is_timed_whole]
    cold_s *= 1 + len(more)
    passes = math.ceil(cold_s / (loop.seconds - after_s))
    return replace(loop, cold_compile_s=cold_s, break_even_passes=passes)


def headline_with(loop: Loop | None, variant: Variant, parts: list[str]) -> list[str]:
    """A variant's summary parts, with the loop's speed-up and pay-back."""
    if loop is None or loop.speedup is None:
        return parts
    lead, times, *details = parts
    if variant.break_even_calls is not None:
        details.pop()
    if loop.break_even_passes is not None:
        details.append(f"pays back after {count(loop.break_even_passes, 'pass', 'passes')}")
    passes = f"a pass {seconds(loop.seconds)} → {seconds(loop.seconds / loop.speedup)}"
    speedups = f"Loop {loop.speedup:.2f}×, step {lead[0].lower()}{lead[1:]}"
    return [speedups, passes, f"a step {times}", *details]


def _share(loop: Loop, kind: PartKind) -> float:
    return sum(part.seconds for part in loop.parts if part.kind == kind) / loop.seconds


def _largest(loop: Loop, kind: PartKind) -> LoopPart:
    return max((part for part in loop.parts if part.kind == kind), key=lambda part: part.seconds)


def _loader_advice(looped: Looped, on_gpu: bool) -> str:
    if (loader := looped.loader) is None:
        return "Make the batches ahead, as a `DataLoader` with `num_workers` does."
    best = min(looped.loader_trials, key=lambda trial: trial.batch_s, default=None)
    workers = best.num_workers if best else max(min(loader.cores, 8), 2)
    settings = [f"num_workers={workers}"] if workers > loader.workers else []
    settings += [] if loader.keeps_workers else ["persistent_workers=True"]
    settings += ["pin_memory=True"] if on_gpu and not loader.pins_memory else []
    busy = f"With `num_workers={loader.workers}` the cores are in use: make each item cheaper."
    if not settings:
        return busy
    advice = f"Give the `DataLoader` `{', '.join(settings)}`"
    advice += ", and copy with `non_blocking=True`." if on_gpu and looped.copies_block else "."
    if best is not None:
        advice += f" Ours, on your dataset, then gave a batch every {seconds(best.batch_s)}."
    if loader.is_iterable and workers > loader.workers:
        advice += " Each worker must then take its own share of an `IterableDataset`."
    if workers <= loader.workers:
        return f"{busy} {advice}"
    return f"{advice} Workers change the random draws of augmentations."


def findings_on(run: Measurements, loop: Loop | None) -> Iterator[Finding]:
    """What limits the loop beside its step, the largest first."""
    if loop is None or (looped := run.loop) is None:
        return
    on_gpu = run.step.on_accelerator

    def finding(kind: PartKind, text: str, suggestion: str) -> Finding:
        origin, share = _largest(loop, kind).origin, _share(loop, kind)
        where = place(origin.file, origin.line)
        return Finding(
            text=text.format(share=f"{share:.0%}", where=where),
            suggestion=suggestion,
            origin=origin,
        )

    if _share(loop, "data") >= DATA_BOUND:
        text = (
            "The loop waits for data for {share} of a pass ({where}), which compiling cannot mend."
        )
        yield finding("data", text, _loader_advice(looped, on_gpu))
    if _share(loop, "other") >= 0.5:
        text = "Other work than the step takes {share} of a pass, led by {where}."
        yield finding("other", text, "A faster step leaves that as it is.")
    is_pinned = looped.loader is not None and looped.loader.pins_memory
    if on_gpu and _share(loop, "copy") >= _WORTH_NAMING and (looped.copies_block or not is_pinned):
        text = "Copies to the GPU hold up the loop for {share} of a pass ({where})."
        yield finding("copy", text, "Use `pin_memory=True`, and copy with `non_blocking=True`.")


def wait_finding(run: Measurements, places: Places) -> Iterator[Finding]:
    if run.loop is not None and run.loop.waits_in_each_pass is not None:
        at = places.origin(run.loop.waits_in_each_pass)
        yield Finding(
            text=f"`{at.code[:80]}` ({place(at.file, at.line)}) waits for the GPU on every pass, "
            "so the host cannot work ahead.",
            suggestion="Keep the value on the GPU, with `.detach()`, and read it now and then.",
            origin=at,
        )


def patch_of(patched: Patched | None) -> Patch | None:
    if patched is None:
        return None
    path = without_home(patched.path)
    if patched.problem is not None:
        summary = f"No patch was written: {_NO_PATCH[patched.problem]}."
        return Patch(path=path, written=False, summary=summary)
    summary = f"Wrote this code into a patch of your files. To use it: `git apply {path}`"
    return Patch(path=path, written=True, summary=summary)
