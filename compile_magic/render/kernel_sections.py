"""The sections on generated code: kernels, the stages before them, and a diff of two runs."""

from __future__ import annotations

import difflib
import re
from collections.abc import Sequence

from compile_magic.render.blocks import Block, Column, Paragraph, fold, table
from compile_magic.render.budget import Budget, left_out
from compile_magic.render.results import duration, listed
from compile_magic.report import labels, units
from compile_magic.report.model import (
    Kernel,
    KernelChange,
    LaunchInfo,
    Report,
    Stage,
    Traffic,
    Variant,
)

_LANGUAGES = {"triton": "python", "cpp": "cpp", "metal": "cpp", "extern": "python"}
_LAUNCHER = re.compile(r"^ *def (call|partition_\d+)\(", re.MULTILINE)
_MOST_ORIGINS = 4
_MOST_LAUNCHES = 60
_SEE_ONE = "`%show_kernels --kernel NAME` shows one, and `--save DIR` writes them all."


def _few(items: Sequence[str], most: int) -> str:
    more = f" and {len(items) - most:,} more" if len(items) > most else ""
    return ", ".join(items[:most]) + more


def _worth(kernel: Kernel) -> tuple[bool, float]:
    """Sort generated kernels before library calls, and the slowest first."""
    return kernel.language == "extern", -(kernel.time_s or 0)


def kernels(report: Report, variant: Variant, budget: Budget, leads: bool) -> list[Block]:
    """The kernels in order of first launch, each with its code and origins under it."""
    every = variant.kernels
    if not every:
        graphs = [stage for stage in variant.stages if stage.name == "graph"]
        if not (graphs and budget.show_code):
            return []
        return fold("Graph", "no kernels", _stage_code(report, graphs, budget), is_open=True)
    slowest = sorted(range(len(every)), key=lambda index: -(every[index].time_s or 0))
    shown = sorted(slowest[: budget.kernels])
    details = _details(report, {index: every[index] for index in shown}, budget)
    training = any(kernel.phase != "forward" for kernel in every)
    columns = [Column("#", "number"), Column("Kernel", "code"), Column("Kind"), Column("Ops")]
    columns += [Column("Calls", "number"), Column("Time", "number"), Column("Share", "number")]
    rows = [_row(index + 1, every[index], training) for index in shown]
    with_code = [index for index in details if every[index].source_id is not None]
    blocks = table(
        columns,
        rows,
        [details.get(index, []) for index in shown],
        shown.index(with_code[0]) if leads and with_code else None,
    )
    blocks += left_out(len(every) - len(shown), "kernel", _SEE_ONE)
    blocks += _omitted_code([every[index] for index in shown if index not in details], budget)
    if budget.show_code and report.sources and len(variant.launch_order) > len(every):
        order = _few([str(index + 1) for index in variant.launch_order], _MOST_LAUNCHES)
        blocks.append(Paragraph(f"Launch order: {order}.", "muted"))
    library = sum(kernel.language == "extern" for kernel in every)
    own = sum(kernel.is_users for kernel in every)
    calls = units.count(library, "library call") if library else None
    hint = listed(
        f"{len(every) - library - own:,} generated", f"{own:,} hand-written" if own else None, calls
    )
    return blocks if leads else fold("Kernels", hint, blocks)


def _omitted_code(without: list[Kernel], budget: Budget) -> list[Block]:
    number = sum(kernel.source_id is not None for kernel in without)
    if not number:
        return []
    if not budget.show_code:
        return [Paragraph("`%show_kernels` shows their code.", "muted")]
    text = f"The code of {units.count(number, 'kernel')} is left out here. {_SEE_ONE}"
    return [Paragraph(text, "muted")]


