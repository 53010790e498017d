"""A fresh process's job: load a package with torch alone, call it, and time it."""

from __future__ import annotations

import statistics
import sys
import time
from pathlib import Path
from typing import Any

import torch

from compile_magic.compiler.inductor.export import load_package

_TIMING_S = 1.0
_LEAST_CALLS = 3


def main(folder: Path) -> None:
    job: Any = torch.load(folder / "job.pt", weights_only=False)
    args, kwargs = job["inputs"]
    torch.set_num_threads(job["threads"])
    torch.set_float32_matmul_precision(job["matmul_precision"] or "highest")
    wait: Any = torch.accelerator.synchronize if job["on_accelerator"] else lambda: None
    start = time.perf_counter()
    package = load_package(job["path"])
    outputs = package(*args, **kwargs)
    wait()
    first_answer_s = time.perf_counter() - start
    times_s: list[float] = []
    end = time.perf_counter() + _TIMING_S
    while len(times_s) < _LEAST_CALLS or time.perf_counter() < end:
        start = time.perf_counter()
        package(*args, **kwargs)
        wait()
        times_s.append(time.perf_counter() - start)
    torch.save((outputs, first_answer_s, statistics.median(times_s)), folder / "result.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
