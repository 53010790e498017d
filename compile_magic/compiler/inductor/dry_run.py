"""The launches of a wrapper that no benchmark ran, with their shapes. No kernel runs."""

from __future__ import annotations

import contextlib
from typing import Any

import torch

from compile_magic.compiler.captured import Graph, Wrapper
from compile_magic.compiler.inductor.probe import define_marked, described, loaded_globals
from compile_magic.compiler.inductor.wrapper import parse
from compile_magic.compiler.observed import Argument, Launched


def _empty(size: Any, stride: Any, dtype: Any = None, **_: Any) -> torch.Tensor:
    return torch.empty_strided(size, stride, dtype=dtype, device="meta")


def _view(tensor: torch.Tensor, size: Any, stride: Any, offset: int = 0) -> torch.Tensor:
    return _empty(size, stride, tensor.dtype)


def _on(device: str, value: Any) -> Any:
    if isinstance(value, Argument):
        return Argument(value.shape, value.strides, value.dtype, device)
    return tuple(_on(device, item) for item in value) if isinstance(value, tuple) else value


def _with_shapes(graph: Graph, wrapper: Wrapper, scope: dict[str, Any]) -> list[Launched]:
    """Run the wrapper's Python on the example inputs that it ends with, as meta tensors."""
    launches = {launch.line: launch for launch in parse(wrapper.code).launches}
    device, launched = graph.settings.get("device", "cpu"), []

    def launch(line: int, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        arguments = _on(device, described((args, tuple(kwargs.items()))))
        launched.append(Launched(graph, wrapper, launches[line], *arguments))
        gives_result = launches[line].language == "extern" and "out" not in kwargs
        return function(*args, **kwargs) if gives_result else None

    for name in list(scope):
        if name.startswith("empty_strided"):
            scope[name] = _empty
        elif name.startswith("assert_"):
            scope[name] = lambda *args, **kwargs: None
        elif name.startswith("copy_if_misaligned"):
            scope[name] = lambda tensor: tensor
    scope.update(__launch__=launch, reinterpret_tensor=_view, rand_strided=_empty)
    code = wrapper.code.replace("from torch._dynamo.testing import rand_strided", "pass")
    if "def get_args(" not in code:  # older torch makes them in the function that times the call
        code = code.replace("def benchmark_compiled_module(", "def get_args(")
        code = code.replace("fn = lambda: call(", "return (")
    define_marked(Wrapper(wrapper.path, code, "", False), scope)
    scope["call"](scope["get_args"]())
    return launched


def launches_in(graph: Graph, wrapper: Wrapper) -> list[Launched]:
    """Each launch of one call. Those that cannot be followed come without their arguments."""
    parsed, loaded = parse(wrapper.code), loaded_globals(wrapper.key)
    if loaded is not None and not parsed.is_native:
        with contextlib.suppress(Exception):  # as where a shape depends on the data
            return _with_shapes(graph, wrapper, dict(loaded))
    return [Launched(graph, wrapper, launch) for launch in parsed.launches]
