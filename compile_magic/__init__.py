"""Does torch.compile make this model faster, is the answer still right, and why?

In a notebook, ``%load_ext compile_magic``. In a script, ``compile_magic.bench(model, args)``.
Importing this package imports no torch.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell

    from compile_magic.api import bench
    from compile_magic.backends.keeping_eager import keeping_eager
    from compile_magic.errors import (
        CompileMagicError,
        RankError,
        ReportError,
        SettingsError,
        StepError,
    )
    from compile_magic.report.files import load
    from compile_magic.report.model import Report

__version__ = "0.1.0"
__all__ = [
    "CompileMagicError",
    "RankError",
    "Report",
    "ReportError",
    "SettingsError",
    "StepError",
    "bench",
    "keeping_eager",
    "load",
]

_HOMES = {
    "CompileMagicError": "errors",
    "RankError": "errors",
    "Report": "report.model",
    "ReportError": "errors",
    "SettingsError": "errors",
    "StepError": "errors",
    "bench": "api",
    "keeping_eager": "backends.keeping_eager",
    "load": "report.files",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from compile_magic.runtime.interrupts import whole_imports

    with whole_imports():
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


def load_ipython_extension(shell: InteractiveShell) -> None:
    """Add the magics, and start to record what ``torch.compile`` generates."""
    from compile_magic.magics import extension

    extension.load(shell)


def unload_ipython_extension(shell: InteractiveShell) -> None:
    """Undo ``load_ipython_extension``."""
    from compile_magic.magics import extension

    extension.unload(shell)
