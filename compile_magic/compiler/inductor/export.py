"""Write a function as an AOTInductor package, and gather the caches that a compile fills."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_map

_NOT_IN_A_PACKAGE = ("triton.cudagraphs", "cpp_wrapper")


def _as_module(
    function: Callable[..., Any], modules: Sequence[torch.nn.Module], names: Sequence[str]
) -> torch.nn.Module:
    """With named parameters: older torch cannot match dynamic shapes to ``**kwargs``."""

    def forward(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    vars(forward)["__signature__"] = inspect.Signature([inspect.Parameter(n, kind) for n in names])
    holder = torch.nn.Module()
    holder.parts = torch.nn.ModuleList(modules)
    vars(holder)["forward"] = forward
    return holder


def _varying(value: Any) -> Any:
    is_tensor = isinstance(value, torch.Tensor)
    return dict.fromkeys(range(value.dim()), torch.export.Dim.AUTO) if is_tensor else None


def write_package(
    function: Callable[..., Any],
    modules: Sequence[torch.nn.Module],
    inputs: tuple[tuple[Any, ...], dict[str, Any]],
    path: str,
    options: Mapping[str, Any],
    *,
    dynamic: bool,
) -> None:
    """``modules`` hold the function's weights."""
    from torch._inductor import aoti_compile_and_package

    named = {f"input_{index}": value for index, value in enumerate(inputs[0])} | inputs[1]
    shapes = tree_map(_varying, named) if dynamic else None
    module = _as_module(function, modules, list(named))
    program = torch.export.export(module, *inputs, dynamic_shapes=shapes, strict=False)
    configs = {name: value for name, value in options.items() if name not in _NOT_IN_A_PACKAGE}
    # Torch writes into this option's dict, which would change every later cache key.
    configs.setdefault("aot_inductor.metadata", {})
    aoti_compile_and_package(program, package_path=path, inductor_configs=configs)


def load_package(path: str) -> Callable[..., Any]:
    """As the lines in the report do. Torch would first test the CPU with the C++ compiler."""
    from torch._inductor import aoti_load_package, config

    with config.patch({"cpp.vec_isa_ok": True}):
        return aoti_load_package(path)


@contextlib.contextmanager
def own_caches() -> Iterator[None]:
    """In the block, ``save_cache_artifacts`` gives only what the block compiled."""
    from torch.compiler._cache import CacheArtifactManager

    with CacheArtifactManager.with_fresh_cache():
        yield


def depends_on_data(error: BaseException) -> bool:
    """Whether an export failed because Python needs a tensor's value."""
    return type(error).__name__ in ("GuardOnDataDependentSymNode", "DataDependentOutputException")
