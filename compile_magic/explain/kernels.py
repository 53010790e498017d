"""Gather a step's launches into the report's kernels."""

from __future__ import annotations

import functools
import re
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from compile_magic.compiler.captured import Binary, Position, SourceOp
from compile_magic.compiler.inductor.wrapper import Definition, body_line, parse
from compile_magic.compiler.observed import Argument, Launched
from compile_magic.explain.texts import Texts, digest
from compile_magic.explain.work import Work
from compile_magic.report.model import Category, Fusion, Kernel, Origin, Phase, Traffic
from compile_magic.report.units import count

_MOST_LAUNCHES = 2000
_MOST_ORIGINS = 24
_MOST_SHAPES = 8
_CATEGORIES: tuple[tuple[Category, str], ...] = (
    ("attention", r"attention|sdpa"),
    ("convolution", r"conv(olution|\dd|_)"),
    ("matmul", r"(^|[_.\s])(\w{0,5}mm|matmul|linear|gemm|mv|dot)($|[_.\s])"),
    ("reduction", r"norm(?!_legit_no_training)|softmax|sum|mean|a?max|a?min|var|pool|nll_loss"),
    ("copy", r"^(aten\.)?(copy_?|_to_copy|clone|cat)( |$)"),
)


@dataclass(frozen=True)
class Artifact:
    """What ``--stage`` and ``--save`` need of a kernel, and the report does not hold."""

    launched: Launched | None
    binary: Binary | None


@dataclass(frozen=True)
class Listing:
    kernels: list[Kernel]
    launch_order: list[int]
    artifacts: list[Artifact]
    """One artifact for each of ``kernels``, in the same order."""
    indexes: list[int]
    """For each piece of work, the index of its kernel in ``kernels``."""


@functools.lru_cache(maxsize=4096)
def category_of(name: str) -> Category:
    """The kind of work that an op or a library call does."""
    return next((kind for kind, pattern in _CATEGORIES if re.search(pattern, name)), "other")


def _category(work: Work, definition: Definition | None, ops: Sequence[str]) -> Category:
    if work.is_input_copy:
        return "copy"
    if _is_users(work):
        return "other"
    if definition is None:
        return category_of(work.name)
    if work.name.startswith("triton_poi"):
        return "pointwise"
    if work.name.startswith(("triton_red", "triton_per")):
        return "reduction"
    if work.name.startswith("triton_tem") or "micro_gemm" in definition.source:
        return category_of(" ".join(ops))
    reduces = "tmp_acc" in definition.source or "group_pos" in definition.source
    return "reduction" if reduces else "pointwise"


def _is_users(work: Work) -> bool:
    return bool(work.own or (work.launched and work.launched.launch.is_users))


def _phase(work: Work) -> Phase:
    return "backward" if work.is_backward else "optimizer" if work.in_optimizer else "forward"


def _definition(work: Work) -> Definition | None:
    if work.own is not None:
        return Definition(work.name, "triton", work.own.source, "")
    return parse(work.launched.wrapper.code).definitions.get(work.name) if work.launched else None


def _shapes(work: Work) -> str | None:
    launched = work.launched
    values = (*launched.arguments, *(value for _, value in launched.keywords)) if launched else ()
    values = work.own.arguments if work.own else values
    tensors = [value for value in values if isinstance(value, Argument)]
    texts = [f"{_dtype(tensor.dtype)}{list(tensor.shape)}" for tensor in tensors[:_MOST_SHAPES]]
    return ", ".join(texts + (["…"] if len(tensors) > _MOST_SHAPES else [])) or None


def _dtype(name: str) -> str:
    return re.sub(r"(?<=f)loat|(?<=i)nt|(?<=c)omplex", "", name)


def module_name(op: SourceOp, names: Mapping[int, str]) -> str | None:
    return names.get(op.module_id or 0) or op.module_path


def merged_name(modules: Iterable[str | None]) -> str | None:
    """Merge module names into one: ``layer.0.fc`` and ``layer.1.fc`` become ``layer.*.fc``."""
    paths = [name.split(".") for name in dict.fromkeys(modules) if name]
    if not paths:
        return None
    columns = [set(column) for column in zip(*paths, strict=False)]
    parts = [next(iter(column)) if len(column) == 1 else "*" for column in columns]
    if len({len(path) for path in paths}) > 1:
        parts = [*parts[: parts.index("*") if "*" in parts else None], "*"]
    return ".".join(parts)


