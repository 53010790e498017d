"""What a whole run costs beyond its compiles, with a warm cache."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
import transformers
from models import arguments, synchronize
from torch._dynamo.utils import calculate_time_spent

import compile_magic


def steps(device: str) -> Iterator[tuple[str, Callable[..., Any], bool]]:
    """Each with its name, and whether it needs gradients."""
    import torchvision

    batch, length, side = (2, 32, 64) if device == "cpu" else (32, 128, 224)
    ids = torch.randint(999, (batch, length), device=device)
    bert = transformers.BertForSequenceClassification(transformers.BertConfig()).to(device)
    adam = torch.optim.AdamW(bert.parameters(), lr=1e-5)

    def bert_training() -> None:
        adam.zero_grad()
        bert(ids, labels=ids[:, 0] % 2).loss.backward()
        adam.step()

    yield "BERT-base, training", bert_training, True

    resnet, images = (
        torchvision.models.resnet18().to(device),
        torch.randn(batch, 3, side, side).to(device),
    )
    sgd = torch.optim.SGD(resnet.parameters(), lr=0.01, momentum=0.9)

    def resnet_loop() -> None:
        for _ in range(4):
            sgd.zero_grad()
            with torch.autocast(device, torch.bfloat16):
                loss = resnet(images).float().square().mean()
            loss.backward()
            sgd.step()

    yield "resnet18, a loop of 4 training steps in bfloat16", resnet_loop, True

    gpt2 = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=4)).to(device).eval()
    sampling = {"max_new_tokens": 16, "min_new_tokens": 16, "do_sample": True, "pad_token_id": 0}
    yield "4-layer GPT-2, 16 tokens", lambda: gpt2.generate(ids[:1], **sampling), False


def compiling_s() -> float:
    """By torch's own clock, so that the compiles for the check count too."""
    return calculate_time_spent()["total_wall_time"]


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--only", default="")
    options = parser.parse_args()
    for name, step, needs_gradients in steps(options.device):
        if options.only not in name:
            continue
        with torch.set_grad_enabled(needs_gradients):
            compile_magic.bench(step, repeat=1, profile=False, quiet=True)  # fills the cache
            synchronize(options.device)
            start, before_s = time.perf_counter(), compiling_s()
            report = compile_magic.bench(step, quiet=True)
            whole_s = time.perf_counter() - start
        rest_s, eager_s = whole_s - (compiling_s() - before_s), report.eager.median_s
        passed = report.variants[0].accuracy.passed
        print(
            f"| {name} | {eager_s * 1e3:.0f} ms | {whole_s:.1f} s | {rest_s:.1f} s | "
            f"{max(15, 25 * eager_s):.0f} s | {passed} |"
        )


if __name__ == "__main__":
    main()
