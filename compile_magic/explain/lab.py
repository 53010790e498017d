"""Word what an edit of a kernel does: alone, as a report, and to the step, as a finding."""

from __future__ import annotations

import difflib
import itertools
from collections.abc import Iterator
from dataclasses import replace

from compile_magic.compiler.inductor import editable
from compile_magic.explain.notes import warning
from compile_magic.explain.summary import verdict_text
from compile_magic.explain.texts import Texts, digest
from compile_magic.measure.checked import Judgement
from compile_magic.measure.measurements import Measurements
from compile_magic.measure.statistics import Comparison, compare
from compile_magic.measure.tried import Compared, Fault, Harm, Inputs, Side, Subject, Tried
from compile_magic.report.headline import joined
from compile_magic.report.model import (
    Accuracy,
    Diff,
    Finding,
    Kernel,
    KernelChange,
    Note,
    OutputCheck,
    Report,
    Status,
    StepInfo,
    Timing,
    Variant,
)
from compile_magic.report.stamp import stamp
from compile_magic.report.units import count, seconds, size

_PAST_CACHES_BYTES = 2**26
_INPUTS = {
    Inputs.FRESH: "random inputs",
    Inputs.SHUFFLED: "the same values shuffled",
    Inputs.LARGE: "large inputs of both signs",
}
_FAILURES = {
    Harm.DOES_NOT_BUILD: "It does not build",
    Harm.RAISES: "It raised an error",
    Harm.CRASHES: "It crashed",
    Harm.NEVER_ENDS: "It did not end",
}
_UNTOLD = {
    Judgement.NOT_FINITE: "The original's values are all NaN or infinite",
    Judgement.OVERFLOWS: "The original's values are all NaN or infinite",
    Judgement.ALL_ROUNDING: "Rounding alone decides the original's values",
}


def _inputs(inputs: Inputs, tried: Tried) -> str:
    given = "the model's arguments" if tried.given.is_recorded else "stand-in arguments"
    return _INPUTS.get(inputs, given)


def _fault_text(fault: Fault, tried: Tried) -> str:
    when = f"on {_inputs(fault.inputs, tried)}" if fault.inputs else "while it was timed"
    far = count(abs(fault.offset_bytes), "byte")
    where = "past the end" if fault.offset_bytes > 0 else "before the start"
    return {
        Harm.DOES_NOT_BUILD: f"It does not build: {fault.message.rstrip('.')}.",
        Harm.RAISES: f"It raised an error {when}: {fault.message.rstrip('.')}.",
        Harm.CRASHES: f"It crashed {when}, with {fault.message.rstrip('.')}.",
        Harm.NEVER_ENDS: f"It was stopped {when}, after {seconds(fault.limit_s)}.",
        Harm.WRITES_OUTSIDE: f"It writes up to {far} {where} of `{fault.buffer}`.",
        Harm.CHANGES_INPUT: f"It changes `{fault.buffer}`, which the original only reads.",
        Harm.WRITES_LATE: f"It was still writing `{fault.buffer}` after its launch was over, from "
        "another thread or stream. The model's next kernel would not wait for that.",
    }[fault.harm]


def _reason(item: Compared, tried: Tried) -> str | None:
    value = item.value
    if value.result.passed is None:
        return _UNTOLD.get(value.result, "It holds nothing") + "."
    if value.result.passed:
        is_close = value.result is Judgement.CLOSE
        return None if is_close else "It differs by no more than rounding explains."
    when = (
        f"On {_inputs(item.inputs, tried)}{', once it had been timed' if item.after_timing else ''}"
    )
    if item.skipped * 2 > item.written or (item.skipped and value.result is Judgement.NAN_DIFFERS):
        whole = count(item.written - item.extra, "value")
        return (
            f"{when}, it leaves unchanged {item.skipped:,} of the {whole} that the original sets."
        )
    if item.extra * 2 > item.written or (item.extra and value.result is Judgement.NAN_DIFFERS):
        return f"{when}, it changes {count(item.extra, 'value')} that the original leaves alone."
    if value.result is Judgement.NAN_DIFFERS:
        return f"{when}, it has NaN or infinity in other places than the original."
    relative = (
        f", or {value.relative_error:.2g} of their size overall" if value.relative_error else ""
    )
    return f"{when}, its values differ by up to {value.max_abs_error or 0:.3g}{relative}."


