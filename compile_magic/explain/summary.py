"""The verdict line. No ratio is worded for code that did not compile or gave another answer."""

from __future__ import annotations

from collections.abc import Sequence

from compile_magic.explain.accuracy import agreement_text, flipped_tokens
from compile_magic.measure.checked import Deviation
from compile_magic.report import labels
from compile_magic.report.headline import joined
from compile_magic.report.model import Variant
from compile_magic.report.units import count, percent, seconds

_ANSWERS = {True: "outputs match", None: "outputs not checked"}


def verdict_text(
    verdict: str | None, speedup: float, interval: Sequence[float] | None, *, as_typed: bool = False
) -> str:
    """Word a speed-up, the baseline's time over the compiled: ``1.42× faster (1.39–1.45)``."""
    span = f"{interval[0]:.2f}–{interval[1]:.2f}" if interval else "no interval"
    if verdict == "faster":
        return f"{speedup:.2f}× faster{' than as typed' if as_typed else ''} ({span})"
    if verdict == "slower":
        whose = "the speed as typed" if as_typed else "eager's speed"
        return f"Slower: {speedup:.2f}× {whose} ({span})"
    lead = "No difference" if verdict == "no_difference" else "Inconclusive"
    return f"{lead}: {speedup:.2f}×{' the speed as typed' if as_typed else ''} ({span})"


def summary_parts(
    variant: Variant,
    baseline_s: float,
    *,
    gradients: bool,
    as_typed: bool,
    deviation: Deviation | None = None,
) -> list[str]:
    """The parts of a variant's summary line: the verdict, then its details."""
    baseline = labels.BASELINE["as_typed" if as_typed else "eager"]
    if variant.median_s is None:
        lead = "Not compiled" if variant.status == "not_compiled" else "Compile failed"
        lead = "Failed" if variant.backend == labels.NO_BACKEND else lead
        return [lead, f"{'the cell ' if as_typed else ''}{baseline} takes {seconds(baseline_s)}"]
    if variant.hits_recompile_limit:
        fate = "it recompiles until torch's limit, and then runs eagerly"
        return [labels.NOT_LASTING.capitalize(), fate, f"{baseline} takes {seconds(baseline_s)}"]
    if variant.speedup is None:
        own = "this" if variant.backend == labels.NO_BACKEND else "compiled"
        times = f"{baseline} {seconds(baseline_s)}, {own} {seconds(variant.median_s)}"
        return ["Wrong answer", "no speed-up is given", times]
    passed = variant.accuracy.passed if variant.accuracy else None
    parts = [
        verdict_text(variant.verdict, variant.speedup, variant.speedup_interval, as_typed=as_typed),
        f"{seconds(baseline_s)} → {seconds(variant.median_s)}",
        "outputs and gradients match" if passed and gradients else _ANSWERS[passed or None],
    ]
    if variant.accuracy and (error := variant.accuracy.traded_error) is not None:
        same = deviation and deviation.agreement
        parts[-1] = f"error {percent(error)}" + (f", {agreement_text(same)}" if same else "")
    elif passed and (flipped := flipped_tokens(deviation)):
        parts[-1] = f"logits match, {agreement_text(flipped)}"
    if passed and variant.accuracy and variant.accuracy.calls_made:
        checked, made = variant.accuracy.calls_checked, variant.accuracy.calls_made
        parts.append(f"{checked:,} of {made:,} calls checked")
    if variant.status == "partial":
        breaks = len(variant.graph_breaks)
        parts.append(
            f"partly compiled: {count(breaks, 'graph break')}" if breaks else "partly compiled"
        )
    if variant.tokens_per_s:
        rate_before = variant.tokens_per_s / variant.speedup
        parts.append(f"{rate_before:,.0f} → {variant.tokens_per_s:,.0f} tokens/s")
    if variant.compile_s is not None:
        cached = " from the cache" if variant.cache_hit else ""
        parts.append(f"compiled in {seconds(variant.compile_s)}{cached}")
    if variant.break_even_calls is not None:
        parts.append(f"pays back after {count(variant.break_even_calls, 'call')}")
    return parts


def kernels_summary(variant: Variant) -> str:
    """The headline of ``%show_kernels``."""
    if variant.status in ("failed", "not_compiled"):
        return joined("No kernels", f"{variant.label} {labels.STATUS[variant.status]}")
    if not variant.kernels:
        return joined("No kernels", variant.label, count(variant.graphs, "graph"))
    languages: list[str] = [kernel.language for kernel in variant.kernels]
    parts = [
        count(number, noun)
        for language, noun in (
            ("triton", "Triton kernel"),
            ("cpp", "C++ kernel"),
            ("metal", "Metal kernel"),
            ("extern", "library call"),
        )
        if (number := languages.count(language))
    ]
    flags = ["wrong answer"] if variant.status == "mismatch" else []
    return joined(", ".join(parts), variant.label, *flags)
