"""What each process of a launch does: ``ranks.py FOLDER SCENARIO...``.

Each scenario's result goes to FOLDER/SCENARIO.RANK.json.
"""

import copy
import json
import multiprocessing
import os
import signal
import socket
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import compile_magic

QUICK = {"backend": "aot_eager", "repeat": 4, "profile": False}
TIMEOUT_S = 4
HANG_S = 80


class Net(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(width, width) for _ in range(3))
        self.norm = nn.BatchNorm1d(width)

    def forward(self, x):
        for layer in self.layers:
            x = layer(x).tanh()
        return self.norm(x)


def training(width=8, device="cpu", **options):
    torch.manual_seed(0)
    model = DistributedDataParallel(Net(width).to(device), **options)
    optimizer = torch.optim.AdamW(model.parameters())
    torch.manual_seed(dist.get_rank())
    x = torch.randn(4, width).to(device)

    def train_step(x):
        optimizer.zero_grad()
        (model(x) - x).square().mean().backward()
        optimizer.step()

    return model, train_step, x


def against_a_twin(settings, **options):
    """Benchmark a step, then train on, beside a twin that was never benchmarked."""
    model, train_step, x = training(**options)
    twin, twin_step, _ = training(**options)
    before = copy.deepcopy(model.state_dict())
    report = compile_magic.bench(train_step, (x,), **settings)
    untouched = all(value.equal(before[name]) for name, value in model.state_dict().items())
    for _ in range(3):
        train_step(x)
        twin_step(x)
    pairs = zip(model.state_dict().values(), twin.state_dict().values(), strict=True)
    same = all(ours.equal(theirs) for ours, theirs in pairs)
    return {"report": report.to_dict(), "untouched": untouched, "trains_like_a_twin": same}


def plain(folder):
    return against_a_twin({"backend": "aot_eager", "time": 0.3})


def buckets(folder):
    options = {"width": 600, "bucket_cap_mb": 1, "gradient_as_bucket_view": True}
    settings = {"repeat": 4, "save": folder / "buckets.json"}
    return against_a_twin(settings, **options)


def static_graph(folder):
    return against_a_twin(QUICK, static_graph=True)


def nccl(folder):
    options = {"width": 600, "bucket_cap_mb": 1, "device": "cuda"}
    return against_a_twin({"repeat": 4}, **options)


def sharded(device, dtype=None):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    torch.manual_seed(0)
    model, mesh = Net(8).to(device), init_device_mesh(device, (dist.get_world_size(),))
    model.norm = nn.LayerNorm(8, device=device)
    for part in (*model.layers, model):
        fully_shard(part, mesh=mesh, mp_policy=MixedPrecisionPolicy(dtype))
    optimizer = torch.optim.AdamW(model.parameters())
    x = torch.randn(4, 8, generator=torch.Generator().manual_seed(dist.get_rank())).to(device)

    def train_step(x):
        (model(x) - x).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    return model, train_step, x


def fsdp(folder, device="cpu", dtype=None, **settings):
    (model, train_step, x), (twin, twin_step, _) = sharded(device, dtype), sharded(device, dtype)
    with torch.no_grad():
        inference = compile_magic.bench(model, (x,), **QUICK | settings)
    report = compile_magic.bench(train_step, (x,), **QUICK | settings)
    for _ in range(3):
        train_step(x)
        twin_step(x)
    pairs = zip(model.parameters(), twin.parameters(), strict=True)
    return {
        "report": report.to_dict(),
        "inference": inference.variants[0].accuracy.passed,
        "trains_like_a_twin": all(a.to_local().equal(b.to_local()) for a, b in pairs),
    }


def fsdp_in_bfloat16(folder):
    return fsdp(
        folder, dtype=torch.bfloat16, backend=on_rank_one(lambda graph: skewed(graph, 1.002))
    )


def fsdp_wrong(folder):
    return fsdp(folder, backend=on_rank_one(lambda graph: skewed(graph, 1.01)))


def nccl_fsdp(folder):
    return fsdp(folder, "cuda", torch.bfloat16, backend="inductor", profile=True)


