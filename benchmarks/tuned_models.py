"""The suite's models under bfloat16 autocast: what the default mode gives, and what --tune adds.

Each search starts from empty caches, and ends by timing its winner and the default mode afresh.

    python benchmarks/tuned_models.py benchmarks/gpu_models.txt
"""

from __future__ import annotations

import argparse
import collections
import itertools
import os
import statistics
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path
from typing import Any

from compile_magic.backends.choose import configs_of
from compile_magic.benchmark.tune import tune
from compile_magic.models.build import build
from compile_magic.models.spec import ModelSpec, Setup
from compile_magic.report.files import from_dict
from compile_magic.report.model import Report
from compile_magic.report.units import seconds
from compile_magic.runtime.progress import Doing
from compile_magic.settings import Settings
from compile_magic.suite.listing import read_list
from compile_magic.suite.tables import markdown
from compile_magic.workers.jobs import run_jobs
from compile_magic.workers.turns import Turns


def search(turns: Turns) -> dict[str, Any]:
    model, step_kind, budget_s = turns.request
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = tempfile.mkdtemp(dir=os.environ["CACHES"])
    spec, train = ModelSpec(**model), step_kind == "training"
    flags = {"tune": True, "train": train, "precision": "bf16", "budget": budget_s}
    settings, (step, _) = Settings.parse(flags), build(spec, Setup()).step(spec, train=train)
    progress = turns.progress({Doing.TIMING})
    return tune(step, settings, configs_of(settings), progress).report.to_dict()


def speedups(report: Report) -> tuple[float | None, float]:
    """That of the default mode, if it was right; and the winner's, or 1 to stay eager."""
    default = next((v.speedup for v in report.variants if v.label == "inductor"), None)
    return default, report.variants[0].speedup if report.tuning.winner else 1.0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("models", help="a list, as for compile-magic suite")
    parser.add_argument("--budget", type=float, default=Settings().budget)
    parser.add_argument(
        "--jobs", type=int, default=1, help="each is paused, out of its budget, while another times"
    )
    parser.add_argument("--out", type=Path, help="a folder for the reports")
    options = parser.parse_args()
    tasks = itertools.product(read_list(options.models), ("inference", "training"))
    requests = [(asdict(spec), step_kind, options.budget) for spec, step_kind in tasks]
    rows, found = [], collections.defaultdict(list)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as caches:
        command, env = [sys.executable, __file__, "--work"], {"CACHES": caches}
        for done in run_jobs(command, requests, at_once=options.jobs, env=env):
            spec, step_kind = ModelSpec(**done.request[0]), done.request[1]
            paused_s = sum(end - start for start, end in done.pauses)
            said = done.error or f"done, after pauses of {paused_s:.0f} s"
            print(f"{spec}, {step_kind}: {said}", file=sys.stderr, flush=True)
            if done.error:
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
    if "--work" in sys.argv:
        own_turns = Turns()
        own_turns.finish(lambda: search(own_turns))
    else:
        main()
