"""Word what came of ``--export``."""

from __future__ import annotations

from dataclasses import replace

from compile_magic.backends.rewrites import Precision
from compile_magic.explain.accuracy import accuracy_of, reason_of
from compile_magic.explain.places import Places, without_home
from compile_magic.explain.snippet import TF32
from compile_magic.measure.exported import Exported, Hitch
from compile_magic.measure.measurements import Measurements
from compile_magic.report.headline import joined
from compile_magic.report.model import Export
from compile_magic.report.units import percent, seconds, size

_CACHES = "The caches, under a name that ends in .bin, have no such limit."
_HITCHES = {
    Hitch.NO_RIGHT_VARIANT: "No configuration compiled and gave eager's answer.",
    Hitch.NOT_ONE_CALL: "A package holds the forward pass of one module or function, not "
    f"training, generation or several targets. {_CACHES}",
    Hitch.CHANGES_STATE: "The step changes its inputs or the model's tensors, and a package has "
    f"copies of its own. Call .eval() first. {_CACHES}",
    Hitch.DEPENDS_ON_DATA: "A package is one graph, and here Python needs a tensor's value. Use "
    f"torch.where or torch.cond. {_CACHES}",
    Hitch.FAILED: "{}",
    Hitch.TOO_LONG: "It was stopped at its time limit. Raise --compile-timeout.",
    Hitch.INTERRUPTED: "It was interrupted.",
    Hitch.NO_CACHES: "Torch cached nothing of this compile: its caches are off, or refuse it.",
    Hitch.FAILS_AFRESH: "It fails in a fresh process: {}",
    Hitch.WRONG_AFRESH: "It gives a wrong answer in a fresh process. {}",
    Hitch.CACHES_MISSED: "A fresh process found nothing of use in it, and compiled anew. The "
    "caches serve only a process with the same settings of torch as this one.",
    Hitch.CANNOT_BE_SENT: "It was not tried: the step cannot be sent to another process ({}).",
}
_LOADING_CACHES = """\
import pathlib
import torch
torch.compiler.load_cache_artifacts(pathlib.Path({path!r}).expanduser().read_bytes())
# Then make the model, and compile it as here. Torch, Triton and the device must be the same.
{snippet}"""


def _loading_package(found: Exported, run: Measurements) -> str:
    variant, name = run.variants[0], next(iter(run.step.targets))
    path = repr(without_home(found.path))
    lines = ["import os.path"] * path.startswith("'~") + ["import torch._inductor.config"]
    path = f"os.path.expanduser({path})" if path.startswith("'~") else path
    is_tf32 = variant.recipe.rewrites.precision is Precision.TF32
    lines += [TF32] * (is_tf32 or run.step.matmul_precision == "high")
    shapes = ", ".join(next(iter(variant.check.shapes), ())) if variant.check else ""
    like = f"of {shapes}" + ", or other sizes but for those of 1" * found.is_dynamic
    lines += [
        'with torch._inductor.config.patch({"cpp.vec_isa_ok": True}):  # spares a slow test',
        f"    exported = torch._inductor.aoti_load_package({path})",
        f"# Call it as you call {' '.join(name.split())}, with inputs {like}.",
    ]
    return "\n".join(lines + ["# It returns plain dicts and tuples of tensors."] * found.is_plainer)


def export_of(run: Measurements, snippet: str, places: Places) -> Export | None:
    """``snippet`` is the code to paste for the first variant."""
    if (found := run.exported) is None:
        return None
    path, accuracy, error = without_home(found.path), accuracy_of(found.check), None
    if found.hitch is not None:
        said = reason_of(found.check) if found.check and not found.message else found.message
        error = places.cleaned(_HITCHES[found.hitch].format(said))
    export = Export(
        path=path,
        kind="package" if found.is_package else "caches",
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
    if accuracy and accuracy.passed and variant.recipe.rewrites.is_lossy and variant.deviation:
        own = max(output.relative_error or 0.0 for output in accuracy.outputs)
        accuracy = replace(
            accuracy, traded_error=own if found.is_package else variant.deviation.error
        )
        answer = f"error {percent(accuracy.traded_error or 0.0)}"
    elif accuracy and accuracy.passed:
        answer = "outputs match"
    parts = [f"Wrote {path} ({size(found.size_bytes)})"]
    if found.first_answer_s is not None and found.median_s is not None:
        parts.append(f"a fresh process has its first answer in {seconds(found.first_answer_s)}")
        parts.append(f"then {seconds(found.median_s)} a call")
    return replace(
        export,
        summary=joined(*parts, answer),
        snippet=_loading_package(found, run)
        if found.is_package
        else _LOADING_CACHES.format(path=path, snippet=snippet),
        first_answer_s=found.first_answer_s,
        median_s=found.median_s,
        speedup=found.speedup,
        accuracy=accuracy,
    )
