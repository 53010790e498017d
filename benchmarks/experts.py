"""How near does the tuner's code come to an expert's, or how far is it ahead of a release's?

Each cell is tuned from empty caches. Then the cell as typed, the pasted code and its rival each
warm up in a fresh process, and are timed in turn, in plain loops.

    python -m benchmarks.experts --at-once 5
    python -m benchmarks.experts --tutorials --release FOLDER_OF_A_CHECKOUT
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import importlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks import sharing
from benchmarks.tutorials import TUTORIALS
from benchmarks.workloads import GRAPHED, VARIATIONS, WORKLOADS
from compile_magic.report.files import load
from compile_magic.report.model import Report, Variant
from compile_magic.report.units import seconds
from compile_magic.settings import Settings
from compile_magic.suite.tables import markdown
from compile_magic.workers.channel import Channel
from compile_magic.workers.pool import cores
from compile_magic.workers.worker import Lost, Worker

CELLS = WORKLOADS | VARIATIONS | TUTORIALS
WARM_UP_STEPS, LOOP_S = 10, 0.15
SIDE_BY_SIDE = {"TORCHINDUCTOR_COMPILE_THREADS": "4", "OMP_WAIT_POLICY": "PASSIVE"}
"""Or each of thirty processes would start a compiler, and spin a thread, on every core."""
TRUE_WITHIN = 0.1


@dataclass(frozen=True)
class Searcher:
    """A version of the tuner, and where its reports and caches go."""

    folder: Path
    checkout: Path
    options: argparse.Namespace
    budget_s: float

    def caches(self, name: str) -> dict[str, str]:
        return {"TORCHINDUCTOR_CACHE_DIR": str(self.folder / "caches" / name)}

    def report(self, name: str) -> Report | None:
        path = self.folder / f"{name}.json"
        return load(path) if path.exists() else None

    def search(self, name: str) -> None:
        cell, options, saved = CELLS[name], self.options, self.folder / f"{name}.json"
        self.folder.mkdir(parents=True, exist_ok=True)
        flags = {**cell.flags, "budget": self.budget_s, "save": saved, "time": options.time}
        typed = (f"--{flag.replace('_', '-')}={value}" for flag, value in flags.items() if value)
        magic = f"%%compile_bench --tune {' '.join(typed)}\n{cell.step}"
        workers = options.workers or max(cores() // options.at_once // 2, 3)
        command = [sys.executable, sharing.__file__, str(workers), cell.set_up_on(options.device)]
        path = os.pathsep.join([str(self.checkout), os.environ.get("PYTHONPATH", "")])
        env = {**os.environ, **self.caches(name), "PYTHONPATH": path}
        with saved.with_suffix(".log").open("w") as log:
            subprocess.run([*command, magic], stdout=log, stderr=log, env=env, check=False)


def search_all(due: list[tuple[Searcher, str]], at_once: int) -> None:
    with tempfile.NamedTemporaryFile() as lock, ThreadPoolExecutor(at_once) as pool:
        os.environ |= {"BENCHMARK_PID": str(os.getpid()), "BENCHMARK_LOCK": lock.name}
        searches = [pool.submit(searcher.search, name) for searcher, name in due]
        while wait(searches, timeout=1).not_done:
            sharing.wake_if_no_one_times()


def loops(code: str, step: str, channel: Channel) -> None:
    """A worker's job. It answers each request with a step's time and the memory it holds."""
    import torch

    scope = vars(sys.modules["__main__"])
    exec(code, scope)
    compiled, on_gpu = compile(step, "<step>", "exec"), scope["device"] == "cuda"

    def loop(count: int) -> float:
        start_s = time.perf_counter()
        for _ in range(count):
            exec(compiled, scope)
        if on_gpu:
            torch.cuda.synchronize()
        return (time.perf_counter() - start_s) / count

    loop(WARM_UP_STEPS if "compile" in code or "fast" in code else 2)
    found = None
    while True:
        torch.cuda.empty_cache()  # the others share the device's memory
        channel.send(found)
        channel.receive()
        loop(1)
        held_bytes = torch.cuda.memory_reserved() if on_gpu else 0
        found = loop(max(round(LOOP_S / loop(1)), 1)), held_bytes


def timed(
    sides: dict[Any, tuple[str, str, dict[str, str]]], count: int
) -> dict[Any, tuple[float, int]]:
    """For each side's code, step and environment: its median time, and the memory that it holds.

    Sides with the same code and step share one process.
    """
    first: dict[tuple[str, str], Any] = {}
    stands_for = {key: first.setdefault(side[:2], key) for key, side in sides.items()}
    rounds: dict[Any, list[Any]] = {key: [] for key in first.values()}
    with contextlib.ExitStack() as stack:
        workers = {}
        for key in rounds:
            code, step, env = sides[key]
            workers[key] = Worker(functools.partial(loops, code, step), SIDE_BY_SIDE | env)
            stack.callback(workers[key].stop)
        for number in range(count + 1):
            for key, worker in list(workers.items()):
                try:
                    if number:
                        worker.send(None)
                    rounds[key].append(worker.receive())
                except Lost as error:
                    print(f"{key}: {error}", file=sys.stderr, flush=True)
                    del workers[key], rounds[key]
                else:
                    said = seconds(rounds[key][-1][0]) if number else "warm"
                    print(*key, said, sep=", ", file=sys.stderr, flush=True)
    medians = {key: statistics.median_low(found[1:]) for key, found in rounds.items()}
    return {key: medians[own] for key, own in stands_for.items() if own in medians}


def sides_of(name: str, ours: Searcher, release: Searcher | None) -> dict[Any, Any]:
    cell, code = CELLS[name], CELLS[name].set_up_on(ours.options.device)
    sides = {(name, "typed"): (code, cell.step, {})}
    for side, searcher in (("ours", ours), ("rival", release)):
        if searcher and (report := searcher.report(name)) and report.tuning.winner:
            best = report.variants[0]
            pasted = f"{code}\n{best.snippet}", best.step or cell.step
            sides[name, side] = *pasted, searcher.caches(name)
    if cell.expert and not release:
        sides[name, "rival"] = f"{code}\n{GRAPHED}\n{cell.expert}", "step()", {}
    return sides


def holds(winner: Variant, speedup: float) -> bool:
    """Whether a loop's speed-up is near the reported one, or inside its interval."""
    low, high = winner.speedup_interval or (winner.speedup, winner.speedup)
    return abs(winner.speedup / speedup - 1) <= TRUE_WITHIN or low <= speedup <= high


