"""``--export PATH.onnx``: torch's exporter writes the file, and ONNX Runtime is checked on it."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from compile_magic.backends.config import Config
from compile_magic.benchmark.experiment import Experiment
from compile_magic.compiler.inductor.export import program_of
from compile_magic.compiler.tensors import distinct_bytes
from compile_magic.explain.places import without_home
from compile_magic.export import one_call, onnx_loading
from compile_magic.export.afresh import run_afresh, try_loading_lines
from compile_magic.measure.exported import MOST_ONNX_BYTES, Exported, Problem
from compile_magic.runtime.progress import RunStage, Update
from compile_magic.step.targets import Target


def _with_tensors(value: Any, path: str, change: Callable[[str, torch.Tensor], Any]) -> Any:
    """A copy in which each tensor is changed, in the order in which the loading lines meet them."""
    if isinstance(value, torch.Tensor):
        return change(path, value)
    if isinstance(value, dict):
        new = {key: _with_tensors(value[key], f"{path}.{key}", change) for key in sorted(value)}
        return {key: new[key] for key in value}
    if not isinstance(value, list | tuple):
        return value
    items = [_with_tensors(item, f"{path}.{index}", change) for index, item in enumerate(value)]
    return getattr(value, "_make", type(value))(items)


def _positional_names(own: Callable[..., Any]) -> list[str]:
    try:
        parameters = inspect.signature(getattr(own, "forward", own)).parameters.values()
    except (TypeError, ValueError):  # a built-in function has no signature
        return []
    return [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]


class _Flattened:
    """A call as ONNX sees it: named tensors in, and named tensors out."""

    def __init__(self, own: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> None:
        self._own, self._args, self._kwargs = own, args, kwargs
        self._names = _positional_names(own)
        self.inputs: dict[str, torch.Tensor] = {}
        self.outputs: list[str] = []
        self.result = ""
        """An expression that builds the call's result from the list ``outputs``."""
        self.is_plainer = False
        self._arguments(self.inputs.setdefault)

    def _arguments(self, change: Callable[[str, torch.Tensor], Any]) -> tuple[Any, Any]:
        names = [*self._names, *(f"input_{index}" for index in range(len(self._args)))]
        args = [_with_tensors(v, name, change) for v, name in zip(self._args, names, strict=False)]
        kwargs = {
            key: _with_tensors(self._kwargs[key], key, change) for key in sorted(self._kwargs)
        }
        return args, kwargs

    def __call__(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        given = dict(zip(self.inputs, tensors, strict=True))
        args, kwargs = self._arguments(lambda name, _: given[name])
        result, outputs = self._own(*args, **kwargs), dict[str, torch.Tensor]()

        def placed(path: str, tensor: torch.Tensor) -> onnx_loading.Output:
            outputs[path] = tensor
            return onnx_loading.Output(len(outputs) - 1)

        self.is_plainer = type(made := one_call.plain(result)) is not type(result)
        self.result = repr(_with_tensors(made, "output", placed))
        short = [
            path.removeprefix("output.") if isinstance(made, dict) else path for path in outputs
        ]
        self.outputs = [f"{name}.output" if name in given else name for name in short]
        return tuple(outputs.values())


def _write(
    modules: Iterable[torch.nn.Module], call: _Flattened, file: Path, *, dynamic: bool
) -> str:
    """Returns the condition on the sizes that the file serves."""
    inputs = tuple(call.inputs.values())
    program, sizes = program_of(call, list(modules), (inputs, {}), dynamic=dynamic)
    exported: Any = torch.onnx.export(
        program,
        input_names=list(call.inputs),
        output_names=call.outputs,
        dynamo=True,
        verbose=False,
    )
    for node in exported.model.graph:  # they hold the paths and lines of the user's source
        node.metadata_props.clear()
    file.write_bytes(exported.model_proto.SerializeToString())
    return sizes


def _has_cuda_provider() -> bool:
    import onnxruntime

    return "CUDAExecutionProvider" in onnxruntime.get_available_providers()


def onnx(experiment: Experiment, config: Config, folder: Path, so_far: Exported) -> Exported:
    """Export the target as it is typed, whatever ``config`` is. The file is left as ``export``."""
    prepared, file = experiment.prepared, folder / "export"
    if problem := one_call.obstacle(prepared):
        return replace(so_far, problem=problem)
    modules = one_call.modules_of(prepared)
    weights = {w for module in modules for w in (*module.parameters(), *module.buffers())}
    if sum(map(distinct_bytes, weights)) > MOST_ONNX_BYTES:
        return replace(so_far, problem=Problem.TOO_LARGE)
    on_cuda = prepared.device.type == "cuda" and _has_cuda_provider()

    def write(target: Target, own: Any, args: Any, kwargs: Any) -> tuple[Callable[..., str], bool]:
        args, kwargs = one_call.with_plain_mappings((args, kwargs))
        call = _Flattened(own, args, kwargs)
        with one_call.tracing(modules):
            sizes = _write(modules, call, file, dynamic=so_far.is_dynamic)
        torch.save((args, kwargs), folder / "inputs.pt")
        lines_for = functools.partial(
            onnx_loading.loading_lines,
            kinds=onnx_loading.kinds_of(args, kwargs),
            names=list(call.inputs),
            sizes=sizes,
            result=call.result,
            on_cuda=on_cuda,
        )
        return lines_for, call.is_plainer

    lines_for, is_plainer = one_call.at_first_call(experiment.eager.runner, write)
    experiment.progress(Update(RunStage.LOADING_EXPORT, so_far.path))
    threads = prepared.step.modes.values["threads"]
    job = functools.partial(
        try_loading_lines, lines_for(str(file)), folder, threads, prepared.accelerators
    )
    first_answer_s, median_s = run_afresh(job, folder)
    outputs = torch.load(folder / "outputs.pt", weights_only=False)
    return replace(
        so_far,
        snippet=lines_for(without_home(so_far.path)),
        is_plainer=is_plainer,
        runs_on_the_host=bool(prepared.accelerators) and not on_cuda,
        first_answer_s=first_answer_s,
        median_s=median_s,
        check=one_call.checked(experiment, outputs, is_lossy=False),
    )
