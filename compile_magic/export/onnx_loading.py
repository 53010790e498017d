"""The lines that load an ONNX file. They need no torch, and refuse what it cannot serve."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

_KINDS = """\
def kinds_in(value, tensors):
    if isinstance(value, (list, tuple)):
        return [kinds_in(item, tensors) for item in value]
    if hasattr(value, "keys"):
        return {key: kinds_in(value[key], tensors) for key in sorted(value)}
    if not hasattr(value, "shape"):
        return value
    tensors.append(value)
    return f"{str(value.dtype).removeprefix('torch.')}, {value.ndim}-D"
"""
_LINES = """\
import {modules}

session = onnxruntime.InferenceSession({path}, providers={providers})

{kinds_in}
def exported(*args, **kwargs):
    kinds = kinds_in([args, kwargs], tensors := [])
    n = [size for tensor in tensors for size in tensor.shape]
    if repr(kinds) != {kinds!r} or not ({sizes}):
        raise ValueError(f"The file was not made for {{kinds}}, of sizes {{n}}. Export again.")
    of_torch = [tensor for tensor in tensors if hasattr(tensor, "detach")]
    arrays = [t.numpy(force=True) if hasattr(t, "detach") else t for t in tensors]
    outputs = session.run(None, dict(zip({names}, arrays)))
    if of_torch:
        import torch
        outputs = [torch.from_numpy(array).to(of_torch[0].device) for array in outputs]
    return {result}"""


@dataclass(frozen=True)
class Output:
    """Stands for one of the file's outputs, and is written as the loading lines name it."""

    index: int

    def __repr__(self) -> str:
        return f"outputs[{self.index}]"


def kinds_of(args: Sequence[Any], kwargs: dict[str, Any]) -> str:
    """What those lines call ``kinds``: all about some arguments but the tensors' sizes."""
    scope: dict[str, Any] = {}
    exec(_KINDS, scope)
    return repr(scope["kinds_in"]([args, kwargs], []))


def loading_lines(
    path: str, *, kinds: str, names: list[str], sizes: str, result: str, on_cuda: bool
) -> str:
    """``sizes`` is a condition on ``n``, and ``result`` an expression in ``outputs``."""
    modules = ["math"] if "math." in sizes else []
    if is_at_home := path.startswith("~"):
        modules.append("os.path")
    return _LINES.format(
        modules=", ".join([*modules, "onnxruntime"]),
        path=f"os.path.expanduser({path!r})" if is_at_home else repr(path),
        providers=[*(["CUDAExecutionProvider"] if on_cuda else []), "CPUExecutionProvider"],
        kinds_in=_KINDS,
        kinds=kinds,
        names=names,
        sizes=sizes,
        result=result,
    )