def skewed(graph, factor):
    return lambda *args: [value * factor for value in graph(*args)]


def module_with_train(folder):
    model, _, x = training(find_unused_parameters=True)
    report = compile_magic.bench(model, (x,), train=True, **QUICK)
    return {"report": report.to_dict()}


def on_rank_one(backend):
    return lambda graph, inputs: backend(graph) if dist.get_rank() == 1 else graph


def with_backend(backend, **settings):
    _, train_step, x = training()
    report = compile_magic.bench(train_step, (x,), **QUICK | settings | {"backend": backend})
    train_step(x)
    return {"report": report.to_dict()}


def slow_rank(folder):
    def slow(graph):
        return lambda *args: (time.sleep(0.02), graph(*args))[1]

    _, _, x = training()
    report = compile_magic.bench(Net(8).eval(), (x,), **QUICK | {"backend": on_rank_one(slow)})
    return {"report": report.to_dict()}


def wrong_rank(folder):
    return with_backend(on_rank_one(lambda graph: skewed(graph, 1.01)))


def compile_error(folder):
    def refuse(graph):
        raise ValueError("no kernel for this")

    return with_backend(on_rank_one(refuse))


def runtime_error(folder):
    def fail(*args):
        raise ValueError("a bad launch")

    return with_backend(on_rank_one(lambda graph: fail), timeout=TIMEOUT_S)


def death(folder):
    def die(*args):
        os.kill(os.getpid(), signal.SIGKILL)

    return with_backend(on_rank_one(lambda graph: die), timeout=TIMEOUT_S)


def freeze(folder):
    """Like a machine that drops off the network: its connections stay open, and say nothing."""

    def stop(*args):
        os.kill(os.getpid(), signal.SIGSTOP)

    def backend(graph, inputs):
        return stop if str(dist.get_rank()) == os.environ["LOST_RANK"] else graph

    return with_backend(backend, timeout=TIMEOUT_S)


def absent(folder):
    _, train_step, x = training()
    if dist.get_rank() == 0:
        compile_magic.bench(train_step, (x,), timeout=1, **QUICK)
    return {}


def accelerated(folder):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True, mixed_precision="bf16")
    model = Net(8)
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))

    def train_step(x):
        accelerator.backward((model(x) - x).square().mean())
        optimizer.step()
        optimizer.zero_grad()

    report = compile_magic.bench(train_step, (torch.randn(4, 8),), **QUICK)
    return {"report": report.to_dict(), "wrapper": type(model).__name__}


def main(folder, *scenarios):
    folder = Path(folder)
    if "accelerated" not in scenarios:
        dist.init_process_group("nccl" if scenarios[0].startswith("nccl") else "gloo")
    for scenario in scenarios:
        try:
            result = globals()[scenario](folder)
        except compile_magic.CompileMagicError as error:
            result = {"error": f"{type(error).__name__}: {error}"}
        (folder / f"{scenario}.{dist.get_rank()}.json").write_text(json.dumps(result))
        if scenario == "absent":
            dist.barrier()
    if not {"runtime_error", "death", "freeze"} & set(scenarios):
        dist.destroy_process_group()


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


def lose_ranks(folder):
    """No launcher here: it would end the surviving rank itself, as it cannot on another machine."""

    def as_rank(rank, scenario):
        os.environ["RANK"] = str(rank)
        main(folder, scenario)

    # Forked after this, no rank is late for the short timeouts because it is still importing.
    compile_magic.bench(torch.sin, torch.ones(2), backend="eager", repeat=1, profile=False)
    fork = multiprocessing.get_context("fork")
    for scenario, lost in ("runtime_error", 1), ("death", 1), ("freeze", 1), ("freeze", 0):
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=free_port())
        os.environ.update(WORLD_SIZE="2", LOST_RANK=str(lost))
        ranks = [fork.Process(target=as_rank, args=(rank, scenario)) for rank in (0, 1)]
        for process in ranks:
            process.start()
        ranks[1 - lost].join(HANG_S)
        for process in ranks:
            process.kill()
            process.join()


if __name__ == "__main__":
    main(*sys.argv[1:])
