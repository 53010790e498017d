"""How often ``compile-magic compare`` fails unchanged code, and how often a planted 20% loss."""

from __future__ import annotations

import collections
import contextlib
import io
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from models import arguments, synchronize
from verdicts import LOAD

import compile_magic
from compile_magic.cli import main as command

STRETCH = 1.25
"""Compiled code that takes this much longer has lost 20% of its speed-up."""


def inductor_stretched(by: float, device: str) -> Callable[..., Any]:
    def planted(graph: torch.fx.GraphModule, inputs: list[torch.Tensor]) -> Callable[..., Any]:
        compiled = torch._inductor.compile(graph, inputs)

        def run(*args: torch.Tensor) -> Any:
            start_s = time.perf_counter()
            result = compiled(*args)
            synchronize(device)
            end_s = start_s + by * (time.perf_counter() - start_s)
            while time.perf_counter() < end_s:
                pass
            return result

        return run

    return planted


def outcome(old: Path, new: Path) -> str:
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        command(["compare", str(old), str(new), "--json"])
    return json.loads(printed.getvalue())["outcome"]


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--runs", type=int, default=100)
    options = parser.parse_args()
    device, half = options.device, options.runs // 2
    layers = torch.nn.Linear(128, 512), torch.nn.GELU(), torch.nn.Linear(512, 128)
    model = torch.nn.Sequential(torch.nn.LayerNorm(128), *layers).eval().to(device)
    x = torch.randn(512, 128, device=device)

    def saved(path: Path, stretch: float = 1.0) -> Path:
        backend = inductor_stretched(stretch, device)
        with torch.no_grad():
            compile_magic.bench(model, (x,), backend=backend, profile=False).save(path)
        return path

    with tempfile.TemporaryDirectory() as name:
        new = Path(name, "new.json")
        quiet = [saved(Path(name, f"{index}.json")) for index in range(half + 1)]
        print("itself, quiet: ", dict(collections.Counter(map(outcome, quiet, quiet[1:]))))
        olds = (quiet[index % half] for index in range(options.runs))
        planted = collections.Counter(outcome(old, saved(new, STRETCH)) for old in olds)
        print("20% loss, quiet:", dict(planted))
        with subprocess.Popen([sys.executable, "-c", LOAD]) as load:
            try:
                loaded = collections.Counter(outcome(old, saved(new)) for old in quiet[:half])
            finally:
                load.kill()
        print("itself, loaded:", dict(loaded))


if __name__ == "__main__":
    main()
