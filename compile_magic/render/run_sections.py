"""The sections on one variant's run: accuracy, what stopped the compiler, and where time goes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from compile_magic.render.blocks import Block, Column, Paragraph, fold, table
from compile_magic.render.budget import Budget, excerpt
from compile_magic.render.results import LEAST_SHOWN_S, duration, listed, ratio, result_text
from compile_magic.report import labels, units
from compile_magic.report.model import (
    GraphBreak,
    LineTime,
    ModuleTime,
    Recompile,
    Report,
    TimeSplit,
    Timing,
    Variant,
)


def _error_size(value: float | None) -> str:
    return "" if value is None else f"{value:.2g}"


def accuracy(variant: Variant, budget: Budget) -> list[Block]:
    """Each output against eager's, those that differ first."""
    result = variant.accuracy
    if result is None:
        return []
    worst_first = sorted(result.outputs, key=lambda o: (o.passed is not False, o.passed is True))
    outputs, more = budget.first(worst_first, "output")
    columns = [Column("Output", "code"), Column("Tensor", "code"), Column("Result")]
    columns += [Column("Largest error", "number"), Column("Relative", "number"), Column("Why")]
    rows = [
        [
            output.name,
            f"{output.dtype or ''}{'' if output.shape is None else output.shape}",
            labels.CHECK[output.passed],
            _error_size(output.max_abs_error),
            _error_size(output.relative_error),
            output.reason or "",
        ]
        for output in outputs
    ]
    largest = _error_size(result.max_abs_error)
    hint = listed(labels.CHECK[result.passed], largest and f"largest error {largest}")
    if result.traded_error is not None:
        hint = f"error {units.percent(result.traded_error)}"
    reason = [Paragraph(result.reason)] if result.reason else []
    blocks = [*reason, *table(columns, rows), *more]
    return fold("Accuracy", hint, blocks, is_open=result.passed is False)


def fault(variant: Variant, budget: Budget) -> list[Block]:
    """What ``--locate`` found."""
    if (found := variant.fault) is None:
        return []
    blocks: list[Block] = [Paragraph(found.summary, label="Located:")]
    if found.workaround:
        blocks += excerpt(found.workaround, "python", "The way round", room=4000)
    if found.reproducer and budget.has_code():
        hint = "the report's `fault.reproducer` has it whole"
        blocks += fold("Reproducer", hint, budget.code(found.reproducer, "python", most=4000))
    return blocks


def _at_line(event: GraphBreak | Recompile, text: str) -> list[Block]:
    place = f"{units.place(event.file, event.line)}:" if event.file else ""
    code = excerpt(event.code.strip(), "python", room=400) if event.code else []
    hint = [Paragraph(event.hint, "muted")] if event.hint else []
    return [Paragraph(text, label=place), *code, *hint]


def graph_breaks(variant: Variant, budget: Budget) -> list[Block]:
    """Where the compiler stopped, why, and the usual fix."""
    breaks, more = budget.first(variant.graph_breaks, "graph break")
    blocks = [block for item in breaks for block in _at_line(item, item.reason)]
    return fold("Graph breaks", f"{len(variant.graph_breaks):,}", blocks + more)


def recompiles(variant: Variant, budget: Budget) -> list[Block]:
    """The section on recompiles, with the guard that failed for each."""
    items, more = budget.first(variant.recompiles, "recompile")
    blocks = [
        block
        for item in items
        for block in _at_line(item, listed(item.function, item.guard, separator=": "))
    ]
    return fold("Recompiles", f"{len(variant.recompiles):,}", blocks + more)