def _row(number: int, kernel: Kernel, training: bool) -> list[str]:
    ops = list(dict.fromkeys(op.removeprefix("aten.") for op in kernel.ops))
    ops = ["(hand-written)"] if kernel.is_users else ops
    return [
        str(number),
        kernel.name,
        listed(
            labels.LANGUAGE[kernel.language], kernel.phase if training else None, separator=", "
        ),
        (kernel.shapes if kernel.language == "extern" else None) or _few(ops, 4),
        "" if kernel.calls is None else f"{kernel.calls:,}",
        duration(kernel.time_s),
        "" if kernel.share is None else _percent(kernel.share),
    ]


def _percent(share: float) -> str:
    return "<0.1%" if 0 < share < 0.0005 else f"{share:.1%}"


def _details(report: Report, shown: dict[int, Kernel], budget: Budget) -> dict[int, list[Block]]:
    """Each kernel's facts and code by its index, most important first, while the budget lasts."""
    if not report.sources:
        return {}
    generated = sum(kernel.language != "extern" for kernel in shown.values())
    each = budget.code_chars // min(max(generated, 1), 6)
    details = {}
    for index, kernel in sorted(shown.items(), key=lambda item: _worth(item[1])):
        if not budget.has_code():
            break
        facts = _facts(kernel, report.environment.bandwidth_bytes_per_s)
        budget.code_chars -= sum(len(fact.text) for fact in facts)
        most = each // (1 + len(kernel.stages))
        details[index] = [*facts, *_kernel_code(report, kernel, budget, most)]
        details[index] += _stage_code(report, kernel.stages, budget, most)
    return details


def _body(report: Report, kernel: Kernel) -> list[str]:
    if kernel.source_id is None:
        return []
    return report.sources[kernel.source_id].splitlines()[max(kernel.body_line - 1, 0) :]


def _kernel_code(report: Report, kernel: Kernel, budget: Budget, most: int) -> list[Block]:
    body = "\n".join(_body(report, kernel))
    caption = f"From line {kernel.body_line}, after the boilerplate" if kernel.body_line > 1 else ""
    return budget.code(body, _LANGUAGES[kernel.language], caption, most) if body else []


def _traffic(traffic: Traffic) -> str:
    read, written = units.size(traffic.bytes_read), units.size(traffic.bytes_written)
    passes = units.count(traffic.passes, "pass", "passes")
    return f"{units.count(traffic.kernels, 'kernel')}, {passes}, {read} read, {written} written"


def _launch(launch: LaunchInfo) -> str:
    vectors = f"{launch.vector_bits}-bit vectors" if launch.vector_bits else "not vectorised"
    return listed(
        ", ".join(f"{key}={value}" for key, value in launch.config.items()),
        None if launch.registers is None else units.count(launch.registers, "register"),
        None if launch.spills is None else units.count(launch.spills, "spill"),
        None if launch.shared_bytes is None else f"{units.size(launch.shared_bytes)} shared",
        None if launch.vector_bits is None else vectors,
    )


def _facts(kernel: Kernel, ceiling: float | None) -> list[Paragraph]:
    facts: list[tuple[str, str | None]] = []
    for origin in kernel.origins[:_MOST_ORIGINS]:
        place = listed(units.place(origin.file, origin.line), origin.module)
        facts.append(
            ("Launched at" if kernel.is_users else "From", f"{place}: `{origin.code.strip()}`")
        )
    if len(kernel.origins) > _MOST_ORIGINS:
        facts.append(("From", units.count(len(kernel.origins) - _MOST_ORIGINS, "more line")))
    category = None if kernel.category == "other" else kernel.category
    facts.append(
        (
            "Takes" if kernel.is_users else "Computes",
            listed(category, _few(kernel.ops, 12), kernel.shapes),
        )
    )
    if fusion := kernel.fusion:
        facts.append(("Fusion", fusion.summary))
        facts.append(("Replaces", _few(fusion.eager_ops, 12)))
        facts.append(("Estimated traffic", f"{_traffic(fusion.before)} → {_traffic(fusion.after)}"))
    if speed := kernel.bandwidth_bytes_per_s:
        beside = f"; this device reaches {units.size(ceiling)}/s" if ceiling else ""
        facts.append(("Estimated bandwidth", f"{units.size(speed)}/s{beside}"))
    facts.append(("Launch", _launch(kernel.launch) if kernel.launch else None))
    others = [name[:80] for name in kernel.device_kernels if name != kernel.name]
    facts.append(("On the device", _few(others, 3)))
    return [Paragraph(text, label=f"{label}:") for label, text in facts if text]


