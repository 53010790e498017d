"""What the barrier adds to a timed sample, and what a run costs on a loop of 1,000 small steps."""

from __future__ import annotations

import contextlib
import os
import resource
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any, TextIO

import torch
from IPython.core.interactiveshell import InteractiveShell

from compile_magic.barrier.standing import record_of, standing
from compile_magic.compiler.dynamo.frames import import_compiler
from compile_magic.measure.statistics import compare

SETUP = """
import torch
model = torch.nn.Sequential(
    *(layer for _ in range(4) for layer in (torch.nn.Linear(32, 32), torch.nn.ReLU())),
    torch.nn.Linear(32, 10),
)
batches = [(torch.randn(16, 32), torch.randint(10, (16,))) for _ in range(1000)]
opt = torch.optim.AdamW(model.parameters())
"""
LOOP = """
for x, y in batches:
    opt.zero_grad()
    loss = torch.nn.functional.cross_entropy(model(x), y)
    loss.backward()
    opt.step()
"""
_ROUNDS, _CALLS = 60, 20


def _median_s(step: Callable[[], object], reset: Callable[[], object]) -> float:
    times_s = []
    for _ in range(_CALLS):
        reset()
        start = time.perf_counter()
        step()
        times_s.append(time.perf_counter() - start)
    return sorted(times_s)[_CALLS // 2]


@contextlib.contextmanager
def _behind_the_barrier(step: Callable[[], object]) -> Iterator[Callable[[], object]]:
    with standing(None) as barrier:
        record = record_of(barrier)
        with barrier.new_path():
            step()
        yield record.restore


def cost_in_a_sample(path: str, open_log: TextIO) -> None:
    scope: dict[str, Any] = {}
    exec(SETUP, scope)
    model, opt, (x, y) = scope["model"], scope["opt"], scope["batches"][0]

    def step() -> float:
        opt.zero_grad()
        (loss := torch.nn.functional.cross_entropy(model(x), y)).backward()
        opt.step()
        return loss.item()

    def logging_step() -> None:
        with open(path, "a") as log:
            log.write(f"{step()}\n")

    def printing_step() -> None:
        print(step(), file=open_log, flush=True)

    rows = {
        "A step with no effect, over the same with no barrier": (step, step),
        "A step that opens a log, over the same with that line deleted": (logging_step, step),
        "A step that prints to an open file, likewise": (printing_step, step),
        "The step that opens a log, over itself with no barrier": (logging_step, logging_step),
        "The step that prints, likewise": (printing_step, printing_step),
    }
    for name, (behind, bare) in rows.items():
        with_s, without_s = [], []
        for _ in range(_ROUNDS):
            with _behind_the_barrier(behind) as reset:
                with_s.append(_median_s(behind, reset))
            without_s.append(_median_s(bare, int))
        result = compare(with_s, without_s)
        low, high = result.interval or (0, 0)
        each_us = sorted(without_s)[_ROUNDS // 2] * 1e6
        print(f"| {name} | {each_us:.0f} µs | {result.speedup:.3f}× ({low:.3f}–{high:.3f}) |")


def cost_of_a_long_loop() -> None:
    shell = InteractiveShell.instance()
    for cell in ("%load_ext compile_magic", SETUP, LOOP):
        shell.run_cell(cell).raise_error()
    start = time.perf_counter()
    shell.run_cell(LOOP)
    plain_s, start = time.perf_counter() - start, time.perf_counter()
    shell.run_cell(f"report = get_ipython().run_cell_magic('compile_bench', '-q -o', {LOOP!r})")
    whole_s, report = time.perf_counter() - start, shell.user_ns["report"]
    peak_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(
        f"{report.summary}\n| {plain_s:.2f} s plain | {whole_s:.1f} s in all, of which "
        f"{report.variants[0].compile_s:.1f} s compile | {peak_mb:,.0f} MB at the peak |"
    )


if __name__ == "__main__":
    import_compiler()
    cost_of_a_long_loop()
    with tempfile.TemporaryDirectory() as name, open(os.path.join(name, "open.txt"), "w") as log:
        cost_in_a_sample(os.path.join(name, "log.txt"), log)
