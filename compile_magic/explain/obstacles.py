"""What held the compiler back: graph breaks, recompiles and skipped CUDA graphs."""

from __future__ import annotations

import re
from collections.abc import Sequence

from compile_magic.compiler.captured import Capture, Recompiled
from compile_magic.compiler.observed import Trace
from compile_magic.explain.compiler_messages import explain_break, explain_guard
from compile_magic.explain.places import Places
from compile_magic.explain.work import Work
from compile_magic.report.model import CudaGraphs, GraphBreak, Recompile
from compile_magic.report.units import count

_MOST = 50


def graph_breaks(capture: Capture, places: Places) -> list[GraphBreak]:
    """List each graph break once, though Dynamo reports it again for each function around it."""
    explained = dict.fromkeys(map(explain_break, capture.breaks))
    return [
        GraphBreak(
            reason=places.cleaned(found.reason),
            hint=places.cleaned(found.hint),
            **places.fields(found.position),
        )
        for found in list(explained)[:_MOST]
    ]


def recompiles(
    events: Sequence[Recompiled], places: Places, *, dynamic: bool = False
) -> list[Recompile]:
    return [
        Recompile(
            guard=places.cleaned((found := explain_guard(event.guard, dynamic=dynamic)).reason),
            hint=found.hint,
            function=event.function,
            **places.fields(found.position or event.position),
        )
        for event in events[:_MOST]
    ]


def cuda_graphs(
    device: str, trace: Trace | None, skips: Sequence[str], work: Sequence[Work], copied_bytes: int
) -> CudaGraphs:
    """Say whether CUDA graphs were used, judged by whether a graph launched a profiled kernel."""
    if not device.startswith("cuda"):
        return CudaGraphs(used=False, reason=f"The step runs on {device}, and they need a GPU.")
    why = "; ".join(dict.fromkeys(re.sub(r".*?due to |\. ?Found from.*", "", s) for s in skips))
    skipped = f"Inductor skipped them: {why[:400].rstrip('. ')}." if why else ""
    if trace is None:
        reason = skipped or "Only a profile shows whether they ran, and none was taken."
        return CudaGraphs(used=None, reason=reason)
    replayed = sum(kernel.in_cuda_graph for kernel in trace.kernels)
    if not replayed:
        return CudaGraphs(used=False, reason=skipped or "No kernel was launched by a graph.")
    reason = f"They launched {replayed:,} of {count(len(trace.kernels), 'kernel')}."
    copy_s = sum(item.time_s or 0 for item in work if item.is_input_copy)
    return CudaGraphs(
        used=True,
        reason=f"{reason} For a part, {skipped}" if skipped else reason,
        copied_bytes=copied_bytes or None,
        copy_s=copy_s or None,
    )