def what_is_wrong(tried: Tried) -> str:
    """Say why an edited kernel did not pass: its fault, or else its first wrong buffer."""
    if tried.fault is not None:
        return _fault_text(tried.fault, tried)
    wrong = next(item for item in tried.compared if item.value.result.passed is False)
    return f"`{wrong.value.name}` is wrong. {_reason(wrong, tried)}"


def _listed(parts: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(parts[:-1]), parts[-1]]))


def _accuracy(tried: Tried) -> Accuracy:
    outputs = [
        OutputCheck(
            name=item.value.name,
            passed=item.value.result.passed,
            dtype=item.value.dtype,
            shape=list(item.value.shape or ()),
            max_abs_error=item.value.max_abs_error,
            relative_error=item.value.relative_error,
            reason=_reason(item, tried),
        )
        for item in tried.compared
    ]
    if tried.passed is False:
        reason = what_is_wrong(tried)
    elif tried.passed:
        rounds = _listed([_inputs(inputs, tried) for inputs in tried.rounds])
        reason = f"Every buffer that either kernel writes was compared on {rounds}."
    else:
        untold = next((output for output in outputs if output.passed is None), None)
        reason = f"`{untold.name}`: {untold.reason}" if untold else "Neither changes any buffer."
    errors = [output.max_abs_error for output in outputs if output.max_abs_error is not None]
    return Accuracy(
        passed=tried.passed, max_abs_error=max(errors, default=None), outputs=outputs, reason=reason
    )


def _error(fault: Fault, tried: Tried, text: str, first_line: int) -> str:
    lines = text.split("\n")
    if fault.harm is Harm.DOES_NOT_BUILD and fault.line and fault.line <= len(lines):
        code = lines[fault.line - 1].strip()[:300]
        return f"Line {first_line + fault.line - 1} of the cell: {fault.message}\n{code}"
    more = {
        Harm.CRASHES: " It ran in a process of its own, so the notebook is as it was.",
        Harm.NEVER_ENDS: " If one launch does take that long, raise --timeout.",
    }
    return _fault_text(fault, tried) + more.get(fault.harm, "")


def _timing(side: Side) -> Timing:
    if side.samples is None:
        return Timing()
    return Timing(
        median_s=side.samples.median_s,
        samples_s=[float(f"{time_s:.5g}") for time_s in side.samples.times_s],
        calls_per_sample=side.samples.calls,
    )


def _kernel(subject: Subject, side: Side, text: str, texts: Texts) -> Kernel:
    """The report's entry for one call of the original or edited kernel, with the cell's text."""
    launched, launch = subject.launched, side.launch
    origin = (launched.wrapper.provenance or {}).get(launched.launch.line)
    moved = origin.bytes_read + origin.bytes_written if origin else 0
    time_s = side.samples.median_s if side.samples else None
    is_edited = text.strip() != editable.cell_text(subject.original).strip()
    if launch is not None and is_edited and not launch.vector_bits:  # it may use intrinsics
        launch = replace(launch, vector_bits=None)
    return replace(
        subject.kernel,
        source_id=texts.add(text),
        body_line=1,
        code_hash=digest(text.strip()),
        calls=1,
        time_s=time_s,
        share=None,
        fusion=None,
        stages=[],
        bandwidth_bytes_per_s=moved / time_s if moved and time_s else None,
        launch=launch,
        is_users=is_edited,
    )


