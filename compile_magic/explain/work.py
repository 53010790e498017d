"""The pieces of work in a compiled step, each with its time and the user's ops behind it."""

from __future__ import annotations

import collections
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from compile_magic.compiler.captured import Graph, OwnLaunch, Position, Provenance, SourceOp
from compile_magic.compiler.inductor.wrapper import parse
from compile_magic.compiler.observed import DeviceKernel, Launched, TracedOp
from compile_magic.explain.inferred_lines import inferred
from compile_magic.measure.measurements import EagerMeasurements, VariantMeasurements

_PLAIN_COPY = re.compile(r"Memcpy DtoD|memcpy\d*|direct_copy|multi_tensor_apply.*Copy")


@dataclass(frozen=True, kw_only=True)
class Work:
    """A launch from a wrapper, or an op or GPU kernel that ran outside the compiled graphs."""

    name: str
    is_backward: bool = False
    in_optimizer: bool = False
    time_s: float | None = None
    ops: Sequence[str] = ()
    sources: Sequence[SourceOp] = ()
    device_kernels: Sequence[str] = ()
    launched: Launched | None = None
    provenance: Provenance | None = None
    is_input_copy: bool = False
    """Whether it copies an input into a CUDA graph's own buffer."""
    own: OwnLaunch | None = None


def of_launches(launched: Iterable[Launched]) -> list[Work]:
    """Turn wrappers' launches into work, inferring their ops where no provenance is stored."""
    known: dict[tuple[int, int], dict[int, Provenance]] = {}
    turns: collections.Counter[Any] = collections.Counter()
    work = []
    for item in launched:
        graph, wrapper, key = item.graph, item.wrapper, (id(item.graph), id(item.wrapper))
        if key not in known:
            launches = parse(wrapper.code).launches
            known[key] = inferred(
                [x for x in launches if x.line not in (wrapper.provenance or {})], graph.ops
            ) | (wrapper.provenance or {})
        origin = known[key].get(item.launch.line, Provenance())
        alike = (graph.repeats.get(i, [i]) for i in origin.sources if i < len(graph.ops))
        sources = [graph.ops[own[turns[key, item.launch.line] % len(own)]] for own in alike]
        turns[key, item.launch.line] += 1
        work.append(
            Work(
                name=item.launch.name,
                is_backward=wrapper.is_backward,
                time_s=item.span.time_s if item.span else None,
                ops=() if item.launch.is_users else origin.aten_ops or item.launch.aten_ops,
                sources=sources,
                device_kernels=item.span.device_kernels if item.span else (),
                launched=item,
                provenance=origin,
            )
        )
    return work


def of_own_launches(launches: Sequence[OwnLaunch], eager: Sequence[TracedOp] = ()) -> list[Work]:
    """Turn hand-written kernels' launches into work. Where a graph hid the line, use eager's."""
    twins: dict[str, collections.deque[TracedOp]] = collections.defaultdict(collections.deque)
    for op in eager:
        twins[op.name].extend([op] if op.is_users else [])
    times = collections.Counter(launch.name for launch in launches)
    matching = {name for name, number in times.items() if len(twins[name]) == number}
    work = []
    for launch in launches:
        twin = twins[launch.name].popleft() if launch.name in matching else None
        position = twin.position if twin and launch.is_from_graph else launch.position
        module_id = twin.module_id if twin else None
        source = SourceOp(launch.name, launch.name, position, module_id, None)
        work.append(
            Work(
                name=launch.name,
                is_backward=launch.is_backward,
                time_s=launch.span.time_s if launch.span else None,
                sources=[source],
                device_kernels=launch.span.device_kernels if launch.span else (),
                own=launch,
            )
        )
    return work


def left_eager(ops: Sequence[TracedOp], graphs: Sequence[Graph], partial: bool) -> list[TracedOp]:
    """The ops of an eager step that also run in the compiled one, outside its graphs."""
    compiled: set[Position | None] = {op.position for graph in graphs for op in graph.ops}
    ops = [op for op in ops if not op.is_users]  # those are seen in the compiled step itself
    return [op for op in ops if not op.in_target or (partial and op.position not in compiled)]


def _source(op: TracedOp) -> SourceOp:
    return SourceOp(op.name, op.name, op.position, op.module_id, None)


