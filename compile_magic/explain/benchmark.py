"""The report of a benchmark."""

from __future__ import annotations

import itertools
from dataclasses import replace

from compile_magic.explain import left_out, loop, notes, timeline, tuning
from compile_magic.explain.accuracy import accuracy_of, advice_on
from compile_magic.explain.export import export_of
from compile_magic.explain.failures import can_be_located
from compile_magic.explain.findings import Facts, findings
from compile_magic.explain.kernels import category_of
from compile_magic.explain.lab import gains_of_edits
from compile_magic.explain.places import Places, without_home
from compile_magic.explain.run import Run
from compile_magic.explain.secrets import without_strings
from compile_magic.explain.state import notes_on
from compile_magic.explain.summary import verdict_text
from compile_magic.explain.texts import Texts
from compile_magic.explain.unrolled import unrolled_in
from compile_magic.explain.variant import Described, described, launches_of_eager, timing_fields
from compile_magic.measure.measurements import EagerMeasurements, Measurements, Stop
from compile_magic.measure.statistics import compare
from compile_magic.report import labels
from compile_magic.report.headline import joined
from compile_magic.report.model import AsTyped, Loop, Report, StepInfo, Timing, Tuning, Variant
from compile_magic.report.stamp import stamp
from compile_magic.report.units import place

_PRODUCTS = ("matmul", "convolution", "attention")


def _spans(numbers: list[int]) -> str:
    """Write line numbers as ``2 to 4, 6 and 7``, so that no range covers an untimed line."""
    runs = itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])
    spans = ([str(number) for _, number in run] for _, run in runs)
    parts = [part for own in spans for part in ([f"{own[0]} to {own[-1]}"] if own[2:] else own)]
    return " and ".join(filter(None, [", ".join(parts[:-1]), parts[-1]]))


def _step_info(run: Measurements, places: Places) -> StepInfo:
    step = run.step
    lines = list(map(places.origin, step.lines))
    targets = (run.variants[0].targets if run.variants else None) or step.targets
    shown = [f"`{name}{'.forward' if in_place else ''}`" for name, in_place in targets.items()]
    what = ", ".join(shown[:4]) + (f" and {len(shown) - 4} more" if len(shown) > 4 else "")
    timed = f"`{step.code}`"
    if len(lines) > 1:
        timed = f"lines {_spans([line.line for line in lines])}"
    elif lines:
        timed = f"line {lines[0].line}"
    if step.trainer is not None:
        timed = f"one of the training steps of {timed}"
    if step.added_backward:
        timed += " and a backward pass"
    if lines and (len(files := {line.file for line in lines}) == 1) and run.code_before:
        timed += f" of {files.pop()}"
    is_compiled = not run.variants or run.variants[0].backend != labels.NO_BACKEND
    verb = "Compiled" if is_compiled else "Measured"
    description = f"{verb} {what}; timed {timed}, on {run.environment.device}."
    if run.code_before is not None:
        description += f" The code goes before {place(*places.name_of(run.code_before))}."
    return StepInfo(
        compiled=list(step.targets),
        lines=lines,
        code=without_home(step.code),
        kind=step.kind,
        description=description,
    )


def _eager(eager: EagerMeasurements) -> Timing:
    launches, split = launches_of_eager(eager), None
    if eager.ops is not None and eager.samples is not None:
        split = timeline.split_of(launches, eager.guess_s)
    shown = timeline.timeline_of(launches.bars, eager.guess_s)
    return Timing(split=split, timeline=shown, **timing_fields(eager))


def _is_right_as_typed(run: Measurements) -> bool:
    """Whether the cell's own compiled code is right where ours is not, as after a way round."""
    typed = run.as_typed
    is_right = bool(typed and typed.samples and typed.check and typed.check.passed)
    return is_right and run.variants[0].status in ("mismatch", "failed")


