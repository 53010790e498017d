"""Score ``--locate`` on the faults that have a place. Run it as ``python -m benchmarks.locate``."""

from __future__ import annotations

import itertools
import re
import sys
from collections.abc import Iterator
from typing import Any

import torch

import compile_magic
from benchmarks.corpus import faults, networks
from benchmarks.corpus.miscompiles import MISCOMPILES
from benchmarks.corpus.networks import DTYPES, NETWORKS
from benchmarks.models import arguments, build

Case = tuple[str, str, networks.Job, Any, bool, str]
"""The row, the name, the job, the backend, whether it needs gradients, and the place."""


def cases(device: str) -> Iterator[Case]:
    """Each fault in each network and kind of step, with the dtypes in turn."""
    dtypes = itertools.cycle([*DTYPES, "float32"])
    for fault, network in itertools.product(faults.FAULTS, NETWORKS):
        for step in fault.steps if fault.place else ():
            cell, dropout = (network, next(dtypes), step), 0.25 * (fault.kind == "randomness")
            job = networks.job(*cell, device, dropout=dropout, mixed=False)
            yield (
                "planted",
                " ".join([fault.name, *cell]),
                job,
                fault.backend,
                step == "training",
                fault.place,
            )
    for bug in MISCOMPILES:
        if bug.shows(device):
            yield (
                "tracker",
                f"#{bug.number}",
                (bug.function, bug.inputs(device)),
                "inductor",
                False,
                bug.place,
            )
    for layer in (0, 5, 11):
        model, ids = build("bert", device, 2, 8, hidden_size=24, intermediate_size=48)
        model.encoder.layer[layer].output.LayerNorm.eps = 2e-12
        backend = faults.of_op(torch.nn.functional.layer_norm, _shifted_norm, only_with=2e-12)
        yield (
            "12 layers",
            f"layer {layer}",
            (model, (ids,)),
            backend,
            False,
            f".{layer}.output.LayerNorm",
        )


def _shifted_norm(*args: Any) -> torch.Tensor:
    return torch.nn.functional.layer_norm(*args).roll(1, -1)


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--only", default="", help="a pattern, such as planted or tracker")
    options, rows = parser.parse_args(), {}
    for row, name, job, backend, needs_gradients, place in cases(options.device):
        if not re.search(options.only, f"{row} {name}"):
            continue
        with torch.set_grad_enabled(needs_gradients):
            quick = {"repeat": 1, "warmup": 0, "profile": False}
            fault = (
                compile_magic.bench(*job, backend=backend, locate=True, **quick).variants[0].fault
            )
        if fault is not None:  # else the check did not catch it, which its own benchmark counts
            is_there = any(place in f"{o.module}: {o.code}" for o in fault.origins)
            score = is_there, bool(fault.workaround), bool(fault.reproducer), fault.compiles
            rows.setdefault(row, []).append(score)
            print(name, *score, fault.summary, file=sys.stderr)
    for row, scores in rows.items():
        *found, compiles = zip(*scores, strict=True)
        counts = " | ".join(str(sum(column)) for column in found)
        print(f"| {row} | {len(scores)} | {counts} | {max(compiles)} |")


if __name__ == "__main__":
    main()
