"""What do the laws of ``fast`` cost? Its code against bare torch with the same switches.

Each cell is made twice in one process, and the two are timed in turns, in a plain loop.

    python -m benchmarks.laws --jobs 8
"""

from __future__ import annotations

import functools
import importlib
import re
import statistics
import sys
import time
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch._inductor.config

from benchmarks.models import arguments
from benchmarks.workloads import IMAGES, LLAMA_TRAIN, WORKLOADS, Workload
from compile_magic.report.units import seconds
from compile_magic.suite.tables import markdown
from compile_magic.workers.channel import Channel
from compile_magic.workers.pool import run_jobs
from compile_magic.workers.worker import Lost

ROUNDS = 12
GRAPHS = 'mode="reduce-overhead"'
AUTOCAST = "with torch.no_grad(), torch.autocast(device, torch.bfloat16):\n    answer = model(x)"
FUSED = "opt = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)"
LOSS = """
def forward_and_loss(model, x):
    logits = model(x, use_cache=False).logits
    return torch.nn.functional.cross_entropy(logits.float().flatten(0, 1), x.flatten())
"""


@dataclass(frozen=True)
class Pair:
    cell: Workload
    bare: str
    ours: str
    freezes: bool = False


def frozen(model: str, inputs: str) -> Pair:
    library = model.partition(".")[0]
    return Pair(
        Workload(f"import {library}\nmodel = {model}.eval().to(device)\n{inputs}\n", AUTOCAST),
        f"model = torch.compile(model, {GRAPHS})",
        f"fast.compile_frozen(model, {GRAPHS})",
        True,
    )


def trained(cell: Workload, target: str) -> Pair:
    bare = f"{target} = torch.compile({target}, {GRAPHS})\n{FUSED}"
    return Pair(
        cell, bare, f"{target} = fast.compile({target}, {GRAPHS})\nfast.fuse_optimizer(opt)"
    )


TOKENS = "x = torch.randint(2000, 9000, (8, 128), device=device)"
PAIRS = {
    "resnet18, frozen": frozen('timm.create_model("resnet18")', IMAGES.format(64)),
    "resnet50, frozen": frozen('timm.create_model("resnet50")', IMAGES.format(32)),
    "BERT-base, frozen": frozen("transformers.BertModel(transformers.BertConfig())", TOKENS),
    "6-layer GPT-2, frozen": frozen(
        "transformers.GPT2Model(transformers.GPT2Config(n_layer=6, use_cache=False))", TOKENS
    ),
    "ViT-B, frozen": frozen('timm.create_model("vit_base_patch16_224")', IMAGES.format(64)),
    "BERT-base, training": trained(WORKLOADS["bert-train"], "model"),
    "4-layer Llama, training": trained(
        replace(
            LLAMA_TRAIN,
            setup=LLAMA_TRAIN.setup + LOSS,
            step=re.sub(
                r"logits = .*\n.*", "answer = forward_and_loss(model, x)", LLAMA_TRAIN.step
            ),
        ),
        "forward_and_loss",
    ),
    "Llama 1B, generate": Pair(
        WORKLOADS["llama-generate"],
        'model.generation_config.cache_implementation = "static"',  # it then compiles itself
        "fast.compile(fast.decode_loop(model))",
    ),
}


def timed(name: str, device: str, channel: Channel) -> tuple[float, float]:
    """The bare code's time, and ours over that."""
    pair, scopes = PAIRS[name], [{}, {}]
    step = compile(pair.cell.step, "<step>", "exec")

    def run(scope: dict[str, Any], calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            exec(step, scope)
        torch.get_device_module(device).synchronize()
        return (time.perf_counter() - start) / calls

    for scope, code in zip(scopes, (pair.bare, pair.ours), strict=True):
        exec(f"from compile_magic import fast\n{pair.cell.set_up_on(device)}\n{code}", scope)
        with torch._inductor.config.patch(freezing=pair.freezes and code is pair.bare):
            run(scope, 4)
    with channel.alone():
        calls = max(1, round(0.1 / run(scopes[0], 2)))
        rounds = [[run(scope, calls) for scope in scopes] for _ in range(ROUNDS)]
    return statistics.median(r[0] for r in rounds), statistics.median(b / a for a, b in rounds)


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--only", default="", help="a pattern, such as frozen")
    parser.add_argument("--jobs", type=int, default=1)
    options, rows = parser.parse_args(), []
    names = [name for name in PAIRS if re.search(options.only, name)]
    jobs = [functools.partial(timed, name, options.device) for name in names]
    for done in run_jobs(jobs, at_once=options.jobs):
        if not isinstance(done.result, Lost):
            rows.append([names[done.index], seconds(done.result[0]), f"{done.result[1]:.2f}×"])
        print(names[done.index], done.result, file=sys.stderr, flush=True)
    print(markdown(["Step", "Bare torch", "Our time over that"], sorted(rows)))


if __name__ == "__main__":
    importlib.import_module("benchmarks.laws").main()  # a worker cannot import __main__
