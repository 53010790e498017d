"""A loss that holds a derivative does not compile as typed. The tuner traces that derivative."""

import copy

import pytest
import torch

from compile_magic.backends.config import Config
from compile_magic.fast.derivatives import can_trace_derivatives
from compile_magic.fast.inner_leaves import _DYNAMOS_CHECK
from compile_magic.runtime.deadline import OutOfTime

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not can_trace_derivatives(), reason="this torch cannot trace them"),
]
SET_UP = """
    net = nn.Sequential(nn.Linear(2, 16), nn.Tanh(), nn.Linear(16, 1)).to(device)
    x, weight = torch.rand(64, 2, device=device), 0.1

    class Forces(nn.Module):
        def __init__(self, energy):
            super().__init__()
            self.energy = energy

        def forward(self, at):
            return -torch.autograd.grad(self.energy(at).sum(), at, create_graph=True)[0]

    def penalty(critic, real, fake):
        mixed = (0.3 * real + 0.7 * fake).requires_grad_()
        slope, = torch.autograd.grad(critic(mixed).sum(), mixed, create_graph=True)
        return (slope.norm(dim=1) - 1).square().mean()

    forces, opt = Forces(net), torch.optim.SGD(net.parameters(), 0.1)
"""
UPDATE = "opt.zero_grad()\nloss.backward()\nopt.step()"
LOSSES = {
    "an equation": (
        "at = x.clone().requires_grad_()\nu = net(at)\n"
        "slope, = torch.autograd.grad(u.sum(), at, create_graph=True)\n"
        "curve, = torch.autograd.grad(slope[:, 0].sum(), at, create_graph=True)\n"
        "loss = (slope[:, 1] + u[:, 0] - weight * curve[:, 0]).square().mean()"
    ),
    "a penalty in a helper": (
        "gap = net(x).mean() - net(x.flip(1)).mean()\n"
        "loss = gap + weight * penalty(net, x, x.flip(1))"
    ),
    "inside the model": (
        "at = x.clone().requires_grad_()\nloss = (forces(at) - weight).square().mean()"
    ),
}


@pytest.mark.parametrize("kind", LOSSES)
def test_the_pasted_code_trains_as_the_cell_does_on_other_sizes_and_values(
    shell, device, search, kind
):
    shell.run(SET_UP)
    cell = f"{LOSSES[kind]}\n{UPDATE}"
    report, trials = search(cell, only=["derivatives"])
    variant, start = report.variants[0], copy.deepcopy(shell["net"].state_dict())
    assert variant.accuracy.passed, trials
    makes_leaves = hasattr(torch._dynamo.output_graph.OutputGraph, _DYNAMOS_CHECK)
    assert (variant.status == "ok") == ("penalty" not in kind or makes_leaves)
    assert all("made to require a gradient" in own.reason for own in variant.graph_breaks)
    assert "derivatives=True" in variant.snippet

    def trained(step):
        shell["net"].load_state_dict(start)
        for rows, weight in [(64, 0.1), (64, 0.7), (9, 0.7)]:
            shell.run(f"torch.manual_seed(0)\nx = torch.rand({rows}, 2, device=device)")
            shell.run(f"at, weight = x.clone().requires_grad_(), {weight}\n{step};")
        return copy.deepcopy(shell["net"].state_dict())

    want = trained(cell)
    shell.run(variant.snippet)
    torch.testing.assert_close(trained(variant.step or cell), want)
    assert not torch.equal(want["0.weight"], start["0.weight"])
    assert not torch._dynamo.config.trace_autograd_ops


def test_a_search_whose_only_hope_was_stopped_does_not_say_to_stay_eager(shell, search):
    def too_slow_for_derivatives(graph, inputs):
        raise OutOfTime if torch._dynamo.config.trace_autograd_ops else RuntimeError("It fails.")

    shell["device"] = "cpu"
    shell.run(SET_UP)
    start = Config(backend=too_slow_for_derivatives, backend_name="slow")
    report, _ = search(f"{LOSSES['an equation']}\n{UPDATE}", only=["derivatives"], start=start)
    assert report.summary.startswith("No clear winner")
    assert "derivatives traced` did not end in time: raise `--budget`" in report.tuning.summary


def test_no_eager_op_of_the_derivatives_is_listed_among_the_compiled_kernels(shell, device, search):
    shell.run(SET_UP)
    cell = f"{LOSSES['an equation']}\n{UPDATE}"
    (finding,) = shell.bench(cell, "--backend aot_eager").report.findings
    assert "--tune" in finding.suggestion
    report, _ = search(cell, "--profile", only=["derivatives"], start=Config())
    names = [kernel.name for kernel in report.variants[0].kernels]
    assert any("tanh_backward" in name for name in names)
    assert not {"aten.mm", "aten.tanh_backward"} & set(names)
    assert not report.variants[0].by_line + report.variants[0].by_module