def of_ops(ops: Sequence[TracedOp]) -> list[Work]:
    """Eager ops, with the times that they took in the eager step."""
    distinct = {id(op): op for op in ops}  # a long loop has the same ones over and over
    work = {
        key: Work(
            name=op.label,
            is_backward=op.is_backward,
            in_optimizer=op.in_optimizer,
            device_kernels=op.span.device_kernels,
            time_s=op.span.time_s,
            ops=[op.name],
            sources=[_source(op)],
        )
        for key, op in distinct.items()
    }
    return [work[id(op)] for op in ops]


def of_device_kernels(
    kernels: Iterable[DeviceKernel], ops: Sequence[TracedOp], *, cuda_graphs: bool
) -> list[Work]:
    """GPU kernels that no wrapper launched, each named by an eager op that launches it too."""
    launchers: dict[str, list[TracedOp]] = {}
    for op in reversed(ops):
        for name in op.span.device_kernels:
            launchers.setdefault(name, []).append(op)
    work = []
    for kernel in kernels:
        eager = launchers[kernel.name].pop() if launchers.get(kernel.name) else None
        copies = cuda_graphs and not (eager or kernel.in_cuda_graph)
        copies = copies and bool(_PLAIN_COPY.search(kernel.name))
        name = f"aten.{eager.name}" if eager else short_name(kernel.name)
        work.append(
            Work(
                name="copy of inputs for CUDA graphs" if copies else name,
                is_backward=bool(eager and eager.is_backward),
                in_optimizer=bool(eager and eager.in_optimizer),
                time_s=kernel.time_s,
                ops=[eager.name] if eager else (["copy_"] if copies else []),
                sources=[_source(eager)] if eager else (),
                device_kernels=[kernel.name],
                is_input_copy=copies,
            )
        )
    return work


def short_name(name: str) -> str:
    """Shorten a GPU kernel's name: ``void at::native::fill<4>(int)`` becomes ``fill``."""
    name = name.replace("(anonymous namespace)::", "").removeprefix("void ")
    return re.split(r"<|(?<! )\(", name)[0].rpartition("::")[2].strip() or name[:60]


def of_variant(
    measured: VariantMeasurements, eager: EagerMeasurements, on_device: bool
) -> list[Work]:
    """All the work of a variant's step: the wrappers' launches, then what ran outside them."""
    profile = measured.profile
    if profile is None:
        return []
    work = of_launches(profile.launched) + of_own_launches(profile.own_launches, eager.ops or ())
    work = _with_optimizers(work, eager.ops or ())
    if not profile.is_timed:
        return [replace(item, time_s=None) for item in work]
    ops = (eager.ops or []) if measured.uncompiled_ops is None else measured.uncompiled_ops
    outside = left_eager(ops, measured.capture.graphs, measured.status == "partial")
    if not on_device:
        return work + of_ops(outside)
    if any(item.time_s is None for item in work):  # the C++ wrapper: its kernels are in the trace
        return _timed_by_name(work, measured)
    graphs = measured.wants_cuda_graphs
    return work + of_device_kernels(profile.others, outside, cuda_graphs=graphs)


def _with_optimizers(work: list[Work], ops: Sequence[TracedOp]) -> list[Work]:
    """A compiled optimizer's launches are known by their lines, where eager does nothing else."""
    lines = {op.position for op in ops if op.in_optimizer}
    lines -= {op.position for op in ops if not op.in_optimizer}
    return [
        replace(item, in_optimizer=True)
        if item.sources and all(source.position in lines for source in item.sources)
        else item
        for item in work
    ]


def _timed_by_name(work: list[Work], measured: VariantMeasurements) -> list[Work]:
    traced: dict[str, list[float]] = {}
    for kernel in reversed(measured.profile.others if measured.profile else []):
        traced.setdefault(kernel.name, []).append(kernel.time_s)
    return [
        replace(item, time_s=traced[item.name].pop(), device_kernels=[item.name])
        if traced.get(item.name)
        else item
        for item in work
    ]


def has_launches(work: Sequence[Work]) -> bool:
    return any(item.launched for item in work)


def listed(work: Sequence[Work]) -> Sequence[Work]:
    """The work to list as kernels: only hand-written ones if the backend generated nothing."""
    return work if has_launches(work) else [item for item in work if item.own]
