"""Try an export in a new process whose compile caches are empty, as on another machine."""

from __future__ import annotations

import statistics
import time
from pathlib import Path
from typing import Any

import torch

from compile_magic.runtime.devices import synchronizer
from compile_magic.workers.channel import Channel
from compile_magic.workers.worker import Job, run_alone

_TIMING_S, _LEAST_CALLS = 1.0, 3


def run_afresh(job: Job, folder: Path) -> Any:
    """Raises Lost."""
    caches = {
        "TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor"),
        "TRITON_CACHE_DIR": str(folder / "triton"),
        "TMPDIR": str(folder),  # where torch keeps its precompiled headers
    }
    return run_alone(job, caches)


def try_loading_lines(
    snippet: str, folder: Path, threads: int, accelerators: list[torch.device], channel: Channel
) -> tuple[float, float]:
    """A job: run the lines that load an export, and call it. Its outputs are left in ``folder``.

    Returns the time to the first answer, and that of a call.
    """
    args, kwargs = torch.load(folder / "inputs.pt", weights_only=False)
    torch.set_num_threads(threads)
    synchronize = synchronizer(accelerators)
    start_s, scope, times_s = time.perf_counter(), dict[str, Any](), list[float]()
    exec(snippet, scope)

    def answer() -> Any:
        outputs = scope["exported"](*args, **kwargs)
        synchronize()
        return outputs

    outputs = answer()
    first_answer_s = time.perf_counter() - start_s
    while len(times_s) < _LEAST_CALLS or sum(times_s) < _TIMING_S:
        start_s = time.perf_counter()
        answer()
        times_s.append(time.perf_counter() - start_s)
    torch.save(outputs, folder / "outputs.pt")
    return first_answer_s, statistics.median(times_s)