def row(name: str, found: dict[Any, Any], ours: Searcher, release: Searcher | None) -> list[Any]:
    """A side with no winner stays as typed. A release is given the better of its two figures."""
    typed_s, typed_bytes = found[name, "typed"]
    own_s, own_bytes = found.get((name, "ours"), found[name, "typed"])
    rival = typed_s / found.get((name, "rival"), (typed_s,))[0]
    if release and (old := release.report(name)) and old.tuning.winner:
        rival = max(rival, old.variants[0].speedup)
    report = ours.report(name)
    winner = report.variants[0] if report and report.tuning.winner else None
    speedups = winner.speedup if winner else 1.0, typed_s / own_s, rival
    memory = f"{own_bytes / typed_bytes:.2f}×" if typed_bytes > 1e9 else ""
    label = winner.label.removeprefix("inductor, ") if winner else "stay eager"
    is_true = "" if winner is None else "yes" if holds(winner, speedups[1]) else "no"
    return [name, seconds(typed_s), *speedups, speedups[1] / rival, is_true, memory, label]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("cells", nargs="*", help=", ".join(CELLS))
    parser.add_argument("--tutorials", action="store_true", help="in place of the experts' cells")
    parser.add_argument("--release", type=Path, help="a checkout whose tuner is the rival")
    parser.add_argument("--at-once", type=int, default=1, help="searches that share the machine")
    parser.add_argument("--workers", type=int, help="for each search of ours")
    parser.add_argument("--budget", type=float, default=Settings().budget)
    parser.add_argument("--release-budget", type=float, default=Settings().budget)
    parser.add_argument("--time", type=float, help="for each search's final timing")
    parser.add_argument("--rounds", type=int, default=5, help="of the loops")
    parser.add_argument("--search-only", action="store_true", help="leave the loops for later")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--out", type=Path, help="a folder for reports. One there is used again.")
    options = parser.parse_args()
    names = options.cells or list(TUTORIALS if options.tutorials else WORKLOADS)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        folder = (options.out or Path(scratch)).resolve()
        ours = Searcher(folder / "ours", Path(__file__).parents[1], options, options.budget)
        release = options.release and Searcher(
            folder / "old", options.release.resolve(), options, options.release_budget
        )
        due = [(s, n) for n in names for s in filter(None, (ours, release)) if not s.report(n)]
        search_all(due, options.at_once)
        if options.search_only:
            return
        sides = {k: v for name in names for k, v in sides_of(name, ours, release).items()}
        found = timed(sides, options.rounds)
        rows = [row(name, found, ours, release) for name in names if (name, "typed") in found]
    means = [statistics.geometric_mean(own[column] for own in rows) for column in range(2, 6)]
    rows.append(["Geometric mean", "", *means, "", "", ""])
    rival = "The release" if release else "The expert"
    columns = [
        "Cell",
        "As typed",
        "Reported",
        "Pasted",
        rival,
        "Ratio",
        "Holds",
        "Memory",
        "Winner",
    ]
    shown = [[f"{v:.2f}×" if isinstance(v, float) else v for v in own] for own in rows]
    print(markdown(columns, shown))


if __name__ == "__main__":
    importlib.import_module("benchmarks.experts").main()  # a worker cannot import __main__
