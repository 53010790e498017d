"""Score the check: the faults that it catches, the right compiles that it passes, what it can see.

Run it from the repository's root, as ``python -m benchmarks.check``.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
import multiprocessing
import re
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

import compile_magic
from benchmarks.corpus import faults, libraries, networks, programs
from benchmarks.corpus.miscompiles import MISCOMPILES
from benchmarks.corpus.networks import DTYPES, NETWORKS, STEPS
from benchmarks.models import arguments

SIZES = (1e-5, 2e-5, 5e-5, 1e-4, 2e-4, 5e-4, 1e-3, 2e-3, 5e-3, 0.01, 0.02, 0.05, 0.1, 0.2)
Outcome = tuple[str, str]
"""Such as "caught" or "passed", and the check's reason."""


@dataclass(frozen=True)
class Case:
    part: str
    row: str
    name: str
    run: Callable[[], Outcome]


def checked(job: networks.Job, step: str, backend: Any = "inductor") -> Outcome:
    with torch.set_grad_enabled(step == "training"):
        report = compile_magic.bench(*job, backend=backend, repeat=1, warmup=0, profile=False)
    variant = report.variants[0]
    if variant.accuracy is None:
        return "no compile", variant.error or ""
    words = {True: "passed", False: "caught", None: "unchecked"}
    return words[variant.accuracy.passed], variant.accuracy.reason


def planted(backend: Any, cell: tuple[str, str, str], device: str, dropout: float = 0) -> Outcome:
    return checked(networks.job(*cell, device, dropout=dropout, mixed=False), cell[2], backend)


def from_the_tracker(index: int, device: str) -> Outcome:
    bug = MISCOMPILES[index]
    if not bug.shows(device):
        return "not in this torch", ""
    torch.compiler.reset()
    return checked((bug.function, bug.inputs(device)), "inference")


def of_program(name: str, dtype: str, seed: int, device: str) -> Outcome:
    program = programs.PROGRAMS[name]
    torch.manual_seed(seed)
    with torch.device(device):
        job, backend = program.make(DTYPES[dtype], seed)
    return checked(job, program.step, backend)


def right_network(cell: tuple[str, str, str], mixed: bool, device: str) -> Outcome:
    _, dtype, step = cell
    job = networks.job(*cell, device, dropout=0.1 * (step == "training"), mixed=mixed)
    with torch.autocast(device, DTYPES[dtype], enabled=mixed and step != "training"):
        return checked(job, step)


def right_model(spec: libraries.Model, dtype: str, step: str, device: str) -> Outcome:
    return checked(libraries.job(spec, dtype, step, device, pretrained=device == "cpu"), step)


def smallest(spoil: Callable[[float], Any], dtype: str, step: str, device: str) -> Outcome:
    """The least size from which the error is caught in every network."""
    seen = None
    for size in reversed(SIZES):
        outcomes = (planted(spoil(size), (name, dtype, step), device)[0] for name in NETWORKS)
        if any(outcome != "caught" for outcome in outcomes):
            break
        seen = size
    return f"{100 * seen:g}%" if seen else "none", ""


def _noisy(size: float) -> Any:
    def change(y: torch.Tensor) -> torch.Tensor:
        wave = torch.arange(y.numel(), device=y.device).view(y.shape).sin() * 2**0.5
        return (y.float() + size * y.float().std() * wave).to(y.dtype)

    return faults.of_result(change)


ERRORS = {
    "An output's scale": (lambda size: faults.of_result(lambda y: y * (1 + size)), "inference"),
    "Noise in an output": (_noisy, "inference"),
    "One gradient's scale": (
        lambda size: faults.of_gradient("weight", lambda g: g * (1 + size)),
        "training",
    ),
}


@functools.cache
def cases(device: str) -> list[Case]:
    return list(_cases(device))


def _cases(device: str) -> Iterator[Case]:
    partial, cells = functools.partial, list(itertools.product(NETWORKS, DTYPES, STEPS))
    for fault, cell in itertools.product(faults.FAULTS, cells):
        if cell[2] in fault.steps:
            run = partial(planted, fault.backend, cell, device, 0.25 * (fault.kind == "randomness"))
            yield Case("faults", fault.kind, " ".join([fault.name, *cell]), run)
    for index, bug in enumerate(MISCOMPILES):
        yield Case("faults", "tracker", f"#{bug.number}", partial(from_the_tracker, index, device))
    for (name, program), dtype in itertools.product(programs.PROGRAMS.items(), DTYPES):
        for seed in range(3) if dtype in program.dtypes else ():
            part, title = "faults" if program.is_wrong else "right", f"{name} {dtype} {seed}"
            yield Case(part, program.kind, title, partial(of_program, name, dtype, seed, device))
    for cell, mixed in itertools.product(cells, (False, True)):
        if not (mixed and cell[1] == "float32"):
            name = " ".join([*cell, *["autocast"] * mixed])
            yield Case("right", cell[2], name, partial(right_network, cell, mixed, device))
    for spec, dtype, step in itertools.product(libraries.MODELS, DTYPES, STEPS):
        # A CPU takes minutes over a large float16 backward pass.
        if (spec.generates or step != "generation") and (device, dtype, step) != _TOO_SLOW:
            run = partial(right_model, spec, dtype, step, device)
            yield Case("right", step, f"{spec.name} {dtype} {step}", run)
    for (row, (spoil, step)), dtype in itertools.product(ERRORS.items(), DTYPES):
        yield Case("smallest", f"{row}, {dtype}", "", partial(smallest, spoil, dtype, step, device))


_TOO_SLOW = ("cpu", "float16", "training")


def _run(device: str, index: int) -> tuple[int, Outcome, float]:
    start = time.perf_counter()
    # Torch 2.11's cache serves code that was compiled under bfloat16 autocast for float16 too.
    torch.compiler.config.cache_key_tag = cases(device)[index].name
    try:
        outcome = cases(device)[index].run()
    except Exception as error:
        outcome = "error", repr(error)
    return index, outcome, time.perf_counter() - start


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--only", default="", help="a pattern, such as faults, right or smallest")
    parser.add_argument("--jobs", type=int, default=1)
    options = parser.parse_args()
    known = cases(options.device)
    titles = [f"{case.part} | {case.row} | {case.name}" for case in known]
    chosen = [index for index, title in enumerate(titles) if re.search(options.only, title)]
    table: dict[tuple[str, str], collections.Counter[str]] = {}
    with contextlib.closing(multiprocessing.get_context("spawn").Pool(options.jobs)) as pool:
        results = pool.imap_unordered(functools.partial(_run, options.device), chosen)
        for index, (outcome, reason), spent_s in results:
            case = known[index]
            table.setdefault((case.part, case.row), collections.Counter())[outcome] += 1
            print(f"{outcome}: {titles[index]} ({spent_s:.0f} s) {reason:.300}", file=sys.stderr)
    for (part, row), counts in sorted(table.items()):
        print(f"| {part} | {row} | {', '.join(f'{n} {o}' for o, n in counts.most_common())} |")


if __name__ == "__main__":
    main()
