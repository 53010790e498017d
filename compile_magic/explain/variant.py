"""Word what was measured of one configuration as a Variant."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

from compile_magic.backends.code import Code
from compile_magic.compiler.captured import Graph
from compile_magic.explain import notes, obstacles, stages
from compile_magic.explain import work as working
from compile_magic.explain.accuracy import accuracy_of, with_deviation, with_tokens
from compile_magic.explain.failures import error_of
from compile_magic.explain.fault import fault_of, gain_of
from compile_magic.explain.kernels import Artifact, listing
from compile_magic.explain.rollup import rolled_up
from compile_magic.explain.shapes import holds_for
from compile_magic.explain.summary import summary_parts
from compile_magic.explain.texts import Texts
from compile_magic.explain.timeline import Bar, Launches, launches_of, split_of, timeline_of
from compile_magic.explain.work import Work
from compile_magic.measure.checked import Kind
from compile_magic.measure.measurements import (
    Costs,
    EagerMeasurements,
    Measurements,
    VariantMeasurements,
)
from compile_magic.report.headline import joined
from compile_magic.report.model import Timeline, TimeSplit, TrainingSplit, Variant

_NO_EDITS_IN_CODE = "# An edited kernel cannot be pasted. The module that --keep NAME binds has it."


@dataclass(frozen=True)
class Described:
    variant: Variant
    summary_parts: list[str]
    graphs: list[Graph]
    artifacts: list[Artifact]


def timing_fields(costs: Costs) -> dict[str, Any]:
    """The report's timing fields, which eager and compiled results share."""
    if costs.samples is None:
        return {}
    return {
        "median_s": costs.samples.median_s,
        "samples_s": [float(f"{time_s:.5g}") for time_s in costs.samples.times_s],
        "calls_per_sample": costs.samples.calls,
        "peak_memory_bytes": costs.peak_memory_bytes,
        "training": costs.training and _as_parts_of(costs.samples.median_s, costs.training),
        "tokens_per_s": costs.tokens / costs.samples.median_s if costs.tokens else None,
        "ranks": list(costs.ranks),
    }


def _as_parts_of(step_s: float, parts: TrainingSplit) -> TrainingSplit:
    """Each was timed with a wait for the device after it, so together they took longer."""
    scale = step_s / (parts.forward_s + parts.backward_s + (parts.optimizer_s or 0.0))
    return TrainingSplit(
        forward_s=scale * parts.forward_s,
        backward_s=scale * parts.backward_s,
        optimizer_s=parts.optimizer_s and scale * parts.optimizer_s,
    )


def _split(measured: VariantMeasurements, launches: Launches, on_device: bool) -> TimeSplit | None:
    profile, samples = measured.profile, measured.samples
    if samples is None or profile is None or profile.trace is None:
        return None
    is_whole = profile.launched and all(item.time_s is not None for item in launches.work)
    if not (launches.bars if on_device else is_whole):
        return TimeSplit()
    return split_of(launches, samples.median_s, profile.trace.guards_s)


def launches_of_eager(eager: EagerMeasurements) -> Launches:
    trace = eager.trace if eager.samples else None
    return launches_of(trace, working.of_ops(eager.ops or ()), eager.guess_s)


def _timeline(
    measured: VariantMeasurements, launches: Launches, listed: Sequence[Work], indexes: list[int]
) -> Timeline | None:
    """``indexes`` are the kernels of the ``listed`` work."""
    trace = measured.profile.trace if measured.profile and measured.samples else None
    if trace and trace.step_s and not (trace.kernels or working.has_launches(launches.work)):
        scale = measured.guess_s / trace.step_s  # no kernel was generated, so only the trace tells
        bars = [Bar(op.name, op.start_s * scale, op.time_s * scale) for op in trace.cpu_ops]
        return timeline_of(bars, measured.guess_s)
    own = dict(zip(map(id, listed), indexes, strict=True))
    every = [own.get(id(item), -1) for item in launches.work]
    return timeline_of(launches.bars, measured.guess_s, every)


def _compile_fields(measured: VariantMeasurements) -> dict[str, Any]:
    if (compile_s := measured.compile_s) is None:
        return {}
    capture = measured.own_compile or measured.capture
    phases_s = dict(capture.phases_s)
    if (rest_s := compile_s - sum(phases_s.values())) > 0:
        phases_s["First calls: loading, autotuning, recording"] = rest_s
    return {
        "compile_s": compile_s,
        "compile_phases_s": phases_s,
        "cache_hit": capture.cache_hits > 0,
    }