def _lines_changed(before: str, after: str) -> str:
    changes = difflib.unified_diff(before.strip().split("\n"), after.strip().split("\n"), n=0)
    signs = [line[0] for line in list(changes)[2:]]
    added, removed = signs.count("+"), signs.count("-")
    return f"{count(added, 'line')} added, {removed:,} removed" if signs else "No line changed"


def _is_on_gpu(subject: Subject) -> bool:
    return subject.kernel.language == "triton" and subject.environment.device != "cpu"


def _findings(
    name: str, subject: Subject, tried: Tried, change: KernelChange, result: Comparison
) -> Iterator[Finding]:
    old, new = change.before, change.after
    if subject.share is not None and result.verdict == "faster":
        saved = subject.share * (1 - 1 / result.speedup)
        yield Finding(
            text=f"The original takes {subject.share:.1%} of the step, so the same gain there "
            f"would save {saved:.1%} of it.",
            suggestion=f"Add `--use {name}` to the `%%compile_bench` cell to measure that.",
        )
    if old is None or new is None:
        return
    ceiling = tried.ceiling_bytes_per_s
    if ceiling and old.bandwidth_bytes_per_s and (rate := new.bandwidth_bytes_per_s):
        is_cached = rate > ceiling
        is_from_memory = _is_on_gpu(subject) or rate * (new.time_s or 0) > _PAST_CACHES_BYTES
        is_at_ceiling = is_from_memory and rate > 0.8 * ceiling
        yield Finding(
            text=f"It moves about {size(rate)}/s, and the original "
            f"{size(old.bandwidth_bytes_per_s)}/s. This device's ceiling for a large buffer is "
            f"{size(ceiling)}/s{'; a cache is faster' if is_cached else ''}.",
            suggestion="To gain much more, it must move less." if is_at_ceiling else "",
        )
    if old.launch and new.launch and new.launch.registers is not None:
        spills_more = (new.launch.spills or 0) > (old.launch.spills or 0)
        yield Finding(
            text=f"It uses {count(new.launch.registers, 'register')} a thread, with "
            f"{count(new.launch.spills or 0, 'spill')}; the original uses {old.launch.registers}, "
            f"with {old.launch.spills or 0}.",
            suggestion="Try a smaller block, or more warps." if spills_more else "",
        )


def _notes(subject: Subject, tried: Tried) -> Iterator[Note]:
    if tried.earlier_run is not None:
        yield warning(
            f"Run {subject.run} has other code under this kernel's name than run "
            f"{tried.earlier_run}, where the edit was last tried. For that one, add "
            f"`--run {tried.earlier_run}`."
        )
    if tried.printed.strip():
        yield warning(f"Its first launch printed: {tried.printed.strip()}")
    if not tried.rounds:
        return
    if not tried.given.is_recorded:
        zeros = ", and the integers zero" if tried.given.has_integers else ""
        yield warning(
            f"The model's own arguments are not at hand, so the floats are random{zeros}. "
            "`%%compile_bench` keeps them for its latest runs."
        )
    if tried.given.sampled:
        names = _listed([f"`{name}`" for name in tried.given.sampled])
        yield Note(text=f"To save room, the start of {names} was kept, and repeated to fill it.")
    if tried.refused:
        kinds = _listed([_inputs(inputs, tried) for inputs in tried.refused])
        yield Note(text=f"The original itself fails on {kinds}, so the edit was not tried on them.")
    names_of_sizes = (p.name for p in editable.parameters(subject.original.definition))
    if any(name.startswith("ks") for name in names_of_sizes):
        yield Note(text="It takes sizes as arguments, and was tried only at its first launch's.")
    if tried.edit.samples is not None:
        how = "with its data left in the processor's caches"
        if _is_on_gpu(subject):
            how = "by the device's clock and with its L2 cache emptied"
        yield Note(text=f"Each launch is timed alone, {how}. In the step it may take another time.")


def _verdict(result: Comparison, whose: str) -> str:
    if result.verdict == "slower" and result.interval:
        low, high = result.interval
        return f"Slower: {result.speedup:.2f}× {whose} ({low:.2f}–{high:.2f})"
    return verdict_text(result.verdict, result.speedup, result.interval)


