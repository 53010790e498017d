"""How good is the tuner's winner, and how long does it take to find?

For each model, one process tunes from empty caches. It then pastes the winner's code, and times
it in a plain loop against eager, the default mode and reduce-overhead. Another process, also from
empty caches, tries every candidate in turn until --limit. Times leave out the pauses in which
another process was timing.

    python benchmarks/tuner.py --jobs 6 --out results
"""

from __future__ import annotations

import argparse
import contextlib
import copy
import json
import os
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from compile_magic.measure.statistics import compare
from compile_magic.models.spec import ModelSpec, Setup
from compile_magic.report.units import seconds
from compile_magic.runtime.progress import Doing
from compile_magic.suite.tables import markdown
from compile_magic.workers.jobs import run_jobs
from compile_magic.workers.turns import Turns

if TYPE_CHECKING:  # torch is imported only once a worker has chosen its cache
    from compile_magic.models.build import Built
    from compile_magic.runtime.progress import Progress

Data = dict[str, Any]

MODELS = ["torchvision:resnet18", "hf:google-bert/bert-base-uncased", "timm:resnext101_32x8d"]
ROUNDS = 30
SAMPLE_S = 0.01


def plain_loop(
    models: dict[str, Callable[..., object]], args: tuple[Any, ...], kwargs: Data, turns: Turns
) -> dict[str, list[float]]:
    """Seconds a call for each model, interleaved, with nothing of the tuner's own timing."""
    import torch

    def sample(model: Callable[..., object], calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            model(*args, **kwargs)
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        return (time.perf_counter() - start) / calls

    turns.take()
    calls = {
        name: max(1, round(SAMPLE_S / min(sample(model, 1) for _ in range(3))))
        for name, model in models.items()
    }
    times_s = {name: [] for name in models}
    for _ in range(ROUNDS):
        for name in random.sample(list(models), len(models)):
            times_s[name].append(sample(models[name], calls[name]))
    turns.give_back()
    return times_s


def tuned(request: Data, built: Built, spec: ModelSpec, turns: Turns, progress: Progress) -> Data:
    import torch

    from compile_magic.backends.choose import configs_of
    from compile_magic.benchmark.tune import tune
    from compile_magic.settings import Settings

    step, shape = built.step(spec, train=False)
    settings = Settings.parse({"tune": True, "budget": request["budget"]})
    start_s = time.monotonic()
    report = tune(step, settings, configs_of(settings), progress).report
    span_s = start_s, time.monotonic()

    snippets = {"eager": "", "default": "model = torch.compile(model)"}
    if report.environment.device != "cpu":
        snippets["reduce-overhead"] = 'model = torch.compile(model, mode="reduce-overhead")'
    # The winner's goes last, since it may turn freezing on for the whole process.
    snippets["winner"] = report.variants[0].snippet if report.tuning.winner else ""
    args, kwargs = built.inputs(spec, train=False)
    models = {}
    for name, snippet in snippets.items():
        scope = {"torch": torch, "model": copy.deepcopy(built.model)}
        exec(snippet, scope)
        models[name] = scope["model"]
        with torch.no_grad():
            for _ in range(4):
                models[name](*args, **kwargs)
    with torch.no_grad():
        times_s = plain_loop(models, args, kwargs, turns)
    return {
        "span_s": span_s,
        "input": shape,
        "environment": asdict(report.environment),
        "tuning": asdict(report.tuning),
        "reported_speedup": report.variants[0].speedup if report.tuning.winner else 1.0,
        "snippet": snippets["winner"],
        "median_s": {name: statistics.median(own) for name, own in times_s.items()},
        "against": {name: asdict(compare(own, times_s["winner"])) for name, own in times_s.items()},
    }


def every(request: Data, built: Built, spec: ModelSpec, turns: Turns, progress: Progress) -> Data:
    """Each candidate gets only the tuner's short timing, which favours this side."""
    from compile_magic.backends.config import Config
    from compile_magic.benchmark.experiment import experiment_on
    from compile_magic.benchmark.moves import MOVES, every_candidate
    from compile_magic.benchmark.tune import SHORT_TIMING_S
    from compile_magic.runtime.deadline import OutOfTime, deadline
    from compile_magic.settings import Settings

    step, settings, speedups = built.step(spec, train=False)[0], Settings(), {}
    start_s = time.monotonic()
    with experiment_on(step, settings, progress) as experiment, contextlib.suppress(OutOfTime):
        moves = [move for move in MOVES if not move.obstacle(experiment.prepared, settings)]
        candidates = every_candidate(Config(), moves)
        for config in candidates:
            with deadline(max(start_s + request["limit"] - time.monotonic(), 0)):
                variant = experiment.compile(config)
                experiment.check([variant], most_steps=1)
            experiment.time([variant], budget_s=SHORT_TIMING_S)
            measured = variant.measured
            eager_s = experiment.eager.measured.samples.median_s
            speedups[config.label] = eager_s / measured.guess_s if measured.matches else None
            experiment.drop(variant)
    return {
        "span_s": (start_s, time.monotonic()),
        "candidates": len(candidates),
        "speedups": speedups,
    }


def work() -> None:
    turns = Turns()
    request = turns.request
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = request["cache"]
    os.environ["TRITON_CACHE_DIR"] = os.path.join(request["cache"], "triton")
    import torch

    from compile_magic.models.build import build, device_of

    spec = ModelSpec.parse(request["model"]).sized(**request["sizes"])
    built = build(spec, Setup(device=request["device"]))
    # Starting the compiler costs both sides the same, so it is in neither's time.
    torch.compile(lambda x: x.sin() + 1)(torch.ones(8, device=device_of(request["device"])))
    side = {"tuned": tuned, "every": every}[request["side"]]
    progress = turns.progress({Doing.TIMING, Doing.PROFILING})
    turns.finish(lambda: side(request, built, spec, turns, progress))


def ratio(comparison: Data) -> str:
    low, high = comparison["interval"]
    return f"{comparison['speedup']:.2f}× ({low:.2f}–{high:.2f})"


def speed_table(results: Data) -> str:
    names = [name for name in next(iter(results.values()))["against"] if name != "winner"]
    rows = [
        [
            model,
            own["input"],
            own["tuning"]["winner"] or "stay eager",
            seconds(own["median_s"]["winner"]),
            f"{own['reported_speedup']:.2f}×",
            *(ratio(own["against"][name]) for name in names),
        ]
        for model, own in results.items()
    ]
    means = [
        statistics.geometric_mean(own["against"][name]["speedup"] for own in results.values())
        for name in names
    ]
    rows.append(["Geometric mean", "", "", "", "", *(f"{mean:.2f}×" for mean in means)])
    columns = ["Model", "Input", "Winner", "Pasted", "Reported", *(f"Against {n}" for n in names)]
    return markdown(columns, rows)


def effort_table(results: Data, others: Data) -> str:
    rows = []
    for model in filter(others.__contains__, results):
        own, other = results[model], others[model]
        whole = len(other["speedups"]) == other["candidates"]
        tried = sum(trial["outcome"] != "skipped" for trial in own["tuning"]["trials"])
        best = max(filter(None, other["speedups"].values()), default=None)
        rows.append(
            [
                model,
                f"{tried} in {own['active_s']:.0f} s",
                f"{len(other['speedups'])} of {other['candidates']} in {other['active_s']:.0f} s",
                f"{'' if whole else 'under '}{own['active_s'] / other['active_s']:.2f}",
                f"{best:.2f}×" if best else "",
            ]
        )
    columns = ["Model", "Tuner", "Every candidate", "Ratio of times", "Its best against eager"]
    return markdown(columns, rows)


def as_text(results: Data) -> str:
    parts = list(results["errors"])
    if results["tuned"]:
        place = next(iter(results["tuned"].values()))["environment"]
        parts += [
            f"{place['device_name']}, {place['threads']} threads, torch {place['torch']}",
            speed_table(results["tuned"]),
            effort_table(results["tuned"], results["every"]),
        ]
    return "\n\n".join(parts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--device")
    parser.add_argument("--batch-size", default=1)
    parser.add_argument("--image-size", default=64)
    parser.add_argument("--seq-len", default=12)
    parser.add_argument("--budget", type=float, default=180, help="seconds for the tuner")
    parser.add_argument("--limit", type=float, default=1e6, help="seconds for every candidate")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--out", type=Path, help="a folder for tuner.md and tuner.json")
    options = parser.parse_args()
    sizes = {name: getattr(options, name) for name in ("batch_size", "image_size", "seq_len")}
    common = {name: getattr(options, name) for name in ("device", "budget", "limit")}
    results = {"tuned": {}, "every": {}, "errors": []}
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as caches:
        requests = [
            common | {"side": side, "model": model, "sizes": sizes, "cache": f"{caches}/{side}{i}"}
            for side in ("tuned", "every")
            for i, model in enumerate(options.models)
        ]
        command = [sys.executable, __file__, "--worker"]
        with contextlib.closing(run_jobs(command, requests, at_once=options.jobs)) as finished:
            for done in finished:
                side, model = done.request["side"], done.request["model"]
                if done.error:
                    results["errors"].append(f"{model}, {side}: {done.error}")
                else:
                    active_s = done.active_s(*done.result.pop("span_s"))
                    results[side][model] = done.result | {"active_s": active_s}
                print(f"{model}, {side}: {done.error or 'done'}", file=sys.stderr, flush=True)
                if options.out:
                    options.out.mkdir(parents=True, exist_ok=True)
                    (options.out / "tuner.json").write_text(json.dumps(results, indent=1))
                    (options.out / "tuner.md").write_text(as_text(results) + "\n", "utf-8")
    print(as_text(results))


if __name__ == "__main__":
    work() if sys.argv[1:] == ["--worker"] else main()
