"""From the settings to a configuration for each variant, and from that to its runner."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from compile_magic.backends.coded import Coded
from compile_magic.backends.config import Config
from compile_magic.backends.protocol import CompiledRunner
from compile_magic.backends.torch_compile import TorchCompile
from compile_magic.backends.torchscript import TorchScript
from compile_magic.compiler.inductor.options import check_mode, checked_options
from compile_magic.errors import SettingsError, unknown
from compile_magic.report.files import writable
from compile_magic.settings import Settings
from compile_magic.settings.backends import OWN_BACKENDS, traits_of
from compile_magic.settings.values import Backend
from compile_magic.step.prepare import PreparedStep

_RETIRED = {
    "aot_cudagraphs": "--backend cudagraphs, or --mode reduce-overhead",
    **dict.fromkeys(
        ("nvfuser", "aot_nvfuser", "aot_ts_nvfuser", "nvprims_nvfuser", "ts_nvfuser"),
        "--backend inductor, which fuses kernels through Triton",
    ),
}
Lookup = Callable[[str], Any]


def _kind(backend: Backend) -> type[TorchScript | TorchCompile]:
    return TorchCompile if traits_of(backend).uses_dynamo else TorchScript


def runner_for(prepared: PreparedStep, config: Config) -> CompiledRunner:
    return (_kind(config.backend) if config.is_compiled else Coded)(prepared, config)


def _resolved(backend: Backend, lookup: Lookup | None) -> tuple[Backend, str]:
    """The backend itself, and the name to show."""
    if not isinstance(backend, str):
        return backend, getattr(backend, "__name__", type(backend).__name__)
    if backend in OWN_BACKENDS or backend in torch.compiler.list_backends(exclude_tags=()):
        return backend, backend
    found = lookup(backend) if lookup else None
    if callable(found):
        return found, backend
    if backend in _RETIRED:
        raise SettingsError(f"torch no longer has {backend!r}. Use {_RETIRED[backend]}.")
    if found is not None:
        raise SettingsError(
            f"{backend!r} is not a backend or a callable. For a name held in a variable, "
            f"type --backend ${backend}."
        )
    common = [*torch.compiler.list_backends(), "eager", "aot_eager", *OWN_BACKENDS]
    raise SettingsError(unknown("backend", backend, common))


def configs_of(settings: Settings, lookup: Lookup | None = None) -> list[Config]:
    """Each backend, and Inductor in each mode. ``lookup`` finds a user's backend by name."""
    if settings.export is not None:
        writable(settings.export)
    for mode in settings.mode:
        check_mode(mode)
    configs = []
    for given in settings.backend:
        backend, name = _resolved(given, lookup)
        inductor = backend == "inductor"
        options = checked_options(settings.option) if inductor else {}
        if callable(backend) and "inductor" not in settings.backend:
            options = dict(settings.option)  # torch.compile hands them to the user's backend
        config = Config(
            backend=backend,
            backend_name=name,
            options=options,
            dynamic=settings.dynamic,
            fullgraph=settings.fullgraph,
        )
        modes = settings.mode if inductor and settings.mode else (None,)
        configs += [_kind(backend).adapted(replace(config, mode=mode)) for mode in modes]
    unused = "--mode" if set(settings.mode) - {"default"} else None
    if settings.option and not any(config.options for config in configs):
        unused = "--option"
    if unused and "inductor" not in settings.backend:
        raise SettingsError(f"{unused} applies to Inductor alone. Add inductor to --backend.")
    return configs