def gains_of_edits(run: Measurements) -> Iterator[Finding]:
    """Compare each variant that has ``--use`` edits with the same configuration without them."""
    timed = [variant for variant in run.variants if variant.is_correct]
    for edited, plain in itertools.product(timed, timed):
        is_twin = plain.code == edited.code and not plain.edits
        if edited.edits and is_twin and edited.samples and plain.samples:
            result = compare(plain.samples.times_s, edited.samples.times_s)
            names = _listed([f"`{name}`" for name in edited.edits])
            times = f"{seconds(plain.samples.median_s)} → {seconds(edited.samples.median_s)}"
            yield Finding(
                text=f"Adding {names} to `{plain.label}`: {times}. "
                f"{_verdict(result, 'the speed without')}.",
                suggestion=(
                    "Time for longer with `--time 10`." if result.verdict == "inconclusive" else ""
                ),
            )


def _outcome(tried: Tried, result: Comparison | None) -> tuple[Status, str]:
    if tried.fault is not None and tried.fault.harm in _FAILURES:
        return "failed", _FAILURES[tried.fault.harm]
    old, new = tried.original.samples, tried.edit.samples
    if result is None or old is None or new is None:
        return "mismatch", joined("Wrong answer", "no speed-up is given")
    lead = _verdict(result, "the original's speed")
    answer = "outputs match" if tried.passed else "outputs not checked"
    return "ok", joined(lead, f"{seconds(old.median_s)} → {seconds(new.median_s)}", answer)


def explain_try(name: str, subject: Subject, text: str, tried: Tried, first_line: int) -> Report:
    """Build the report of ``%%try_kernel``. ``text`` starts at the editor's ``first_line``."""
    texts, original = Texts(), editable.cell_text(subject.original)
    before = _kernel(subject, tried.original, original, texts)
    after = _kernel(subject, tried.edit, text, texts)
    is_same = before.code_hash == after.code_hash
    change = KernelChange(change="same" if is_same else "changed", before=before, after=after)
    old, new = tried.original.samples, tried.edit.samples
    result = compare(old.times_s, new.times_s) if old and new else None
    status, summary = _outcome(tried, result)
    fault = tried.fault if status == "failed" else None
    timing = _timing(tried.edit)
    variant = Variant(
        label=name,
        backend="inductor",
        status=status,
        summary=summary,
        median_s=timing.median_s,
        samples_s=timing.samples_s,
        calls_per_sample=timing.calls_per_sample,
        error=_error(fault, tried, text, first_line) if fault else None,
        error_detail=texts.places.cleaned(fault.detail) if fault and fault.detail else None,
        verdict=result.verdict if result else None,
        speedup=result.speedup if result else None,
        speedup_interval=list(result.interval) if result and result.interval else None,
        compile_s=tried.build_s,
        accuracy=None if fault else _accuracy(tried),
        kernels=[after],
        launch_order=[0],
        notes=list(_notes(subject, tried)),
    )
    findings = list(_findings(name, subject, tried, change, result)) if result else []
    if status == "mismatch":
        findings = [Finding(text=what_is_wrong(tried), suggestion="")]
    ceiling = tried.ceiling_bytes_per_s or subject.environment.bandwidth_bytes_per_s
    replaced = subject.kernel.name + (f" of run {subject.run}" if subject.run is not None else "")
    return Report(
        **stamp(),
        kind="bench",
        environment=replace(subject.environment, bandwidth_bytes_per_s=ceiling),
        name=name,
        summary=summary,
        findings=findings,
        step=StepInfo(compiled=[name], description=f"One launch of {name}, against {replaced}."),
        eager=_timing(tried.original),
        baseline="original",
        variants=[variant],
        diff=Diff(
            before="the original",
            after=name,
            changes=[change],
            summary=_lines_changed(original, text),
        ),
        sources=texts.sources,
        files=dict(subject.files),
    )
