"""What does the tuner's code give once it is pasted?

One process tunes a cell from empty caches. A fresh one makes the model twice, pastes the code on
one, and times both in a plain loop, in turns. It also measures the error on other inputs, and
where there is one, the speed of what an expert would write by hand.

    python -m benchmarks.tuner --device cpu
    python -m benchmarks.tuner --device cpu pinn t5-generate
"""

from __future__ import annotations

import argparse
import functools
import importlib
import math
import os
import statistics
import subprocess
import sys
import tempfile
import textwrap
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from benchmarks.workloads import IMAGES
from compile_magic.report.files import load
from compile_magic.report.units import percent, seconds, size
from compile_magic.suite.tables import markdown
from compile_magic.workers.pool import run_jobs
from compile_magic.workers.worker import Lost

ROUNDS = 12
UNSEEN_INPUTS = 8


@dataclass(frozen=True)
class Case:
    model: str
    inputs: str
    step: str
    """It leaves its answer in ``answer``."""
    flags: dict[str, str] = field(default_factory=dict)
    by_hand: str | None = None
    """What an expert would run once. It defines ``step``, or else the cell's own step is used."""


FORWARD = "with torch.no_grad():\n    answer = model(x)"
CONVOLUTIONS = Case(
    """nn, widths = torch.nn, (3, 32, 64, 128)
stages = [
    (nn.Conv2d(n, m, 3, padding=1, bias=False), nn.BatchNorm2d(m), nn.ReLU(), nn.MaxPool2d(2))
    for n, m in zip(widths, widths[1:])
]
model = nn.Sequential(*sum(stages, ()), nn.Flatten(), nn.Linear(2048, 10)).to(device)
opt = torch.optim.SGD(model.parameters(), 1e-4, momentum=0.9)""",
    "x, y = torch.randn(64, 3, 32, 32, device=device), torch.randint(10, (64,), device=device)",
    """opt.zero_grad()
answer = torch.nn.functional.cross_entropy(model(x), y)
answer.backward()
opt.step()""",
    by_hand="model.to(memory_format=torch.channels_last)\n"
    "x = x.to(memory_format=torch.channels_last)",
)
PINN_LOSS = """u = model(at)
(slope,) = torch.autograd.grad(u.sum(), at, create_graph=True)
(curve,) = torch.autograd.grad(slope[:, 0].sum(), at, create_graph=True)
answer = (slope[:, 1] + u[:, 0] * slope[:, 0] - 0.01 * curve[:, 0]).square().mean()"""
PINN = Case(
    """nn, widths = torch.nn, (2, 64, 64, 64)
hidden = [(nn.Linear(n, m), nn.Tanh()) for n, m in zip(widths, widths[1:])]
model = nn.Sequential(*sum(hidden, ()), nn.Linear(64, 1)).to(device)
opt = torch.optim.Adam(model.parameters(), 1e-5)""",
    "at = torch.rand(4096, 2, device=device, requires_grad=True)",
    f"{PINN_LOSS}\nopt.zero_grad()\nanswer.backward()\nopt.step()",
    by_hand=f"""from torch.fx.experimental.proxy_tensor import make_fx
network, weights = model, dict(model.named_parameters())
def loss_and_gradients(weights, at):
    model = lambda at: torch.func.functional_call(network, weights, at)
{textwrap.indent(PINN_LOSS, "    ")}
    return answer, torch.autograd.grad(answer, list(weights.values()))
traced = torch.compile(make_fx(loss_and_gradients)(weights, at))
@torch.no_grad()
def step():
    for weight, gradient in zip(weights.values(), traced(weights, at)[1]):
        weight.grad = gradient
    opt.step()""",
)
PENALTY = Case(
    """nn, widths = torch.nn, (256, 256, 128)
hidden = [(nn.Linear(n, m), nn.LeakyReLU(0.2)) for n, m in zip(widths, widths[1:])]
model = nn.Sequential(*sum(hidden, ()), nn.Linear(128, 1)).to(device)
opt = torch.optim.Adam(model.parameters(), 1e-5)
def penalty(real, fake, share):
    mixed = (share * real + (1 - share) * fake).requires_grad_()
    (slope,) = torch.autograd.grad(model(mixed).sum(), mixed, create_graph=True)
    return (slope.norm(dim=1) - 1).square().mean()""",
    "(real, fake), share = torch.randn(2, 64, 256).to(device), torch.rand(64, 1).to(device)",
    """opt.zero_grad()
answer = model(fake).mean() - model(real).mean() + 10 * penalty(real, fake, share)
answer.backward()
opt.step()""",
)
CASES = {
    "convolutions-train": CONVOLUTIONS,
    "pinn": PINN,
    "gradient-penalty": PENALTY,
    "t5-generate": Case(
        'name = "google-t5/t5-small"\n'
        "model = transformers.AutoModelForSeq2SeqLM.from_pretrained(name).to(device)",
        "x = torch.randint(3, 9000, (1, 24), device=device)",
        "answer = model.generate(x, max_new_tokens=32, min_new_tokens=32, do_sample=False)",
        {"max_error": "1%"},
        by_hand="model.bfloat16()",
    ),
    "resnet50": Case(
        'model = timm.create_model("resnet50.a1_in1k", pretrained=True).eval().to(device)',
        IMAGES.format(1),
        FORWARD,
        {"max_error": "2%"},
    ),
    "bert": Case(
        'name = "google-bert/bert-base-uncased"\n'
        "model = transformers.AutoModel.from_pretrained(name).to(device)",
        "x = torch.randint(2000, 9000, (1, 64), device=device)",
        FORWARD + ".last_hidden_state",
        {"max_error": "2%"},
    ),
}


