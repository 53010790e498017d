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
from compile_magic.explain.work import of_launches, of_own_launches
from compile_magic.measure.measurements import OwnCompile
from compile_magic.report import labels
from compile_magic.report.model import Note, Report, Status, StepInfo, Timing, Variant
from compile_magic.report.stamp import stamp

_FROM_OWN = "From your own `torch.compile`. `%%compile_bench` adds times and a check."
_FIRST_LAUNCH = (
    "A hand-written kernel's time is that of its first launch on the same arguments, counted for "
    "each timed call. That launch finds the caches cold: `%%compile_bench` gives a steady figure."
)


def _status(capture: Capture) -> Status:
    if capture.failures:
        return "failed"
    if not capture.graphs:
        return "ok" if capture.own_launches else "not_compiled"
    return "partial" if capture.breaks or capture.hit_limit else "ok"


def explain_own(own: OwnCompile) -> Run:
    capture, texts, settings = own.capture, Texts(), own.capture.settings
    status = _status(capture)
    graphs = [] if status == "failed" else capture.graphs
    work = of_launches(own.launched) + of_own_launches(capture.own_launches)
    kernels = listing(work, own.binaries, None, {}, texts)
    only_launched = bool(capture.own_launches) and not (capture.graphs or capture.failures)
    backend = settings.get("backend", labels.NO_BACKEND if only_launched else "unknown")
    own_notes = [*notes.of_graphs(graphs, backend), *notes.of_unavailable(capture.unavailable)]
    if any(wrapper.ahead_of_use for graph in graphs for wrapper in graph.wrappers):
        text = "Torch also loaded a backward pass. It is left out, as it has not run."
        own_notes.append(Note(text=text))
    if any(launch.span for launch in capture.own_launches):
        own_notes.append(Note(text=_FIRST_LAUNCH))
    failure = texts.places.cleaned(capture.failures[0]) if capture.failures else None
    variant = Variant(
        label="launched by the cell" if only_launched else backend,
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
        step=None if only_launched else StepInfo(compiled=functions, description=_FROM_OWN),
        variants=[variant],
        sources=texts.sources,
        files=texts.places.files(),
    )
    return Run(report, graphs, kernels.artifacts)