def _figures(timing: Timing) -> dict[str, str]:
    split, training = timing.split or TimeSplit(), timing.training
    memory = timing.peak_memory_bytes
    samples = len(timing.samples_s)
    return {
        "Step": duration(timing.median_s),
        "In kernels": duration(split.kernel_s),
        "Launches, Python and guards": duration(split.other_s),
        "Guards alone": duration(split.guards_s),
        labels.FIGURE["launches"]: "" if split.launches is None else f"{split.launches:,}",
        labels.FIGURE["forward"]: duration(training.forward_s) if training else "",
        labels.FIGURE["backward"]: duration(training.backward_s) if training else "",
        labels.FIGURE["optimizer"]: duration(training.optimizer_s) if training else "",
        labels.FIGURE["tokens"]: ""
        if timing.tokens_per_s is None
        else f"{timing.tokens_per_s:,.1f}",
        labels.FIGURE["peak_memory"]: "" if memory is None else units.size(memory),
        "Samples × calls": f"{samples:,} × {timing.calls_per_sample:,}" if samples else "",
    }


def _compiled_title(variant: Variant) -> str:
    title = "Uncompiled" if variant.backend == labels.NO_BACKEND else "Compiled"
    return title if variant.is_valid else f"{title} ({result_text(variant)})"


def time_split(eager: Timing | None, variant: Variant, budget: Budget) -> list[Block]:
    """Eager beside compiled: kernels and overhead, training's parts, memory, and each rank."""
    eager = eager or Timing()
    compiled = variant if variant.is_valid or variant.status == "mismatch" else Timing()
    before, after = _figures(eager), _figures(compiled)
    rows = [[name, before[name], after[name]] for name in before if before[name] or after[name]]
    eager_ranks = {rank.rank: rank for rank in eager.ranks}
    compiled_ranks = {rank.rank: rank for rank in compiled.ranks}
    ranks, more = budget.first(list((eager_ranks | compiled_ranks).values()), "rank")
    for rank in ranks:
        sides = (eager_ranks.get(rank.rank), compiled_ranks.get(rank.rank))
        times = [duration(side.median_s) if side else "" for side in sides]
        rows.append([f"Rank {rank.rank} ({rank.device})", *times])
    columns = [Column(""), Column("Eager", "number"), Column(_compiled_title(variant), "number")]
    hints = [
        f"{before[name]} → {after[name]} {name.lower()}"
        for name in (
            labels.FIGURE["tokens"],
            labels.FIGURE["launches"],
            labels.FIGURE["peak_memory"],
        )
        if before[name] and after[name] and variant.is_valid
    ]
    return fold("Where the time goes", listed(*hints), table(columns, rows) + more)


def _gains(
    variant: Variant,
    first_columns: list[Column],
    rows: Sequence[tuple[list[str], LineTime | ModuleTime]],
) -> list[Block]:
    columns = [*first_columns, Column("Eager", "number")]
    columns += [Column(_compiled_title(variant), "number"), Column("Gain", "number")]
    cells = []
    for names, time in rows:
        comparable = variant.is_valid and min(time.eager_s, time.compiled_s) >= LEAST_SHOWN_S
        gain = ratio(time.eager_s / time.compiled_s) if comparable else ""
        cells.append([*names, duration(time.eager_s), duration(time.compiled_s), gain])
    return table(columns, cells)


def _cost(time: LineTime | ModuleTime) -> float:
    return max(time.eager_s, time.compiled_s)


_SHARED_OUT = "an estimate: a fused kernel's time is shared out"


def _other_lines(
    eager: Timing | None, variant: Variant, shown: Sequence[LineTime]
) -> LineTime | None:
    """What is left of each side's time in kernels, so that the rows add up to it."""
    before, after = (
        side.split and side.split.kernel_s if side else None for side in (eager, variant)
    )
    if not (before and after):
        return None
    eager_s = max(before - sum(line.eager_s for line in shown), 0.0)
    compiled_s = max(after - sum(line.compiled_s for line in shown), 0.0)
    is_seen = eager_s > before / 200 or compiled_s > after / 200
    return replace(shown[0], eager_s=eager_s, compiled_s=compiled_s) if is_seen else None


