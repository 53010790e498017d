"""Each kernel's time, lines and fusion belong to the ops that the user wrote."""

import pytest

from tests.training.models import INDUCTOR

pytestmark = pytest.mark.slow


def test_the_ops_that_a_pattern_adds_are_not_counted_as_eagers(shell):
    shell.run("scores = torch.randn(4, 32, 32)")
    (kernel,) = shell.bench("(scores * 0.25).softmax(-1)", INDUCTOR).variant.kernels
    assert kernel.fusion.eager_ops == ["mul", "_softmax"]


def test_a_frozen_convolution_keeps_its_time_from_its_activation(shell):
    shell.run("net, x = nn.Sequential(nn.Conv2d(8, 32, 3), nn.GELU()), torch.randn(4, 8, 32, 32)")
    ran = shell.bench("with torch.no_grad(): net(x)", INDUCTOR + " --option freezing=True")
    times = {row.module: row.compiled_s for row in ran.variant.by_module}
    assert times["net.0"] > times["net.1"]


def test_a_frozen_convolution_that_adds_in_place_keeps_its_own_line(shell):
    shell.run("""
        class Residual(nn.ModuleList):
            def forward(self, x):
                x = self[0](x)
                y = self[1](x).relu()
                return (self[2](y) + x).relu()
        net = Residual(nn.Conv2d(16, 16, size, padding=size // 2) for size in (1, 3, 5)).eval()
        x = torch.randn(1, 16, 32, 32)
    """)
    ran = shell.bench("with torch.no_grad(): net(x)", INDUCTOR + " --option freezing=True")
    calls = [kernel for kernel in ran.variant.kernels if kernel.category == "convolution"]
    assert [[o.module for o in call.origins] for call in calls] == [["net.0"], ["net.1"], ["net.2"]]


def test_a_branch_of_cond_keeps_its_lines(shell, device):
    shell.run("""
        def taken(x):
            return (x @ x).tanh()
        def other(x):
            return x.erf()
        def f(x):
            return torch.cond(x.sum() > 0, taken, other, (x,)).exp()
        x = torch.rand(64, 64).to(device)
    """)
    kernels = shell.bench("f(x)", INDUCTOR).variant.kernels
    lines = {kernel.category: [origin.code for origin in kernel.origins] for kernel in kernels}
    assert lines["matmul"] == ["return (x @ x).tanh()"]
    (tanh,) = [kernel for kernel in kernels if "tanh" in kernel.name]
    assert [origin.code for origin in tanh.origins] == ["return (x @ x).tanh()"]
    assert not any("erf" in origin.code for kernel in kernels for origin in kernel.origins)


def test_the_backward_pass_of_torch_func_has_the_same_line_on_both_sides(shell):
    shell.run("""
        def loss(weight, x):
            return (x @ weight).tanh().sum()
        def slopes(weight, x):
            return torch.func.vmap(torch.func.grad(loss), (None, 0))(weight, x)
        weight, x = torch.randn(256, 256), torch.randn(8, 256, 256)
    """)
    lines = shell.bench("slopes(weight, x)", INDUCTOR).variant.by_line
    (asking,) = [line for line in lines if "vmap" in line.origin.code]
    assert asking.compiled_s > 0.1 * sum(line.compiled_s for line in lines)
    assert asking.eager_s > 0.1 * sum(line.eager_s for line in lines)


@pytest.mark.gpu
def test_of_several_kernels_for_one_launch_the_one_that_ran_is_listed(shell):
    shell.run("x = torch.randn(2048, 1024, device='cuda')")
    variant = shell.bench("x.log_softmax(-1)", INDUCTOR + " --option triton.multi_kernel=1").variant
    (kernel,) = variant.kernels
    assert (kernel.language, kernel.device_kernels) == ("triton", [kernel.name])