def _stage_code(
    report: Report, wanted: Sequence[Stage], budget: Budget, most: int = 0
) -> list[Block]:
    blocks: list[Block] = []
    for done, stage in enumerate(wanted):
        if not budget.has_code():
            names = ", ".join(dict.fromkeys(stage.name for stage in wanted[done:]))
            advice = f"`%show_kernels --stage NAME` shows one of: {names}."
            return blocks + left_out(len(wanted) - done, "stage", advice)
        share = most or budget.code_chars // min(len(wanted) - done, 4)
        text, caption = report.sources[stage.source_id], stage.title
        # A wrapper opens with imports and a copy of every kernel, which would use up the room.
        if stage.name == "wrapper" and (call := _LAUNCHER.search(text)) and call.start():
            line = text.count("\n", 0, call.start()) + 1
            text, caption = text[call.start() :], f"{caption}, from line {line}"
        blocks += budget.code(text, stage.language, caption, share)
    return blocks


def stages(report: Report, variant: Variant, budget: Budget) -> list[Block]:
    """The section on graphs and wrappers. With no kernels, the graph takes their place instead."""
    wanted = [stage for stage in variant.stages if variant.kernels or stage.name != "graph"]
    if not (report.sources and budget.show_code):
        return []
    names = dict.fromkeys(stage.name for stage in wanted)
    asked_for = report.kind == "kernels" and len(names) == 1
    return fold("Stages", ", ".join(names), _stage_code(report, wanted, budget), is_open=asked_for)


def diff(report: Report, budget: Budget) -> list[Block]:
    """The kernels that changed, came or went, then those that stayed."""
    if report.diff is None:
        return []
    differing_first = sorted(report.diff.changes, key=lambda change: change.change == "same")
    shown = differing_first[: budget.kernels]
    each = budget.code_chars // min(max(sum(c.change != "same" for c in shown), 1), 6)
    details = [_change_code(report, change, budget, each) for change in shown]
    columns = [Column("Change"), Column("Kernel", "code"), Column("")]
    columns += [Column("Before", "number"), Column("After", "number")]
    rows, without = [], []
    for change, detail in zip(shown, details, strict=True):
        old, new = change.before, change.after
        kernel = new or old
        if kernel is None:
            raise ValueError(f"a kernel marked {change.change!r} has neither side")
        was = f"was {old.name}" if old and old.name != kernel.name else ""
        times = [duration(side.time_s) if side else "" for side in (old, new)]
        rows.append([change.change, kernel.name, was, *times])
        if change.change != "same" and not detail:
            without.append(kernel)
    title = f"From {report.diff.before} to {report.diff.after}"
    summary = report.diff.summary if report.diff.summary != report.summary else None
    return [
        Paragraph(listed(title, summary, separator=": "), "muted"),
        *table(columns, rows, details, 0 if details and details[0] else None),
        *left_out(len(differing_first) - len(shown), "kernel"),
        *_omitted_code(without, budget),
    ]


def _change_code(report: Report, change: KernelChange, budget: Budget, most: int) -> list[Block]:
    old, new = change.before, change.after
    if change.change == "same" or not budget.has_code():
        return []
    if old and new:
        lines = list(difflib.unified_diff(_body(report, old), _body(report, new), lineterm="", n=2))
        if lines:
            return budget.code("\n".join(lines[2:]), "diff", most=most)
        if old.source_id is not None and new.source_id is not None:
            return [Paragraph("The computation is the same; its shapes or settings differ.")]
    kernel = new or old
    return _kernel_code(report, kernel, budget, most) if kernel else []
