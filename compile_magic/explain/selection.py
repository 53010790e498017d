"""What ``%show_kernels`` shows of a run: some kernels, more stages, or only the table."""

from __future__ import annotations

import fnmatch
from dataclasses import replace

from compile_magic.errors import ReportError
from compile_magic.explain import stages
from compile_magic.explain.notes import warning
from compile_magic.explain.run import Run
from compile_magic.explain.summary import kernels_summary
from compile_magic.explain.texts import Texts
from compile_magic.report.model import Kernel, Stage, Variant
from compile_magic.report.stamp import stamp
from compile_magic.settings import ShowSettings


def _matches(kernel: Kernel, pattern: str) -> bool:
    texts = [text.lower() for text in (kernel.name, *kernel.ops)]
    return any(pattern.lower() in t or fnmatch.fnmatchcase(t, pattern.lower()) for t in texts)


def _picked(variant: Variant, pattern: str | None) -> list[int]:
    kernels = dict(enumerate(variant.kernels))
    if pattern is None:
        return list(kernels)
    picked = [index for index, kernel in kernels.items() if kernel.name == pattern]
    picked = picked or [index for index, kernel in kernels.items() if _matches(kernel, pattern)]
    if not picked:
        names = list(dict.fromkeys(kernel.name for kernel in variant.kernels))
        known = ", ".join(names[:12]) + ", …" * (len(names) > 12) or "none"
        raise ReportError(f"No kernel's name or ops match {pattern!r}. The kernels: {known}.")
    return picked


def _stages_of(variant: Variant) -> list[Stage]:
    return variant.stages + [stage for kernel in variant.kernels for stage in kernel.stages]


def _with_stages(variant: Variant, run: Run, asked: tuple[str, ...], texts: Texts) -> Variant:
    if run.graphs:
        variant = replace(variant, stages=stages.graph_stages(run.graphs, asked, texts))
        return stages.with_kernel_stages(variant, run.artifacts, asked, texts)
    held = {stage.name for stage in _stages_of(variant)}
    if missing := ", ".join(name for name in asked if name not in held):
        text = f"This report lacks {missing}. Run `%%compile_bench --stage {missing}` again."
        return replace(variant, notes=[*variant.notes, warning(text)])
    return variant


def selected(run: Run, settings: ShowSettings) -> Run:
    """A report of the kind "kernels", on the run's first variant."""
    report = run.report
    if not report.variants:
        return run
    texts, variant = Texts(report.sources), report.variants[0]
    places = {old: new for new, old in enumerate(_picked(variant, settings.kernel))}
    artifacts = [run.artifacts[index] for index in places] if run.artifacts else []
    run = replace(run, artifacts=artifacts)
    variant = replace(
        variant,
        kernels=[variant.kernels[index] for index in places],
        launch_order=[places[index] for index in variant.launch_order if index in places],
    )
    if settings.stage:
        variant = _with_stages(variant, run, settings.stage, texts)
    if settings.list:
        bare = [replace(kernel, source_id=None, stages=[]) for kernel in variant.kernels]
        variant = replace(variant, kernels=bare, stages=[])
    used = {stage.source_id for stage in _stages_of(variant)}
    used |= {kernel.source_id for kernel in variant.kernels if kernel.source_id}
    report = replace(
        report,
        **stamp(),
        kind="kernels",
        summary=kernels_summary(variant),
        variants=[variant],
        sweep=None,
        tuning=None,
        sources={key: text for key, text in texts.sources.items() if key in used},
    )
    return replace(run, report=report)