def _facts(
    run: Measurements, eager: Timing, first: Described, others: list[Variant], places: Places
) -> Facts:
    step, ops, check = run.step, run.eager.ops or (), run.variants[0].check
    attention = {
        op.position: op.name
        for op in reversed(ops)
        if op.position and category_of(op.name) == "attention"
    }
    origins = [(places.origin(position), name) for position, name in attention.items()]
    float32 = "float32" in step.float_dtypes and not step.float_dtypes & {"float16", "bfloat16"}
    failure, turns = run.variants[0].failure, unrolled_in(first.graphs)
    on_cuda = run.environment.device.startswith("cuda")
    return Facts(
        eager=eager,
        variant=first.variant,
        lines_are_known=all(w.provenance is not None for g in first.graphs for w in g.wrappers),
        on_gpu=step.on_accelerator,
        training=step.kind == "training",
        tuned=run.tuning is not None,
        may_trade_error=run.max_error is not None or run.precision is not None,
        has_memory_limit=run.max_memory_bytes is not None,
        against_eager=run.baseline is run.eager and not run.variants[0].is_another,
        has_others=any(variant.is_another for variant in run.variants),
        on_a_wrong_answer=advice_on(
            check, first.variant.backend, is_located=bool(first.variant.fault)
        )
        if check
        else "",
        products_s=sum(op.span.time_s for op in ops if category_of(op.name) in _PRODUCTS),
        fused_attention={(origin.file, origin.line): name for origin, name in origins},
        float32=float32,
        abilities=step.abilities,
        can_fuse_optimizer=step.can_fuse_optimizer,
        can_locate=can_be_located(run.variants[0]) and run.environment.world_size == 1,
        second_derivative=step.second_derivative,
        can_compile_loss=step.can_compile_loss,
        others=others,
        stopped_at_break=bool(failure and failure.stop is Stop.GRAPH_BREAK),
        is_right_as_typed=_is_right_as_typed(run),
        unrolled=(places.origin(turns.position), turns.turns) if turns else None,
        tf32_off=float32 and step.matmul_precision == "highest" and on_cuda,
    )


def _headline(
    run: Measurements, first: Described, search: Tuning | None, looped: Loop | None
) -> str:
    lead, *details = first.summary_parts
    if _is_right_as_typed(run) and run.as_typed and run.as_typed.samples and run.eager.samples:
        gain = compare(run.eager.samples.times_s, run.as_typed.samples.times_s)
        speed = verdict_text(gain.verdict, gain.speedup, gain.interval)
        status = labels.STATUS[first.variant.status]
        return joined("Right as typed", speed, f"plain {first.variant.label}: {status}")
    if search is not None and search.winner is None:
        return tuning.no_winner(search, first.variant, lead, run)
    lead, *details = loop.headline_with(looped, first.variant, first.summary_parts)
    is_a_choice = len(run.variants) > 1 or run.tuning is not None
    wrong = [f"wrong answer from {v.label}" for v in run.variants[1:] if v.status == "mismatch"]
    return joined(lead, first.variant.label if is_a_choice else None, *wrong[:3], *details)


def explain(run: Measurements) -> Run:
    """Turn a benchmark's measurements into its report."""
    texts, eager = Texts(), _eager(run.eager)
    step = _step_info(run, texts.places)
    first, *others = (
        described(measured, run, None if index else run.stages, texts)
        for index, measured in enumerate(run.variants)
    )
    variants = [item.variant for item in (first, *others)]
    typed, as_typed = run.as_typed, None
    if typed is not None and typed.samples is not None:
        as_typed = AsTyped(accuracy=accuracy_of(typed.check), **timing_fields(typed))
    search = run.tuning and tuning.summed_up(run.tuning, variants, run)
    if search is not None:
        trials = [replace(own, reason=texts.places.cleaned(own.reason)) for own in search.trials]
        search = replace(search, trials=trials)
    looped = loop.loop_of(run, first.variant, texts.places)
    report = Report(
        **stamp(),
        kind="bench",
        name=run.name,
        environment=run.environment,
        summary=_headline(run, first, search, looped),
        findings=[
            *gains_of_edits(run),
            *(loop.findings_on(run, looped) if first.variant.is_valid else ()),
            *findings(_facts(run, eager, first, variants[1:], texts.places)),
            *loop.wait_finding(run, texts.places),
        ],
        notes=[
            *notes.of_as_typed(run),
            *notes_on(run.differences),
            *left_out.notes_on(run.step, texts.places),
            *notes.of_run(run, eager, variants),
            *tuning.precision_note(run),
            *tuning.protection_note(run),
        ],
        step=step,
        eager=eager,
        as_typed=as_typed,
        baseline=run.baseline_name,
        variants=variants,
        loop=looped,
        patch=loop.patch_of(run.patched),
        tuning=search,
        export=export_of(run, texts.places),
        sources=texts.sources,
        files=texts.places.files(),
    )
    rest = [(other.graphs, other.artifacts) for other in others]
    strings = run.step.strings
    return Run(without_strings(report, strings), first.graphs, first.artifacts, rest, strings)
