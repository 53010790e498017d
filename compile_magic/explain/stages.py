"""The forms that the code takes on its way to the device. The heavy ones are added on request."""

from __future__ import annotations

import subprocess
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from compile_magic.compiler.captured import Graph
from compile_magic.compiler.inductor.cache_files import CPP_STAGES, TRITON_STAGES, stage_text
from compile_magic.explain.kernels import Artifact
from compile_magic.explain.texts import Texts
from compile_magic.report.model import Kernel, Note, Stage, Variant

_GRAPH_STAGES = ("graph", "post_grad", "wrapper")
_UNASKED_CHARS = 30_000
_MOST_CHARS = 8_000_000


def _graph_texts(graphs: Sequence[Graph]) -> Iterator[tuple[str, str, str]]:
    for number, graph in enumerate(graphs, 1):
        which = f" {number}" if len(graphs) > 1 else ""
        yield "graph", f"Captured graph{which}", graph.text
        for wrapper in graph.wrappers:
            phase = ", backward" if wrapper.is_backward else ""
            yield "post_grad", f"Graph{which} after Inductor's passes{phase}", wrapper.post_grad
            yield "wrapper", f"Wrapper{which}{phase}", wrapper.code


def graph_stages(graphs: Sequence[Graph], asked: Collection[str], texts: Texts) -> list[Stage]:
    """The stages that were asked for. If none was, those that are small."""
    found = [stage for stage in _graph_texts(graphs) if stage[2]]
    wanted = set(_GRAPH_STAGES) if "all" in asked else set(asked)
    room = 0 if asked else _UNASKED_CHARS
    for name in _GRAPH_STAGES:
        if (size := sum(len(text) for kind, _, text in found if kind == name)) <= room:
            wanted.add(name)
            room -= size
    if not any(graph.wrappers for graph in graphs):  # the graph is all that there is to show
        wanted.add("graph")
    return [
        Stage(name=name, title=title, language="python", source_id=texts.add(text))
        for name, title, text in found
        if name in wanted
    ]


def with_kernel_stages(
    variant: Variant, artifacts: Sequence[Artifact], asked: Collection[str], texts: Texts
) -> Variant:
    """Add what lies below each kernel's source, and a note for what cannot be had."""
    problems: dict[str, str] = {}
    room = _MOST_CHARS

    def stages_of(kernel: Kernel, artifact: Artifact) -> Iterator[Stage]:
        nonlocal room
        own = {"triton": TRITON_STAGES, "cpp": CPP_STAGES}.get(kernel.language, {})
        for name, (title, language) in own.items():
            if name not in asked and "all" not in asked:
                continue
            try:
                if artifact.binary is None:
                    raise LookupError("the built kernel was not found")
                if room <= 0:
                    raise LookupError("the report is full; pick kernels with --kernel")
                text = stage_text(artifact.binary, name)
            except (LookupError, OSError, subprocess.SubprocessError) as error:
                problems.setdefault(name, f"No {title} for {kernel.name}: {error}.")
                continue
            room -= len(text)
            yield Stage(name=name, title=title, language=language, source_id=texts.add(text))

    kernels = [
        replace(kernel, stages=list(stages_of(kernel, artifact)) or kernel.stages)
        for kernel, artifact in zip(variant.kernels, artifacts, strict=True)
    ]
    made = {stage.name for kernel in kernels for stage in kernel.stages}
    for name in set(asked) - made - set(problems) - {*_GRAPH_STAGES, "all"}:
        kind = "a C++ kernel, on a CPU" if name in CPP_STAGES else "a Triton kernel, on a GPU"
        problems[name] = f"The stage {name} belongs to {kind}, and there is none here."
    notes = [Note(text=texts.places.cleaned(text), level="warning") for text in problems.values()]
    return replace(variant, kernels=kernels, notes=variant.notes + notes)