def _origins(group: Sequence[Work], names: Mapping[int, str], texts: Texts) -> list[Origin]:
    modules: dict[Position, list[str | None]] = {}
    for op in (op for work in group for op in work.sources):
        if op.position is not None:
            modules.setdefault(op.position, []).append(module_name(op, names))
    shown = list(modules.items())[:_MOST_ORIGINS]
    return [texts.places.origin(position, merged_name(named)) for position, named in shown]


def _fusion(group: Sequence[Work]) -> Fusion | None:
    parts = [work.provenance for work in group if work.provenance is not None]
    replaced = [op for part in parts for op in part.replaced]
    if not replaced or not any(part.passes for part in parts):
        return None
    before, after = (
        Traffic(
            kernels=len(side),
            passes=sum(item.passes for item in side),
            bytes_read=sum(item.bytes_read for item in side),
            bytes_written=sum(item.bytes_written for item in side),
        )
        for side in (replaced, parts)
    )
    summary = (
        f"{count(before.kernels, 'kernel becomes', 'kernels become')} {after.kernels:,}, and "
        f"{count(before.passes, 'tensor pass', 'tensor passes')} over memory "
        f"{'becomes' if before.passes == 1 else 'become'} {after.passes:,}."
    )
    first = next(part for part in parts if part.replaced)
    eager_ops = [op.op for op in first.replaced]
    return Fusion(eager_ops=eager_ops, before=before, after=after, summary=summary)


def _fingerprint(work: Work, definition: Definition | None, ops: Sequence[str]) -> str:
    if _is_users(work):  # Inductor adds a number to its name
        return digest(work.name if work.own else work.name.rpartition("_")[0])
    return digest(*sorted(ops)) if definition else digest(work.name)


def _kernel(
    group: Sequence[Work],
    binary: Binary | None,
    step_s: float | None,
    names: Mapping[int, str],
    texts: Texts,
) -> Kernel:
    first = group[0]
    definition, shapes = _definition(first), _shapes(first)
    ops = list(dict.fromkeys(op for work in group for op in work.ops))
    times_s = [work.time_s for work in group if work.time_s is not None]
    time_s = sum(times_s) if times_s else None
    fusion = _fusion(group) if definition else None
    moved = fusion.after.bytes_read + fusion.after.bytes_written if fusion else 0
    code = definition.source if definition else first.launched and first.launched.launch.code
    return Kernel(
        name=first.name,
        language=definition.language if definition else "extern",
        phase=_phase(first),
        source_id=texts.add(code) if code else None,
        ops=ops,
        origins=_origins(group, names, texts),
        calls=len(group),
        launches=sum(len(work.device_kernels) or 1 for work in group),
        time_s=time_s,
        share=min(time_s / step_s, 1.0) if time_s is not None and step_s else None,
        category=_category(first, definition, ops),
        shapes=shapes,
        body_line=body_line(definition) if definition and not first.own else 1,
        fingerprint=_fingerprint(first, definition, ops),
        code_hash=digest(definition.source.replace(first.name, "") if definition else shapes),
        device_kernels=list(dict.fromkeys(n for work in group for n in work.device_kernels)),
        fusion=fusion,
        bandwidth_bytes_per_s=moved / time_s if moved and time_s else None,
        launch=binary.launch if binary else None,
        is_users=_is_users(first),
    )


def listing(
    work: Sequence[Work],
    binaries: Mapping[tuple[str, str], Binary],
    step_s: float | None,
    names: Mapping[int, str],
    texts: Texts,
) -> Listing:
    """Group work into kernels: one per generated source, and per library call and set of shapes."""
    groups: dict[Hashable, list[Work]] = {}
    order = []
    for item in work:
        definition = _definition(item)
        code = definition.source if definition else _shapes(item)
        key = _phase(item), item.name, code, item.own and repr(item.own.binary)
        groups.setdefault(key, []).append(item)
        order.append(key)
    indexes: dict[Hashable, int] = {key: index for index, key in enumerate(groups)}
    kernels, artifacts = [], []
    for group in groups.values():
        launched = group[0].launched
        binary = binaries.get((launched.wrapper.path, group[0].name)) if launched else None
        binary = group[0].own.binary if group[0].own else binary
        kernels.append(_kernel(group, binary, step_s, names, texts))
        artifacts.append(Artifact(launched, binary))
    of_work = [indexes[key] for key in order]
    return Listing(kernels, of_work[:_MOST_LAUNCHES], artifacts, of_work)
