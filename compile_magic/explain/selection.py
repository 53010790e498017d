"""What ``%show_kernels`` shows of a run: some kernels, more stages, or only the table."""

from __future__ import annotations

import fnmatch
from collections.abc import Sequence
from dataclasses import replace

from compile_magic.errors import ReportError
from compile_magic.explain import stages
from compile_magic.explain.notes import warning
from compile_magic.explain.run import Run
from compile_magic.explain.secrets import without_strings
from compile_magic.explain.summary import kernels_summary
from compile_magic.explain.texts import Texts
from compile_magic.report.model import Kernel, Note, Stage, Variant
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
        known = ", ".join(names[:12]) + (", …" if len(names) > 12 else "") or "none"
        raise ReportError(f"No kernel's name or ops match {pattern!r}. The kernels: {known}.")
    return picked


def _stages_of(variant: Variant) -> list[Stage]:
    return variant.stages + [stage for kernel in variant.kernels for stage in kernel.stages]


def _with_stages(variant: Variant, run: Run, asked: tuple[str, ...], texts: Texts) -> Variant:
    if run.graphs or run.artifacts:
        variant = replace(variant, stages=stages.graph_stages(run.graphs, asked, texts))
        return stages.with_kernel_stages(variant, run.artifacts, asked, texts)
    held = {stage.name for stage in _stages_of(variant)}
    if missing := ", ".join(name for name in asked if name not in held):
        text = f"This report lacks {missing}. Run `%%compile_bench --stage {missing}` again."
        return replace(variant, notes=[*variant.notes, warning(text)])
    return variant


def _index_of(variants: Sequence[Variant], label: str | None) -> int:
    if label is None:
        return next((index for index, variant in enumerate(variants) if variant.kernels), 0)
    labels = [variant.label for variant in variants]
    found = [index for index, own in enumerate(labels) if own == label]
    found = found or [index for index, own in enumerate(labels) if label.lower() in own.lower()]
    if len(found) != 1:
        how = "Several configurations match" if found else "No configuration matches"
        raise ReportError(f"{how} {label!r}. This run has: {', '.join(map(repr, labels))}.")
    return found[0]


def on_variant(run: Run, label: str | None = None) -> Run:
    """The run with only the variant of that label, or else the first that has kernels."""
    report, index = run.report, _index_of(run.report.variants, label)
    variant, findings, texts = report.variants[index], report.findings, Texts(report.sources)
    if index:  # the findings are on the first variant, and only that one has its stages
        graphs, artifacts = run.others[index - 1] if index <= len(run.others) else ((), ())
        run, findings = replace(run, graphs=graphs, artifacts=artifacts), []
        variant = replace(variant, stages=stages.graph_stages(graphs, (), texts) or variant.stages)
    if others := [f"`{other.label}`" for other in report.variants if other.label != variant.label]:
        text = f"`--variant LABEL` shows another configuration of this run: {', '.join(others)}."
        variant = replace(variant, notes=[*variant.notes, Note(text=text)])
    report = replace(report, variants=[variant], findings=findings, sources=texts.sources)
    return replace(run, report=report, others=())


def selected(run: Run, settings: ShowSettings) -> Run:
    """Narrow a run to a "kernels" report of the variant, kernels and stages that were asked for."""
    if not run.report.variants:
        return run
    run = on_variant(run, settings.variant)
    report = run.report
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
        export=None,
        sources={key: text for key, text in texts.sources.items() if key in used},
    )
    return replace(run, report=without_strings(report, run.strings))
