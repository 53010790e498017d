"""Comparing configurations: TorchScript, precision, freezing, layout and repeated blocks."""

import copy

import pytest
import torch
from torch import nn

from compile_magic.backends.config import Config
from compile_magic.benchmark.method import benchmark
from compile_magic.settings import Settings
from compile_magic.step.definition import call_step
from compile_magic.tune.moves.weights import CHANNELS_LAST

QUICK = "--repeat 2 --no-profile"
MODEL = """
    model = nn.Sequential(nn.Linear(4, 4), nn.ReLU()).to(device)
    x = torch.randn(2, 4, device=device)
"""
CALL = "with torch.no_grad():\n    model(x)"


def variant_of(model, x, **config):
    settings = Settings.parse({"repeat": 2, "profile": False})
    with torch.no_grad():
        step = call_step("model", model, [x], {}, code="model(x)", names={"model": model})
        return benchmark(step, settings, [Config(**config)]).report.variants[0]


def pasted(variant, model):
    scope = {"torch": torch, "model": copy.deepcopy(model)}
    exec(variant.snippet, scope)
    return scope["model"]


def test_one_failure_loses_no_other_and_the_table_is_ranked(shell, device):
    shell.run(MODEL)
    shell.run("def broken(graph, inputs):\n    raise RuntimeError('no kernels today')")
    report = shell.bench(CALL, f"--backend broken,aot_eager,eager {QUICK}").report
    assert [variant.status for variant in report.variants] == ["ok", "ok", "failed"]
    assert report.variants[0].median_s <= report.variants[1].median_s
    assert len(report.eager.samples_s) == len(report.variants[1].samples_s) == 2


HAS_JIT = hasattr(torch.jit, "script")
needs_jit = pytest.mark.skipif(not HAS_JIT, reason="this torch has no TorchScript")


@pytest.mark.skipif(HAS_JIT, reason="this torch has TorchScript")
def test_jit_is_refused_before_the_cell_runs_where_torch_has_dropped_it(shell):
    assert "Leave jit out of --backend" in shell.refusal(
        "ran = torch.ones(1).sin()", "--backend jit"
    )
    assert "ran" not in shell.names


@needs_jit
@pytest.mark.parametrize("flags", ["", "--train"])
def test_jit_is_torchscript_itself(shell, device, flags):
    shell.run(MODEL)
    variant = shell.bench(CALL, f"--backend jit --keep fast {QUICK} {flags}").variant
    assert (variant.status, variant.accuracy.passed) == ("ok", True)
    assert variant.snippet.endswith("compiled_model = torch.jit.script(compiled_model)")
    assert "compiled_model(x)" in variant.step
    assert isinstance(shell["fast"], torch.jit.ScriptModule)
    assert type(shell["model"]) is nn.Sequential


@needs_jit
def test_jit_traces_what_it_cannot_script_and_says_so(shell):
    shell.run("def f(x, **unused):\n    return x.sin() * 2\nx = torch.randn(3)")
    ran = shell.bench("f(x)", f"--backend jit {QUICK}")
    assert ran.variant.status == "ok"
    assert "torch.jit.trace" in ran.notes
    shell.run(ran.variant.snippet)
    assert isinstance(shell["compiled_f"], torch.jit.ScriptFunction)


@needs_jit
def test_jit_says_that_it_cannot_reach_a_forward_in_place(shell):
    shell["device"] = "cpu"
    shell.run(MODEL)
    shell.run("def step(x, y):\n    (model(x) - y).sum().backward()")
    variant = shell.bench("step(x, x)", f"--backend jit {QUICK}").variant
    assert (variant.status, variant.speedup) == ("failed", None)
    assert "direct call" in variant.error


def test_precision_is_given_to_eager_too_and_then_taken_back(shell, device):
    shell.run(MODEL)
    ran = shell.bench(CALL, f"--backend aot_eager --precision bf16 {QUICK}")
    (output,) = ran.variant.accuracy.outputs
    assert (output.dtype, output.passed) == ("bfloat16", True)  # the dtype is eager's
    assert "both ran in bf16" in ran.notes
    assert not torch.is_autocast_enabled(device)
    shell.run("seen = []\nmodel[1].register_forward_hook(lambda m, i, o: seen.append(o.dtype));")
    shell.run(f"{ran.variant.snippet}\n{ran.variant.step}")
    assert shell["seen"] == [torch.bfloat16]
    torch.compiler.reset()


def test_tuning_says_what_precision_does_for_eager_alone(shell):
    shell["device"] = "cpu"
    shell.run(MODEL)
    ran = shell.bench(CALL, "--tune --budget 0.01 --precision bf16")
    assert "bf16 by itself takes eager from" in ran.notes


def test_tf32_is_for_a_gpu(shell, device):
    shell.run(MODEL)
    flags = f"--backend aot_eager --precision tf32 {QUICK}"
    if device == "cpu":
        assert "needs a CUDA GPU" in shell.refusal(CALL, flags)
    else:
        assert "with fast.in_tf32():" in shell.bench(CALL, flags).variant.step
    assert torch.get_float32_matmul_precision() == "highest"


def test_channels_last_reaches_the_compiler_and_not_the_users_weights(device):
    model, x = nn.Conv2d(3, 4, 3).to(device), torch.randn(1, 3, 5, 5, device=device)
    weight, strides = model.weight.data_ptr(), []

    def spy(graph, inputs):
        strides.extend(t.stride() for t in inputs if t.shape == (4, 3, 3, 3))
        return graph.forward

    rewrites = CHANNELS_LAST.apply(Config()).rewrites
    assert variant_of(model, x, backend=spy, rewrites=rewrites).accuracy.passed
    assert strides == [(27, 1, 9, 3)]
    assert (model.weight.data_ptr(), model.weight.is_contiguous()) == (weight, True)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def forward(self, x):
        return x + self.linear(x).tanh()


@pytest.mark.parametrize("block", [Block, lambda: nn.Sequential(nn.Linear(4, 4), nn.Tanh())])
def test_repeated_blocks_share_one_graph(block):
    model = nn.Sequential(nn.Linear(4, 4), nn.Sequential(*(block() for _ in range(10))))
    x = torch.randn(2, 4)
    variant = variant_of(model, x, backend="eager", blocks=True)
    assert (variant.status, variant.graphs, variant.accuracy.passed) == ("ok", 1, True)
    assert not any("forward" in vars(module) for module in model.modules())
    before = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    with torch.no_grad():
        assert torch.equal(pasted(variant, model)(x), model(x))
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == before + 1
    torch.compiler.reset()


@pytest.mark.slow
def test_freezing_really_freezes_and_says_what_that_costs(device):
    """As an option of torch.compile alone, it does nothing."""
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU()).eval().to(device)
    x = torch.randn(1, 3, 8, 8, device=device)
    variant = variant_of(model, x, options={"freezing": True})
    assert variant.accuracy.passed
    assert not any("rsqrt" in kernel.ops for kernel in variant.kernels)
    assert any("compiles again" in note.text for note in variant.notes)
    with torch.no_grad():
        frozen = pasted(variant, model)
        first = frozen(x)
        frozen.get_submodule("0").weight.zero_()
        assert not torch.equal(frozen(x), first)
    torch.compiler.reset()


@pytest.mark.gpu
def test_freezing_goes_with_cuda_graphs():
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU()).eval().cuda()
    x = torch.randn(1, 3, 8, 8, device="cuda")
    variant = variant_of(model, x, mode="reduce-overhead", options={"freezing": True})
    assert (variant.status, variant.accuracy.passed) == ("ok", True)
