"""Word what came of ``--export``."""

from __future__ import annotations

import os
from dataclasses import replace

from compile_magic.explain.accuracy import accuracy_of, reason_of
from compile_magic.explain.places import Places, without_home
from compile_magic.measure.exported import MOST_ONNX_BYTES, Exported, Problem
from compile_magic.measure.measurements import Measurements
from compile_magic.report.headline import joined
from compile_magic.report.model import Export
from compile_magic.report.units import percent, seconds, size

_CACHES = "The caches, under a name that ends in .bin, have no such limit."
_PROBLEMS = {
    Problem.NO_RIGHT_VARIANT: "No configuration compiled and gave eager's answer.",
    Problem.NOT_ONE_CALL: "Such a file holds the forward pass of one module or function, not "
    f"training, generation or several targets. {_CACHES}",
    Problem.CHANGES_STATE: "The step changes its inputs or the model's tensors, and the file has "
    f"copies of its own. Call .eval() first. {_CACHES}",
    Problem.DEPENDS_ON_DATA: "Such a file is one graph, and here Python needs a tensor's value. "
    f"Use torch.where or torch.cond. {_CACHES}",
    Problem.TOO_LARGE: f"An ONNX file holds at most {size(MOST_ONNX_BYTES)} of weights. A "
    "package, under a name that ends in .pt2, has no such limit.",
    Problem.FAILED: "{}",
    Problem.TOO_LONG: "It was stopped at its time limit. Raise --compile-timeout.",
    Problem.INTERRUPTED: "It was interrupted.",
    Problem.NO_CACHES: "Torch cached nothing of this compile: its caches are off, or refuse it.",
    Problem.FAILS_AFRESH: "It fails in a fresh process: {}",
    Problem.WRONG_AFRESH: "It gives a wrong answer in a fresh process. {}",
    Problem.CACHES_MISSED: "A fresh process found nothing of use in it, and compiled anew. The "
    "caches serve only a process with the same settings of torch as this one.",
    Problem.CANNOT_BE_SENT: "It was not tried: the step cannot be sent to another process ({}).",
}
_LOADING_CACHES = """\
import pathlib
import torch
torch.compiler.load_cache_artifacts(pathlib.Path({path!r}).expanduser().read_bytes())
# Then make the model, and compile it as here. Torch, Triton and the device must be the same.
{snippet}"""


def _snippet(found: Exported, run: Measurements, path: str) -> str:
    if found.kind == "caches":
        return _LOADING_CACHES.format(path=path, snippet=run.variants[0].code.snippet)
    if found.kind == "module" and (folder := os.path.dirname(path)) not in ("", "."):
        return (
            f"import os.path, sys\nsys.path.append(os.path.expanduser({folder!r}))\n{found.snippet}"
        )
    if found.kind == "module":
        return found.snippet
    name = " ".join(next(iter(run.step.targets)).split())
    returns = " It returns plain dicts and tuples of tensors." if found.is_plainer else ""
    arrays = ", with tensors or NumPy arrays" if found.kind == "onnx" else ""
    return f"{found.snippet}\n\n# Call exported as you call {name}{arrays}.{returns}"


def export_of(run: Measurements, places: Places) -> Export | None:
    if (found := run.exported) is None:
        return None
    path, accuracy, error = without_home(found.path), accuracy_of(found.check), None
    if found.problem is not None:
        said = reason_of(found.check) if found.check and not found.message else found.message
        error = places.cleaned(_PROBLEMS[found.problem].format(said))
    export = Export(
        path=path,
        kind=found.kind,
        written=found.size_bytes is not None,
        summary=f"{path} was not written",
        error=error,
        origin=places.origin(found.position) if found.position else None,
        size_bytes=found.size_bytes,
        accuracy=accuracy,
    )
    if found.size_bytes is None:
        return export
    answer, variant = "outputs not checked", run.variants[0]
    is_lossy = variant.rewrites.is_lossy and found.kind != "onnx"
    if accuracy and accuracy.passed and is_lossy and variant.deviation:
        own = max(output.relative_error or 0.0 for output in accuracy.outputs)
        accuracy = replace(
            accuracy, traded_error=own if found.kind == "package" else variant.deviation.error
        )
        answer = f"error {percent(accuracy.traded_error or 0.0)}"
    elif accuracy and accuracy.passed:
        answer = "outputs match"
    parts = [f"Wrote {path} ({size(found.size_bytes)})"]
    if found.first_answer_s is not None and found.median_s is not None:
        parts.append(f"a fresh process has its first answer in {seconds(found.first_answer_s)}")
        where = " on the CPU, for want of onnxruntime-gpu" if found.runs_on_the_host else ""
        parts.append(f"then {seconds(found.median_s)} a call{where}")
    return replace(
        export,
        summary=joined(*parts, answer),
        snippet=_snippet(found, run, path),
        step=variant.code.step if found.kind == "caches" else found.step,
        first_answer_s=found.first_answer_s,
        median_s=found.median_s,
        speedup=found.speedup,
        accuracy=accuracy,
    )
