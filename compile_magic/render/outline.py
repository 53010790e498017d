"""What a static view shows, and in which order: the answer first, and detail folded under it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import ParamSpec

from compile_magic.render import kernel_sections, loop_sections, run_sections, search_sections
from compile_magic.render.blocks import (
    Block,
    Distributions,
    Headline,
    Paragraph,
    Series,
    Tone,
    failure,
    fold,
)
from compile_magic.render.budget import Budget, excerpt, left_out
from compile_magic.render.results import as_typed_text, result_text, result_tone
from compile_magic.report import labels
from compile_magic.report.headline import parts_of
from compile_magic.report.model import Note, Report, Variant

P = ParamSpec("P")

_MOST_VARIANTS = 16


def outline(report: Report, budget: Budget) -> list[Block]:
    """Lay out a report within a budget."""
    blocks = _part("the verdict", _headline, report)
    findings = _part("the findings", _findings, report, budget)
    if report.kind == "bench":
        blocks += findings
    blocks += _part("the warnings", _warnings, report, budget)
    for variant in report.variants[:1]:
        blocks += _part("the error", _error, variant, budget)
        blocks += _part("the fault", run_sections.fault, variant, budget)
    blocks += _part("the diff", kernel_sections.diff, report, budget)
    if report.kind == "kernels":
        for variant in report.variants[:1]:
            blocks += _part("the kernels", kernel_sections.kernels, report, variant, budget, True)
            if variant.kernels and not report.sources:  # --list
                return blocks
        blocks += findings
    if report.baseline == "original":  # the diff has shown both kernels
        blocks += _part("the timings", _timings, report, budget)
        for variant in report.variants[:1]:
            blocks += _part("the accuracy", run_sections.accuracy, variant, budget)
        return blocks + _part("the run's details", _about, report, budget)
    blocks += _part("the loop", loop_sections.loop, report, budget)
    blocks += _part("the sweep", search_sections.sweep, report, budget)
    blocks += _part("the timings", _timings, report, budget)
    blocks += _part("the ladder", search_sections.ladder, report, budget)
    blocks += _part("the code to paste", _winning_snippet, report)
    blocks += _part("the patch", loop_sections.patch, report)
    blocks += _part("the export", search_sections.export, report)
    blocks += _part("the search", search_sections.tuning, report, budget)
    for variant in report.variants[:1]:
        if report.kind == "bench":
            blocks += _part("the kernels", kernel_sections.kernels, report, variant, budget, False)
        blocks += _variant_sections(report, variant, budget)
    others, more = budget.first(report.variants[1:], "configuration")
    for variant in others:
        blocks += _part(variant.label, _other_variant, report, variant, budget)
    return blocks + more + _part("the run's details", _about, report, budget)


def bare_outline(report: Report) -> list[Block]:
    """Lay out the least that can be said, for a report that fits no budget."""
    advice = "The rest is too large to show here. `--save report.html` writes all of it."
    return [*_part("the verdict", _headline, report), Paragraph(advice, "muted")]


def _part(
    name: str, build: Callable[P, list[Block]], *args: P.args, **kwargs: P.kwargs
) -> list[Block]:
    try:
        return build(*args, **kwargs)
    except Exception as error:  # A measurement that took minutes must outlive a fault in a view.
        return [failure(name, error)]


def _stays_eager(report: Report) -> bool:
    return report.tuning is not None and report.tuning.winner is None


def _headline(report: Report) -> list[Block]:
    lead, *rest = parts_of(report.summary)
    tone: Tone = "plain"
    for variant in report.variants[:1]:
        # The headline of a sweep, a search or a kernel list need not be this variant's verdict.
        is_own = report.kind == "kernels" or report.sweep is not None or _stays_eager(report)
        if not (is_own and variant.is_valid) and not report.is_right_as_typed:
            tone = result_tone(variant)
    blocks: list[Block] = [Headline(lead, rest[:8], tone)]
    if report.step and report.step.description:
        blocks.append(Paragraph(report.step.description, "muted"))
    return blocks


def _findings(report: Report, budget: Budget) -> list[Block]:
    findings, more = budget.first(report.findings, "finding")
    return [*(Paragraph(f"{f.text} {f.suggestion}".strip(), label="›") for f in findings), *more]


def _notes(notes: Sequence[Note], level: str, budget: Budget) -> list[Block]:
    texts, more = budget.first(list({n.text: 0 for n in notes if n.level == level}), "note")
    if level == "warning":
        return [*(Paragraph(text, "warning", "Warning:") for text in texts), *more]
    return [*map(Paragraph, texts), *more]


def _leading_notes(report: Report) -> list[Note]:
    return report.notes + (report.variants[0].notes if report.variants else [])


def _warnings(report: Report, budget: Budget) -> list[Block]:
    return _notes(_leading_notes(report), "warning", budget)


def _error(variant: Variant, budget: Budget) -> list[Block]:
    blocks: list[Block] = []
    if variant.error:
        blocks.append(Paragraph(variant.error, "error"))
    if variant.error_detail and budget.has_code():
        detail = budget.code(variant.error_detail, "text", most=8000)
        blocks += fold("The full error", "", detail)
    elif variant.error_detail:
        blocks.append(Paragraph("The full error is in the report's `error_detail`.", "muted"))
    return blocks


def _timings(report: Report, budget: Budget) -> list[Block]:
    eager, variants = report.eager, report.variants[: min(budget.rows, _MOST_VARIANTS)]
    if eager is None or eager.median_s is None:
        return []
    # The debug backend has the baseline's name.
    is_taken = any(variant.label == "eager" for variant in variants)
    name = labels.BASELINE["beside_eager_backend" if is_taken else "eager"]
    name = labels.BASELINE["original"] if report.baseline == "original" else name
    series = [Series(name, "muted", eager.median_s, eager.samples_s)]
    if (typed := report.as_typed) is not None:
        name, said = labels.BASELINE["as_typed"], as_typed_text(report)
        is_wrong = typed.accuracy is not None and typed.accuracy.passed is False
        tone: Tone = "error" if is_wrong else "muted"
        series.append(Series(name, tone, typed.median_s, typed.samples_s, said))
    for variant in variants:
        ran = variant.is_valid or variant.status == "mismatch"
        series.append(
            Series(
                variant.label,
                result_tone(variant),
                variant.median_s if ran else None,
                variant.samples_s if ran else (),
                result_text(variant) if len(variants) > 1 or not variant.is_valid else "",
            )
        )
    return [Distributions(series), *left_out(len(report.variants) - len(variants), "timing")]


def _snippet(variant: Variant) -> list[Block]:
    if not (variant.snippet and variant.is_valid):
        return []
    limits: list[Block] = [Paragraph(variant.holds_for, "muted")] if variant.holds_for else []
    blocks = excerpt(variant.snippet, "python", "For the same result", room=4000)
    if variant.step is not None:
        blocks += excerpt(variant.step, "python", labels.NEW_STEP, room=4000)
    return blocks + limits


def _winning_snippet(report: Report) -> list[Block]:
    return [] if _stays_eager(report) or not report.variants else _snippet(report.variants[0])


def _variant_sections(report: Report, variant: Variant, budget: Budget) -> list[Block]:
    return [
        *_part("the accuracy", run_sections.accuracy, variant, budget),
        *_part("the graph breaks", run_sections.graph_breaks, variant, budget),
        *_part("the recompiles", run_sections.recompiles, variant, budget),
        *_part("where the time goes", run_sections.time_split, report.eager, variant, budget),
        *_part("the time by line", run_sections.by_line, report.eager, variant, budget),
        *_part("the time by module", run_sections.by_module, variant, budget),
        *_part("the compile", run_sections.compiling, variant, budget),
        *_part("the stages", kernel_sections.stages, report, variant, budget),
    ]


def _other_variant(report: Report, variant: Variant, budget: Budget) -> list[Block]:
    """A runner-up's section: what sets it apart, and its kernels as a short table with no code."""
    brief = Budget(rows=max(2, budget.rows // 6), kernels=budget.kernels // 6, code_chars=0)
    blocks = _notes(variant.notes, "warning", brief) + _error(variant, budget) + _snippet(variant)
    blocks += run_sections.fault(variant, budget)
    if variant.status == "mismatch":
        blocks += run_sections.accuracy(variant, brief)
    # Only the first few have room for more: the rest are in the ranking, and in the viewer.
    if budget.show_code and variant in report.variants[1 : 1 + budget.rows // 8]:
        if variant.kernels:
            blocks += kernel_sections.kernels(report, variant, brief, False)
        blocks += run_sections.graph_breaks(variant, brief)
        blocks += run_sections.recompiles(variant, brief)
        blocks += run_sections.time_split(report.eager, variant, brief)
    blocks += run_sections.compiling(variant, brief) + _notes(variant.notes, "info", brief)
    if variant.is_valid and budget.show_code:
        blocks.append(Paragraph("More detail is left out here: the viewer has it.", "muted"))
    return fold(variant.label, variant.summary or result_text(variant), blocks)


def _about(report: Report, budget: Budget) -> list[Block]:
    return run_sections.about(report, _notes(_leading_notes(report), "info", budget))
