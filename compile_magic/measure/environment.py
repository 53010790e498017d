"""Where a run took place."""

from __future__ import annotations

import importlib.metadata
import platform
from typing import Any

import torch

from compile_magic import __version__
from compile_magic.report.model import Environment
from compile_magic.runtime.devices import device_name


def _triton() -> str | None:
    try:
        return importlib.metadata.version("triton")
    except importlib.metadata.PackageNotFoundError:
        return None


def environment(device: torch.device, threads: int, **more: Any) -> Environment:
    return Environment(
        torch=str(torch.__version__),
        device=str(device),
        device_name=device_name(device),
        threads=threads,
        python=platform.python_version(),
        platform=f"{platform.system()} {platform.machine()}",
        compile_magic=__version__,
        triton=None if device.type == "cpu" else _triton(),
        **more,
    )
