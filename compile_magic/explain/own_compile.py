"""The report of what the user's own ``torch.compile`` generated. Nothing is run or timed."""

from __future__ import annotations

from dataclasses import replace

from compile_magic.compiler.captured import Capture
from compile_magic.explain import notes, obstacles
from compile_magic.explain.compiler_messages import explain_failure
from compile_magic.explain.findings import Facts, findings
from compile_magic.explain.kernels import listing
from compile_magic.explain.run import Run
from compile_magic.explain.stages import graph_stages
from compile_magic.explain.summary import kernels_summary
from compile_magic.explain.texts import Texts
from compile_magic.explain.work import of_launches
from compile_magic.measure.measurements import OwnCompile
from compile_magic.report.model import Note, Report, Status, StepInfo, Timing, Variant
from compile_magic.report.stamp import stamp


def _status(capture: Capture) -> Status:
    if capture.failures:
        return "failed"
    if not capture.graphs:
        return "not_compiled"
    return "partial" if capture.breaks or capture.hit_limit else "ok"


def explain_own(own: OwnCompile) -> Run:
    capture, texts, settings = own.capture, Texts(), own.capture.settings
    status = _status(capture)
    graphs = [] if status == "failed" else capture.graphs
    kernels = listing(of_launches(own.launched), own.binaries, None, {}, texts)
    backend = settings.get("backend", "unknown")
    own_notes = [*notes.of_graphs(graphs, backend), *notes.of_unavailable(capture.unavailable)]
    if any(wrapper.ahead_of_use for graph in graphs for wrapper in graph.wrappers):
        text = "Torch also loaded a backward pass. It is left out, as it has not run."
        own_notes.append(Note(text=text))
    failure = texts.places.cleaned(capture.failures[0]) if capture.failures else None
    variant = Variant(
        label=backend,
        backend=backend,
        options=settings.get("options", {}),
        status=status,
        error=failure and explain_failure(failure),
        error_detail=failure,
        compile_s=sum(capture.phases_s.values()) or None,
        compile_phases_s=dict(capture.phases_s),
        cache_hit=capture.cache_hits > 0,
        graphs=len(graphs),
        graph_breaks=obstacles.graph_breaks(capture, texts.places),
        recompiles=obstacles.recompiles(capture.recompiles, texts.places),
        kernels=kernels.kernels,
        launch_order=kernels.launch_order,
        stages=graph_stages(graphs, (), texts),
        notes=own_notes,
    )
    variant = replace(variant, summary=kernels_summary(variant))
    names = (graph.settings.get("function", "") for graph in capture.graphs)
    functions = [name for name in dict.fromkeys(names) if name and "resume_in" not in name]
    report = Report(
        **stamp(),
        kind="kernels",
        environment=own.environment,
        summary=variant.summary,
        findings=findings(
            Facts(eager=Timing(), variant=variant, on_gpu=own.environment.device != "cpu")
        ),
        step=StepInfo(
            compiled=functions,
            description="From your own `torch.compile`. `%%compile_bench` adds times and a check.",
        ),
        variants=[variant],
        sources=texts.sources,
        files=texts.places.files(),
    )
    return Run(report, graphs, kernels.artifacts)
