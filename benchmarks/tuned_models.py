"""The suite's models under bfloat16 autocast: what the default mode gives, and what --tune adds.

Each search starts from empty caches, and ends by timing its winner and the default mode afresh.

    python -m benchmarks.tuned_models benchmarks/gpu_models.txt
"""

from __future__ import annotations

import argparse
import collections
import functools
import importlib
import itertools
import os
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any

from compile_magic.backends.choose import configs_of
from compile_magic.models.build import build
from compile_magic.models.spec import ModelSpec, Setup
from compile_magic.report.files import from_dict
from compile_magic.report.model import Report
from compile_magic.report.units import seconds
from compile_magic.running.dispatch import run_step
from compile_magic.settings import Settings
from compile_magic.suite.listing import read_list
from compile_magic.suite.tables import markdown
from compile_magic.workers.pool import run_jobs
from compile_magic.workers.worker import Lost


def search(
    spec: ModelSpec, step_kind: str, budget_s: float, caches: str, line: Any
) -> dict[str, Any]:
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = tempfile.mkdtemp(dir=caches)
    train = step_kind == "training"
    flags = {"tune": True, "train": train, "precision": "bf16", "budget": budget_s}
    settings, (step, _) = Settings.parse(flags), build(spec, Setup()).step(spec, train=train)
    return run_step(step, settings, configs_of(settings)).report.to_dict()


def speedups(report: Report) -> tuple[float | None, float]:
    """That of the default mode, if it was right; and the winner's, or 1 to stay eager."""
    default = next((v.speedup for v in report.variants if v.label == "inductor"), None)
    return default, report.variants[0].speedup if report.tuning.winner else 1.0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("models", help="a list, as for compile-magic suite")
    parser.add_argument("--budget", type=float, default=Settings().budget)
    parser.add_argument("--out", type=Path, help="a folder for the reports")
    options = parser.parse_args()
    tasks = list(itertools.product(read_list(options.models), ("inference", "training")))
    rows, found = [], collections.defaultdict(list)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as caches:
        for done in run_jobs(
            [functools.partial(search, *t, options.budget, caches) for t in tasks]
        ):
            spec, step_kind = tasks[done.index]
            if isinstance(done.result, Lost):
                print(f"{spec}, {step_kind}: {done.result}", file=sys.stderr, flush=True)
                continue
            report = from_dict(done.result)
            if options.out:
                options.out.mkdir(parents=True, exist_ok=True)
                report.save(options.out / f"{spec.name.rpartition('/')[2]}-{step_kind}.json")
            found[step_kind].append(pair := speedups(report))
            ratios = [f"{ratio:.2f}×" if ratio else "no result" for ratio in pair]
            winner = report.tuning.winner or "stay eager"
            rows.append([step_kind, str(spec), seconds(report.eager.median_s), *ratios, winner])
    print(markdown(["Step", "Model", "Eager", "Default mode", "Tuned", "Winner"], sorted(rows)))
    for step_kind, pairs in sorted(found.items()):
        for name, ratios in zip(("default mode", "tuned"), zip(*pairs, strict=True), strict=True):
            if known := list(filter(None, ratios)):
                mean = statistics.geometric_mean(known)
                print(f"{step_kind}, {name}: geometric mean {mean:.2f}× over {len(known)} models")


if __name__ == "__main__":
    importlib.import_module("benchmarks.tuned_models").main()  # a worker cannot import __main__
