"""A fresh process's job: load the compile caches, and benchmark the step with them."""

from __future__ import annotations

import sys
import time
from pathlib import Path

import torch


def main(folder: Path) -> None:
    start = time.perf_counter()
    torch.compiler.load_cache_artifacts((folder / "export").read_bytes())
    from compile_magic.compiler.dynamo.frames import import_compiler

    import_compiler()
    loading_s = time.perf_counter() - start
    from compile_magic.benchmark.method import benchmark

    step, settings, config = torch.load(folder / "job.pt", weights_only=False)
    (variant,) = benchmark(step, settings, [config]).measurements.variants
    torch.save((variant, loading_s), folder / "result.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
