"""Word the tuner's search."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from compile_magic.explain.accuracy import reason_of
from compile_magic.explain.failures import error_of
from compile_magic.explain.limits import limit_text
from compile_magic.explain.summary import verdict_text
from compile_magic.measure.measurements import Measurements, VariantMeasurements
from compile_magic.measure.statistics import LEAST_GAP
from compile_magic.report import labels
from compile_magic.report.headline import joined
from compile_magic.report.model import Note, Tuning, Variant
from compile_magic.report.units import count, seconds, size


def summed_up(tuning: Tuning, variants: Sequence[Variant], run: Measurements) -> Tuning:
    tried = sum(trial.outcome != "skipped" for trial in tuning.trials)
    effort = f"{count(tried, 'configuration')} in {seconds(tuning.spent_s)}"
    lead = f"Interrupted after {effort}" if tuning.interrupted else f"Tried {effort}"
    limit = run.max_memory_bytes
    if tuning.winner is None:
        wanted = f"both right and faster than {labels.BASELINE[run.baseline_name]}"
        if limit is not None:
            wanted = f"right{', faster' if _eager_fits(run) else ''} and within {size(limit)}"
        stopped = next((t.label for t in tuning.trials if t.standing == "stopped"), None)
        is_cut_short = run.variants[0].out_of_time or (stopped and not variants[0].speedup)
        is_unclear = bool(is_cut_short) or any(v.verdict == "inconclusive" for v in variants)
        summary = f"{lead}. None was shown to be {wanted}."
        if stopped and not (tuning.interrupted or run.variants[0].out_of_time):
            summary += f" `{stopped}` did not end in time: raise `--budget`."
        return replace(tuning, summary=summary, is_unclear=is_unclear)
    winner, *others = variants
    default = next((v for v in others if v.mode is None and v.median_s and v.speedup), None)
    text = f"{lead}. The winner was timed afresh"
    if default is not None and default.median_s and winner.median_s:
        ratio = default.median_s / winner.median_s
        how = "level with" if 1 / LEAST_GAP < ratio < LEAST_GAP else f"{ratio:.2f}× as fast as"
        text += f", and is {how} `{default.label}`"
    if limit is not None and winner.peak_memory_bytes and run.eager.peak_memory_bytes:
        text += (
            f". Its peak is {size(winner.peak_memory_bytes)}, where eager's is "
            f"{size(run.eager.peak_memory_bytes)} and the limit {size(limit)}"
        )
    if run.cut_short is not None:
        text += f". `{run.cut_short}` may be faster, but did not end in time: raise `--budget`"
    return replace(tuning, summary=f"{text}. {limit_text(winner, run)}".rstrip())


def _eager_fits(run: Measurements) -> bool:
    return (run.eager.peak_memory_bytes or 0) <= (run.max_memory_bytes or math.inf)


def no_winner(tuning: Tuning, best: Variant, its_answer: str, run: Measurements) -> str:
    """The headline of a search that has no winner."""
    lead = labels.without_winner(run.baseline_name, is_unclear=tuning.is_unclear).capitalize()
    if run.max_memory_bytes is not None and not _eager_fits(run):
        peaks = [t.peak_memory_bytes for t in run.tuning.trials] if run.tuning else []
        least = min(filter(None, [*peaks, run.eager.peak_memory_bytes]))
        return joined(
            f"Nothing fits in {size(run.max_memory_bytes)}", f"the least peak is {size(least)}"
        )
    whose = "eager" if run.baseline is run.eager else "as typed it"
    return joined(
        lead, f"{whose} takes {seconds(run.baseline.guess_s)}", f"{best.label}: {its_answer}"
    )


def rejection(variant: VariantMeasurements) -> str:
    """Why a variant cannot win, however fast it is."""
    if not variant.runs or variant.check is None:
        first, *rest = (error_of(variant) or "Nothing was compiled.").split("\n")
        return " ".join([first, *rest[:1]]) if first.endswith(":") else first
    if variant.matches:
        return "It recompiles until torch's limit, and then runs eagerly."
    lead = "Wrong answer." if variant.check.passed is False else "Its answer cannot be checked."
    return f"{lead} {reason_of(variant.check)}"


def precision_note(run: Measurements) -> Iterator[Note]:
    """Note what ``--precision`` alone does to eager's time, which may get worse."""
    if run.precision_alone is not None:
        before, after, gain = run.precision_alone
        verdict = verdict_text(gain.verdict, gain.speedup, gain.interval)
        yield Note(
            level="warning",
            text=f"{run.precision} by itself takes eager from {seconds(before.median_s)} to "
            f"{seconds(after.median_s)}. {verdict}.",
        )


def protection_note(run: Measurements) -> Iterator[Note]:
    if run.why_unprotected is not None:
        yield Note(
            text=f"The step could not be sent to another process: {run.why_unprotected}. So its "
            "trials ran here one by one, where a crash could end this process and `--budget` can "
            "be overrun."
        )