def _speed_fields(measured: VariantMeasurements) -> dict[str, Any]:
    fields = _compile_fields(measured)
    if (result := measured.comparison) is not None:
        fields["verdict"], fields["speedup"] = result.verdict, result.speedup
        fields["speedup_interval"] = list(result.interval) if result.interval else None
        fields["break_even_calls"] = measured.break_even_calls
    return fields


def _graphs_that_ran(measured: VariantMeasurements) -> list[Graph]:
    """The graphs that ran, without backward wrappers that were compiled but never launched."""
    launched = (
        {id(item.wrapper) for item in measured.profile.launched} if measured.profile else set()
    )
    return [
        replace(
            graph,
            wrappers=[w for w in graph.wrappers if id(w) in launched or not w.is_backward],
        )
        for graph in measured.graphs_run
    ]


def headline_of(variant: Variant, measured: VariantMeasurements, run: Measurements) -> list[str]:
    lead, *details = summary_parts(
        variant,
        run.baseline.guess_s,
        gradients=bool(measured.check and measured.check.of_kind(Kind.GRADIENT)),
        as_typed=run.baseline is not run.eager,
        deviation=measured.deviation,
    )
    if way := measured.located and measured.located.way_round:
        return [lead, f"right with the way round below: {gain_of(way, run)}"]
    return [lead, *details]


def described(
    measured: VariantMeasurements, run: Measurements, asked: Collection[str] | None, texts: Texts
) -> Described:
    """Build a variant's report entry with the stages in ``asked``; None omits even small ones."""
    capture, places, eager, step = measured.capture, texts.places, run.eager, run.step
    on_device, graphs = step.on_accelerator, _graphs_that_ran(measured) if measured.runs else []
    work = working.of_variant(measured, eager, on_device) if measured.runs else []
    trace = measured.profile.trace if measured.profile and measured.samples else None
    launches = launches_of(trace, work, measured.guess_s)
    work, own_work = list(launches.work), working.listed(launches.work)
    step_s = measured.samples.median_s if measured.samples else None
    kernels = listing(own_work, measured.binaries, step_s, step.names, texts)
    error = error_of(measured, interrupted=bool(run.tuning and run.tuning.interrupted))
    code = Code() if measured.hits_recompile_limit or measured.edits else measured.code
    variant = Variant(
        label=measured.label,
        backend=measured.backend,
        mode=measured.mode,
        options=dict(measured.options),
        status=measured.status,
        snippet=_NO_EDITS_IN_CODE if measured.edits else code.snippet,
        step=code.step,
        error=error and places.cleaned(error),
        error_detail=places.cleaned(measured.failure.traceback) if measured.failure else None,
        accuracy=(with_deviation if measured.rewrites.is_lossy else with_tokens)(
            accuracy_of(measured.check, random_check=run.random_check), measured.deviation
        ),
        holds_for=holds_for(measured, step),
        fault=fault_of(measured.located, run, places),
        graphs=sum(graph.buckets or 1 for graph in graphs),
        graph_breaks=obstacles.graph_breaks(capture, places),
        recompiles=obstacles.recompiles(
            [*capture.recompiles, *filter(None, [measured.in_use])],
            places,
            dynamic=bool(measured.dynamic),
        ),
        hits_recompile_limit=measured.is_correct and measured.hits_recompile_limit,
        kernels=kernels.kernels,
        launch_order=kernels.launch_order,
        stages=[] if asked is None else stages.graph_stages(graphs, asked, texts),
        split=_split(measured, launches, on_device),
        timeline=_timeline(measured, launches, own_work, kernels.indexes),
        **timing_fields(measured),
        **_speed_fields(measured),
    )
    if (
        eager.ops
        and not measured.is_another
        and not measured.rewrites.derivatives  # its ops are on other lines than eager's
        and working.has_launches(work)
        and all(item.time_s is not None for item in own_work)
    ):
        lines, modules = rolled_up(launches_of_eager(eager).work, own_work, step.names, places)
        variant = replace(variant, by_line=lines, by_module=modules)
    if measured.runs and measured.wants_cuda_graphs:
        copied = measured.profile.copied_bytes if measured.profile else 0
        skips = [places.cleaned(text) for text in capture.cuda_graph_skips]
        used = obstacles.cuda_graphs(run.environment.device, trace, skips, work, copied)
        variant = replace(variant, cuda_graphs=used)
    parts = headline_of(variant, measured, run)
    variant = replace(
        variant,
        summary=joined(*parts),
        notes=list(notes.of_variant(variant, measured, eager, graphs)),
    )
    if asked and measured.runs:
        variant = stages.with_kernel_stages(variant, kernels.artifacts, asked, texts)
    return Described(variant, parts, graphs, kernels.artifacts)
