"""The guard copies only what the step can change, and keeps it off a device that is short."""

import gc
import weakref

import pytest
import torch

from compile_magic.state.contents import Contents
from tests.state.twin import bench_like_a_plain_run
from tests.training.models import EAGER, INDUCTOR

FILLING = """
free, total = torch.cuda.mem_get_info()
width = 8192
layers = int({share} * total / (width * width * 4)) // 8
with torch.device("cuda"):
    model = nn.Sequential(*(nn.Linear(width * 8 if i % 2 else width, width if i % 2 else width * 8,
                                      bias=False) for i in range(layers)))
    x = torch.randn(4, width)
"""


@pytest.fixture
def _emptied(shell):
    yield
    shell.restart()
    gc.collect()
    torch.cuda.set_per_process_memory_fraction(1.0)
    torch.cuda.empty_cache()


@pytest.mark.slow
def test_inference_copies_no_large_weight(shell, monkeypatch):
    copied, save = [], Contents.save

    def noting(self, values, **options):
        copied.extend(values := list(values))
        save(self, values, **options)

    monkeypatch.setattr(Contents, "save", noting)
    shell.run("model = nn.Sequential(nn.Linear(4, 2**22), nn.ReLU()).eval()")
    shell.bench("with torch.no_grad():\n    model(torch.randn(2, 4))", EAGER)
    assert copied
    assert id(shell["model"][0].weight) not in map(id, copied)


def test_a_deleted_model_is_freed(shell):
    shell.run("model, x = nn.Linear(4, 4), torch.randn(2, 4)")
    shell.run("opt = torch.optim.Adam(model.parameters())")
    shell.bench("model(x).sum().backward()\nopt.step()")
    weight = weakref.ref(shell["model"].weight)
    shell.run("del model, opt")
    gc.collect()
    assert weight() is None


def test_no_temporary_of_the_plain_run_is_held_while_the_step_is_timed(shell):
    shell.run("""
        import weakref
        model, x, made, alive = nn.Linear(4, 9).bfloat16(), torch.ones(2, 3, 4).bfloat16(), [], []
        def loss_of(flat):
            made.append(weakref.ref(flat.untyped_storage()))
            return flat.sum()
        def looking(graph, inputs):
            alive.append(made[0]() is not None)
            return graph
    """)
    cell = "logits = model(x)\nloss = loss_of(logits.float().flatten(0, 1))\nloss.backward()"
    shell.bench(cell, "--backend looking --module model --repeat 2")
    assert shell["alive"] == [False]


@pytest.mark.slow
def test_the_peak_leaves_out_what_a_rerun_would_free(shell):
    shell.run("model, x = nn.Embedding(2, 1024), torch.zeros(2**11, dtype=torch.long)")
    cell = "with torch.no_grad():\n    y = model(x)\n    total = y.sum()"
    report = shell.bench(cell, "--tune --budget 1").report
    assert report.eager.peak_memory_bytes == pytest.approx(shell["y"].nbytes, rel=0.05)


@pytest.mark.gpu
@pytest.mark.usefixtures("_emptied")
def test_inference_on_a_model_that_fills_the_gpu_alone(shell):
    shell.run(FILLING.format(share=0.83))
    assert torch.cuda.memory_allocated() > 0.8 * shell["total"]
    ran = shell.bench("with torch.no_grad():\n    model(x)", INDUCTOR)
    assert (ran.variant.status, ran.variant.accuracy.passed) == ("ok", True), ran.variant.error


@pytest.mark.gpu
@pytest.mark.usefixtures("_emptied")
def test_training_with_no_room_for_a_copy_on_the_gpu(shell):
    shell.run("""
        model = nn.Sequential(*(nn.Linear(2048, 2048) for _ in range(16))).cuda()
        x, opt = torch.randn(4, 2048).cuda(), torch.optim.SGD(model.parameters(), foreach=False)
        def step():
            opt.zero_grad()
            model(x).square().sum().backward()
            opt.step()
            opt.zero_grad()
        step()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        step()
        limit = torch.cuda.max_memory_reserved() + 2**27  # half of what the weights take
        torch.cuda.set_per_process_memory_fraction(limit / torch.cuda.mem_get_info()[1])
    """)
    ran = shell.bench("step()", EAGER)
    assert (ran.variant.status, ran.variant.accuracy.passed) == ("ok", True), ran.variant.error


@pytest.mark.gpu
@pytest.mark.usefixtures("_emptied")
def test_copies_leave_the_gpu_when_the_step_needs_all_of_it(shell):
    shell.run("""
        model = nn.Sequential(*(nn.Linear(2048, 2048) for _ in range(16))).cuda()
        x, opt = torch.randn(4, 2048).cuda(), torch.optim.SGD(model.parameters(), foreach=False)
        def step():
            model(x).square().sum().backward()
            opt.step()
            opt.zero_grad()
            torch.empty(2**31, dtype=torch.uint8, device="cuda")
        step()
        torch.cuda.empty_cache()
        limit = torch.cuda.memory_reserved() + 2**31 + 2**27
        torch.cuda.set_per_process_memory_fraction(limit / torch.cuda.mem_get_info()[1])
    """)
    ran = shell.bench("step()", EAGER)
    assert (ran.variant.status, ran.variant.accuracy.passed) == ("ok", True), ran.variant.error


@pytest.mark.gpu
def test_a_compiled_step_that_runs_out_of_gpu_memory(shell):
    shell["device"] = "cuda"
    setup = """
        model, x = nn.Linear(4, 4).cuda(), torch.randn(2, 4).cuda()
        opt = torch.optim.Adam(model.parameters())
        def greedy(graph, inputs):
            size = torch.cuda.mem_get_info()[1]
            return lambda *args: (graph(*args), torch.empty(size, device="cuda"))[0]
    """
    cell = "model(nn.functional.dropout(x)).sum().backward()\nopt.step()"
    ran = bench_like_a_plain_run(shell, setup, cell, "--backend greedy,eager --repeat 2", then=cell)
    assert [variant.status for variant in ran.report.variants] == ["ok", "failed"]
    assert "out of memory" in ran.report.variants[1].error