def by_line(eager: Timing | None, variant: Variant, budget: Budget) -> list[Block]:
    """Kernel time of the costliest source lines."""
    times, more = budget.first(sorted(variant.by_line, key=_cost, reverse=True), "line")
    rows = [
        ([units.place(t.origin.file.rpartition("/")[2], t.origin.line), t.origin.code.strip()], t)
        for t in times
    ]
    if rows and (rest := _other_lines(eager, variant, times)):
        rows.append(([labels.OTHER_LINES, ""], rest))
    blocks = _gains(variant, [Column("Place"), Column("Code", "code")], rows)
    return fold("Time by line", _SHARED_OUT, blocks + more)


def by_module(variant: Variant, budget: Budget) -> list[Block]:
    """Kernel time of the costliest modules."""
    times, more = budget.first(sorted(variant.by_module, key=_cost, reverse=True), "module")
    blocks = _gains(variant, [Column("Module", "code")], [([t.module], t) for t in times])
    return fold("Time by module", _SHARED_OUT, blocks + more)


def compiling(variant: Variant, budget: Budget) -> list[Block]:
    """What was asked of the compiler, what it cost, and whether CUDA graphs ran."""
    if variant.backend == labels.NO_BACKEND:
        return []
    options = [f"{key}={value!r}" for key, value in variant.options.items()]
    settings = [f"backend={variant.backend!r}", variant.mode and f"mode={variant.mode!r}", *options]
    blocks: list[Block] = [Paragraph(f"`{listed(*settings, separator=', ')}`", label="Settings:")]
    graphs_hint = None
    if graphs := variant.cuda_graphs:
        state = {True: "used", False: "not used", None: "use unknown"}[graphs.used]
        graphs_hint = f"CUDA graphs {state}"
        copied = units.size(graphs.copied_bytes) if graphs.copied_bytes else ""
        cost = listed(copied, duration(graphs.copy_s or None), separator=" in ")
        text = listed(graphs.reason, cost and f"Copied on each step: {cost}.", separator=" ")
        blocks.append(Paragraph(text, label=f"{graphs_hint}:"))
    phases, more = budget.first(list(variant.compile_phases_s.items()), "phase")
    rows = [[name, duration(time_s)] for name, time_s in phases]
    blocks += table([Column("Phase"), Column("Time", "number")], rows) + more
    pays_back = variant.break_even_calls if variant.is_valid else None
    hint = listed(
        duration(variant.compile_s),
        "from the cache" if variant.cache_hit else None,
        units.count(variant.graphs, "graph") if variant.graphs else None,
        None if pays_back is None else f"pays back after {units.count(pays_back, 'call')}",
        graphs_hint,
    )
    return fold("Compile", hint, blocks)


def about(report: Report, notes: list[Block]) -> list[Block]:
    """The notes, the timed code, and the machine."""
    blocks, env = list(notes), report.environment
    if step := report.step:
        compiled = ", ".join(f"`{name}`" for name in step.compiled)
        is_plain = bool(report.variants) and report.variants[0].backend == labels.NO_BACKEND
        label = "Measured:" if is_plain else "Compiled:"
        blocks.append(Paragraph(f"{compiled} ({step.kind})", label=label))
        if code := step.code or "\n".join(origin.code for origin in step.lines):
            place = units.place(step.lines[0].file, step.lines[0].line) if step.lines else ""
            blocks += excerpt(code, "python", listed("Timed", place, separator=" from "))
    ceiling = env.bandwidth_bytes_per_s
    machine = listed(
        f"{env.device_name} ({env.device})",
        units.count(env.threads, "thread"),
        units.count(env.world_size, "process", "processes") if env.world_size > 1 else None,
        f"memory ceiling {units.size(ceiling)}/s" if ceiling else None,
    )
    software = listed(
        env.triton and f"Triton {env.triton}",
        env.python and f"Python {env.python}",
        env.compile_magic and f"compile-magic {env.compile_magic}",
        env.platform,
        report.created,
    )
    blocks.append(Paragraph(listed(machine, software), "muted"))
    title = "About this run" if report.number is None else f"About run {report.number}"
    count = units.count(len(notes), "note") if notes else None
    return fold(title, listed(report.name, env.device_name, f"torch {env.torch}", count), blocks)