def setup(case: Case, device: str) -> str:
    imports = ", ".join(["torch", *(n for n in ("timm", "transformers") if n in case.model)])
    start = f"import {imports}\ndevice = {device!r}\ntorch.manual_seed(0)"
    return f"{start}\n{case.model}\n{case.inputs}"


def off_the_top(typed: dict[str, Any], tokens: torch.Tensor) -> float:
    """The share of new tokens that one eager pass over the same text does not rank first.

    Random weights give near ties, and after the first that falls the other way all tokens differ.
    """
    model, x = typed["model"], typed["x"]
    has_encoder = model.config.is_encoder_decoder
    given = 1 if has_encoder else x.shape[1]
    with torch.no_grad():
        result = model(x, decoder_input_ids=tokens) if has_encoder else model(tokens)
    result.logits[..., model.generation_config.eos_token_id] = -math.inf  # as min_new_tokens does
    best = result.logits.argmax(-1)
    return float((best[:, given - 1 : -1] != tokens[:, given:]).float().mean())


def tune(case: Case, device: str, saved: Path) -> dict[str, Any]:
    source, script = f"{setup(case, device)}\n{case.step}\n", saved.with_suffix(".py")
    script.write_text(source, "utf-8")
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in case.flags.items()]
    command = [sys.executable, "-m", "compile_magic", "bench", script, "--tune", "--save", saved]
    subprocess.run([*command, *flags], stdout=subprocess.DEVNULL, check=False)
    return {}


def paste(case: Case, device: str, saved: Path) -> dict[str, Any]:
    report = load(saved)
    winner = report.variants[0] if report.tuning.winner else None
    snippets = ["", winner.snippet if winner else "", *filter(None, [case.by_hand])]
    scopes: list[dict[str, Any]] = [{} for _ in snippets]
    for snippet, scope in zip(snippets, scopes, strict=True):
        exec(setup(case, device), scope)
        exec(snippet, scope)
    typed, pasted, *_ = scopes
    tuned = (winner and winner.step) or case.step
    by_hand = "step()" if "step" in scopes[-1] else case.step
    steps = [compile(text, "<step>", "exec") for text in (case.step, tuned, by_hand)]

    def run(side: int, calls: int = 1) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            exec(steps[side], scopes[side])
        if device != "cpu":
            torch.accelerator.synchronize()
        return (time.perf_counter() - start) / calls

    errors = []
    for seed in range(1, UNSEEN_INPUTS + 1):
        for side, scope in enumerate((typed, pasted)):
            torch.manual_seed(seed)
            exec(case.inputs, scope)
            run(side)
        want, got = typed["answer"].detach(), pasted["answer"].detach()
        assert got.dtype == want.dtype
        if want.is_floating_point():
            errors.append(float((got - want).norm() / want.norm()))
        else:
            errors.append([off_the_top(typed, tokens) for tokens in (got, want)])
    sides = range(len(scopes))
    calls = [max(1, round(0.1 / min(run(side) for _ in range(3)))) for side in sides]
    rounds = [[run(side, calls[side]) for side in sides] for _ in range(ROUNDS)]
    return {
        "typed_s": statistics.median(times_s[0] for times_s in rounds),
        "speedups": [statistics.median(own[0] / own[side] for own in rounds) for side in sides],
        "error": max(errors) if want.is_floating_point() else torch.tensor(errors).mean(0).tolist(),
    }


def work(
    stage: Any, name: str, device: str, folder: Path, caches: str, line: Any
) -> dict[str, Any]:
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(Path(caches, name))
    return stage(CASES[name], device, folder / f"{name}.json")


def row(name: str, loop: dict[str, Any], folder: Path) -> list[str]:
    report = load(folder / f"{name}.json")
    winner = report.variants[0] if report.tuning.winner else None
    error, tried = loop["error"], sum(t.outcome != "skipped" for t in report.tuning.trials)
    peaks = (side.peak_memory_bytes for side in (report.eager, winner or report.eager))
    return [
        name,
        winner.label if winner else "stay eager",
        seconds(loop["typed_s"]),
        f"{winner.speedup:.2f}×" if winner else "",
        f"{loop['speedups'][1]:.2f}×",
        "".join(f"{speedup:.2f}×" for speedup in loop["speedups"][2:]),
        percent(error) if isinstance(error, float) else "{:.1%} (eager {:.1%})".format(*error),
        " to ".join(map(size, peaks)),
        f"{tried} in {report.tuning.spent_s:.0f} s",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("cases", nargs="*", default=["resnet50", "bert"], help=", ".join(CASES))
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--out", type=Path, help="a folder for each cell and its report")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        (folder := options.out or Path(scratch)).mkdir(parents=True, exist_ok=True)

        def each(stage: Any, names: list[str]) -> Iterator[tuple[str, Any]]:
            given = options.device, folder, scratch
            for done in run_jobs([functools.partial(work, stage, name, *given) for name in names]):
                if isinstance(done.result, Lost):
                    print(f"{names[done.index]}: {done.result}", file=sys.stderr, flush=True)
                else:
                    yield names[done.index], done.result

        loops = dict(each(paste, [name for name, _ in each(tune, options.cases)]))
        rows = [row(name, loops[name], folder) for name in options.cases if name in loops]
    columns = ["Cell", "Winner", "As typed", "Reported", "Pasted", "By hand", "Largest error"]
    print(markdown([*columns, "Peak", "Trials"], rows))


if __name__ == "__main__":
    importlib.import_module("benchmarks.tuner").main()  # a worker cannot import __main__
