"""The kernel lab: how soon an edit has its verdict, and how often an unedited kernel is misjudged.

Each try ends in another comment, so that it is built afresh, as an edit is.
"""

from __future__ import annotations

import argparse
import collections
import statistics
import time
import uuid
from typing import Any

import torch
from IPython.core.interactiveshell import InteractiveShell

SETUP = """
import torch
from torch import nn
torch.manual_seed(0)
model = nn.Sequential(
    nn.Embedding(1000, 256), nn.Linear(256, 1024), nn.GELU(), nn.Linear(1024, 256),
    nn.LayerNorm(256),
).to(device).eval()
ids = torch.randint(0, 1000, (8 if device == "cpu" else 64, 128), device=device)
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--tries", type=int, default=100)
    options = parser.parse_args()
    shell, cells = InteractiveShell.instance(), []
    shell.set_next_input = lambda text, replace=False: cells.append(text)

    def run(cell: str) -> tuple[Any, float]:
        start = time.perf_counter()
        result = shell.run_cell(cell, store_history=True)
        result.raise_error()
        return result.result, time.perf_counter() - start

    def attempt(cell: str, comment: str) -> tuple[Any, float]:
        head, _, body = cell.partition("\n")
        report, spent_s = run(f"{head} -q -o\n{body.rstrip()}  {comment} {uuid.uuid4().hex}\n")
        if not report.variants[0].accuracy or not report.variants[0].accuracy.passed:
            raise SystemExit(f"An unedited kernel did not pass:\n{report}")
        return report.variants[0], spent_s

    shell.displayhook.write_output_prompt = lambda: None
    shell.displayhook.write_format_data = lambda *_: None
    shell.user_ns["device"] = options.device
    run(f"%load_ext compile_magic\n{SETUP}")
    report, _ = run("%%compile_bench -q -o\nwith torch.no_grad():\n    model(ids)")
    kernels = [kernel for kernel in report.variants[0].kernels if kernel.language != "extern"]
    print(f"{report.environment.device_name}, {report.environment.threads} threads")
    everything: list[float] = []
    misjudged = 0
    for number, kernel in enumerate(kernels):
        comment = "//" if kernel.language == "cpp" else "#"
        run(f"%edit_kernel {kernel.name}")
        _, first_s = attempt(cells[-1], comment)
        tries = [attempt(cells[-1], comment) for _ in range(number, options.tries, len(kernels))]
        verdicts = collections.Counter(variant.verdict for variant, _ in tries)
        times_s = [spent_s for _, spent_s in tries]
        everything += times_s
        misjudged += verdicts["faster"] + verdicts["slower"]
        if tries:
            build_s = statistics.median(variant.compile_s for variant, _ in tries)
            print(
                f"{kernel.name}: first {first_s:.1f} s, then {statistics.median(times_s):.1f} s "
                f"({build_s:.1f} s to build); {dict(verdicts)}"
            )
    print(
        f"To a verdict: median {statistics.median(everything):.1f} s, most {max(everything):.1f} s"
    )
    print(f"Called faster or slower: {misjudged} of {len(everything)}")


if __name__ == "__main__":
    main()
