"""Find the kernel that the user names, and what it was called with."""

from __future__ import annotations

import ast
import collections
import itertools
from collections.abc import Iterable
from typing import Any

import torch

from compile_magic.compiler.inductor import editable
from compile_magic.compiler.inductor.building import cpp_options
from compile_magic.compiler.inductor.editable import Original, Parameter, Use
from compile_magic.compiler.inductor.wrapper import launch_call, parse
from compile_magic.compiler.observed import Argument
from compile_magic.errors import ReportError, unknown
from compile_magic.explain.kernels import Artifact
from compile_magic.explain.run import Run
from compile_magic.measure import arguments
from compile_magic.measure.call import Buffer, KernelCall, View, span_bytes
from compile_magic.measure.tried import Subject
from compile_magic.report.model import Kernel

_MOST_LISTED = 12


def names_in(run: Run) -> dict[str, tuple[Kernel, Artifact | None]]:
    """The kernels of every variant. Where other code has the same name, it is ``name:2``."""
    artifacts = itertools.chain([run.artifacts], (a for _, a in run.others), itertools.repeat(()))
    codes: dict[str, list[str]] = collections.defaultdict(list)
    names: dict[str, tuple[Kernel, Artifact | None]] = {}
    for variant, held in zip(run.report.variants, artifacts, strict=False):
        for kernel, artifact in itertools.zip_longest(variant.kernels, held):
            if kernel.code_hash not in (seen := codes[kernel.name]):
                seen.append(kernel.code_hash)
                names[kernel.name + (f":{len(seen)}" if len(seen) > 1 else "")] = kernel, artifact
    return names


def find(wanted: str, runs: Iterable[Run]) -> tuple[Run, str]:
    """The first run with a kernel of that name, or else the one kernel whose name holds it."""
    first: Run | None = None
    for run in runs:
        if wanted in names_in(run):
            return run, wanted
        first = first or run
    kernels = names_in(first) if first else {}
    generated = [name for name, (kernel, _) in kernels.items() if kernel.language != "extern"]
    if first is None or not generated:
        raise ReportError(
            f"No kernel {wanted!r}, and that run generated none. Inductor is the backend that does."
        )
    holding = [name for name in generated if wanted in name]
    if len({kernels[name][0].code_hash for name in holding}) == 1:  # as in repeated layers
        return first, holding[0]
    if holding:
        listed = ", ".join(holding[:_MOST_LISTED]) + (", …" if len(holding) > _MOST_LISTED else "")
        raise ReportError(f"{wanted!r} is a part of several kernels' names. Give one of: {listed}.")
    raise ReportError(unknown("kernel", wanted, generated) + " `%show_kernels --list` lists them.")


def subject_in(run: Run, name: str) -> Subject:
    (kernel, artifact), report = names_in(run)[name], run.report
    try:
        if kernel.language == "extern":
            raise LookupError("it is a call into a library, which has no source here")
        if kernel.language == "metal":
            raise LookupError("the lab builds Triton and C++, not Metal")
        if artifact is None:
            raise LookupError("a saved report holds no arguments for it; run its cell again")
        launched = artifact.launched
        definition = parse(launched.wrapper.code).definitions.get(kernel.name) if launched else None
        if launched is None or definition is None:
            raise LookupError("Inductor did not generate it; edit it where it is defined")
        original = Original(
            definition,
            launch=kernel.launch.config if kernel.launch else {},
            options=cpp_options(launched.graph.settings.get("options", {})),
        )
        editable.cell_text(original)
        if not launched.arguments:
            raise LookupError("its arguments were not seen; run it under %%compile_bench")
    except LookupError as reason:
        raise ReportError(f"{name} cannot be edited: {reason}.") from None
    variant = next(v for v in report.variants if any(k is kernel for k in v.kernels))
    shares = [k.share for k in variant.kernels if k.code_hash == kernel.code_hash and k.share]
    shown = {origin.file for origin in kernel.origins}
    return Subject(
        original=original,
        launched=launched,
        kernel=kernel,
        share=sum(shares) if shares else None,
        run=report.number,
        environment=report.environment,
        files={label: file for label, file in report.files.items() if label in shown},
    )


def call_of(subject: Subject) -> KernelCall:
    """The arguments that the model gave a kernel, or their shapes alone if they were not kept."""
    if (recorded := arguments.recorded(subject.launched)) is not None:
        return recorded
    values: list[Any] = list(subject.launched.arguments)
    parameters = editable.parameters(subject.original.definition)
    launch = launch_call(ast.parse(subject.launched.launch.code).body[0])
    variables = [ast.unparse(argument) for argument in launch.args] if launch else []
    members: dict[str, list[tuple[Parameter, View]]] = {}
    devices = {}
    for index, value in enumerate(values):
        if isinstance(value, Argument):
            # A tensor that is changed in place is passed twice: to be read, and to be written.
            variable = variables[index] if len(variables) == len(values) else str(index)
            devices[variable], shared = value.device, members.setdefault(variable, [])
            number = list(members).index(variable)
            values[index] = View(number, 0, value.shape, value.strides, value.dtype)
            unnamed = Parameter(f"argument {index + 1}", Use.UNKNOWN)
            shared.append(
                (parameters[index] if index < len(parameters) else unnamed, values[index])
            )
    buffers = [
        Buffer.under(shared, size_bytes=_size_bytes(shared[0][1]), device=devices[variable])
        for variable, shared in members.items()
    ]
    return KernelCall(buffers, values, is_recorded=False)


def _size_bytes(view: View) -> int:
    return span_bytes(view.shape, view.strides, getattr(torch, view.dtype).itemsize)
