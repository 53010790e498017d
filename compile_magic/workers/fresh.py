"""Run a module in a new process whose compile caches are empty, as on another machine."""

from __future__ import annotations

import os
import subprocess
import sys
from pathlib import Path

from compile_magic.runtime import interrupts


class FailedAfresh(Exception):
    """Its text is the last line that the process printed."""


def run_afresh(module: str, folder: Path) -> None:
    """The module gets ``folder``, with its job and for its result, as its one argument."""
    caches = {
        "TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor"),
        "TRITON_CACHE_DIR": str(folder / "triton"),
        "TMPDIR": str(folder),  # where torch keeps its precompiled headers
    }
    imports = os.pathsep.join(map(os.path.abspath, sys.path))
    ended = interrupts.allowed(
        lambda: subprocess.run(
            [sys.executable, "-m", module, str(folder)],
            env={**os.environ, **caches, "PYTHONPATH": imports},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
        )
    )
    if ended.returncode:
        said = ended.stderr.strip().rpartition("\n")[2][:300]
        raise FailedAfresh(said or f"it ended with status {ended.returncode}")
