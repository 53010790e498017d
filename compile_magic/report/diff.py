"""Two runs' kernels, matched by what they compute, since their numbering shifts."""

from __future__ import annotations

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Hashable
from dataclasses import replace

from compile_magic.report import units
from compile_magic.report.model import Diff, Kernel, KernelChange, Note, Report
from compile_magic.report.stamp import stamp


def diff_reports(before: Report, after: Report) -> Report:
    """Compare the kernels of each report's first variant.

    The result stands alone: its ``diff`` and ``sources`` hold both sides, and it has no variants.
    """
    sources: dict[str, str] = {}
    new = _adopt_kernels(after, sources)
    old = _adopt_kernels(before, sources)
    changes = match_kernels(old, new)
    summary = summary_of(changes, old, new)
    return Report(
        **stamp(),
        kind="kernels",
        environment=after.environment,
        summary=summary,
        notes=_notes(before, after),
        diff=Diff(before=_title(before), after=_title(after), changes=changes, summary=summary),
        sources=sources,
        files=before.files | after.files,
    )


def match_kernels(before: list[Kernel], after: list[Kernel]) -> list[KernelChange]:
    """Pair equal code first, then equal ops in order. The gone kernels come last."""
    partners: dict[int, int] = {}

    def pair_by(key: Callable[[Kernel], Hashable]) -> None:
        taken = set(partners.values())
        waiting: defaultdict[Hashable, deque[int]] = defaultdict(deque)
        for index, kernel in enumerate(before):
            if index not in taken:
                waiting[key(kernel)].append(index)
        for index, kernel in enumerate(after):
            if index not in partners and (queue := waiting[key(kernel)]):
                partners[index] = queue.popleft()

    pair_by(lambda kernel: (kernel.phase, kernel.fingerprint, kernel.code_hash))
    same = set(partners)
    pair_by(lambda kernel: (kernel.phase, kernel.fingerprint))

    changes = [
        KernelChange(
            change="same" if index in same else "changed" if index in partners else "added",
            before=before[partners[index]] if index in partners else None,
            after=kernel,
        )
        for index, kernel in enumerate(after)
    ]
    gone = sorted(set(range(len(before))) - set(partners.values()))
    return changes + [KernelChange(change="gone", before=before[index]) for index in gone]


def _adopt_kernels(report: Report, sources: dict[str, str]) -> list[Kernel]:
    """Copy the kernels' code into ``sources``, under a new id where another text has theirs."""

    def adopt(source_id: str) -> str:
        text = report.sources[source_id]
        while sources.setdefault(source_id, text) != text:
            source_id += "-before"
        return source_id

    return [
        replace(
            kernel,
            source_id=None if kernel.source_id is None else adopt(kernel.source_id),
            stages=[replace(stage, source_id=adopt(stage.source_id)) for stage in kernel.stages],
        )
        for variant in report.variants[:1]
        for kernel in variant.kernels
    ]


def _title(report: Report) -> str:
    run = report.name or ("a saved run" if report.number is None else f"run {report.number}")
    return f"{run} ({report.variants[0].label})" if report.variants else run


def summary_of(changes: list[KernelChange], old: list[Kernel], new: list[Kernel]) -> str:
    """How many kernels changed, and the time of all of them on each side."""
    if not changes:
        return "Neither run has kernels"
    counts = Counter(change.change for change in changes)
    differences = [f"{counts[k]:,} {k}" for k in ("changed", "added", "gone") if counts[k]]
    parts = [", ".join(differences) or "No kernel changed"]
    if counts["same"]:
        parts.append(f"{units.count(counts['same'], 'kernel')} the same")
    old_s, new_s = (sum(kernel.time_s or 0 for kernel in side) for side in (old, new))
    if old_s and new_s:
        parts.append(f"kernel time {units.seconds(old_s)} → {units.seconds(new_s)}")
    return " · ".join(parts)


def _notes(before: Report, after: Report) -> list[Note]:
    texts = [
        f"The times of {_title(report)} are no speed-up: its answer did not match eager's."
        for report in (before, after)
        if report.variants and report.variants[0].status == "mismatch"
    ]
    old, new = before.environment.device_name, after.environment.device_name
    if old != new:
        texts.append(f"The runs were made on different devices: {old}, then {new}.")
    return [Note(text=text, level="warning") for text in texts]
