"""The unit of the check is one call, on eager's track, in several steps in a row."""

import pytest

from tests.training.models import EAGER, GPT2, INDUCTOR, SKEWED

NUDGING = """
def nudging(graph, inputs):
    "Right but for the last bit."
    return lambda *args: [v * (1 + 1e-7) if v.is_floating_point() else v for v in graph(*args)]
"""


def test_errors_do_not_compound_and_draws_between_calls_do_not_count(shell):
    shell.run(NUDGING + "import numpy as np\nmodel, x = nn.Linear(8, 8), torch.randn(4, 8)")
    cell = """
        for _ in range(20):
            x = (model(x) * 30).sin() + float(np.random.default_rng().normal())
    """
    accuracy = shell.bench(cell, "--backend nudging --repeat 2 --no-profile").variant.accuracy
    assert accuracy.passed, accuracy.reason


@pytest.mark.slow
def test_sampled_tokens_are_outside_the_comparison(shell, device):
    shell.run(GPT2 + NUDGING + "model.bfloat16();")
    ran = shell.bench("model.generate(ids, do_sample=True, **four)", "--backend nudging --repeat 2")
    assert ran.variant.accuracy.passed, ran.variant.accuracy.reason


def test_later_steps_stop_where_eager_would_fail(shell, device):
    shell.run("""
        def write(cache, place, x):
            cache.index_copy_(0, place, x)
            place += 1
            return cache.sum(0)
        with torch.device(device):
            cache, place, x = torch.zeros(2, 4), torch.tensor([0]), torch.ones(1, 4)
    """)
    accuracy = shell.bench("write(cache, place, x)", EAGER).variant.accuracy
    assert accuracy.passed
    assert "The next step could not be run" in accuracy.reason
    assert shell["cache"].sum().item() == 4


@pytest.mark.parametrize(("backend", "passed"), [("aot_eager", True), ("wrong_backward", False)])
def test_gradients_that_overflow_under_a_scaler_are_still_compared(shell, device, backend, passed):
    shell.run(SKEWED + "wrong_backward = skewed(backward=1.25)")
    shell.run("""
        model = nn.Sequential(nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 16)).to(device)
        x, opt = torch.randn(32, 16).to(device), torch.optim.SGD(model.parameters(), 0.1)
        scaler = torch.amp.GradScaler(device, init_scale=2.0**24)
    """)
    cell = """
        with torch.autocast(device, torch.float16):
            loss = model(x).float().square().mean()
        scaler.scale(loss).backward(); scaler.step(opt); scaler.update(); opt.zero_grad()
    """
    ran = shell.bench(cell, f"--backend {backend} --repeat 2 --no-profile")
    assert ran.variant.accuracy.passed is passed, ran.variant.accuracy.reason


def test_zeros_in_place_of_no_gradient_are_a_warning_with_its_effect(shell):
    shell.run("""
        class Heads(nn.Module):
            def __init__(self):
                super().__init__()
                self.used, self.spare = nn.Linear(4, 4), nn.Linear(4, 4)
            def forward(self, x):
                return self.used(x), self.spare(x)
        model, x = Heads(), torch.randn(2, 4)
    """)
    ran = shell.bench("model(x)[0].square().sum().backward()")
    assert (ran.variant.status, ran.variant.accuracy.passed) == ("ok", True)
    assert "`model.spare.weight` and 1 more" in ran.notes
    assert "weight decay" in ran.notes


def test_a_large_weight_that_compiled_code_overwrites_is_named(shell):
    shell.run("""
        model, x = nn.Linear(4, 5_000_000, bias=False), torch.ones(1, 4)
        def clobbering(graph, inputs):
            return lambda *args: (graph(*args), model.weight.data[7].zero_())[0]
    """)
    ran = shell.bench("with torch.no_grad(): model(x)", "--backend clobbering --repeat 2")
    assert ran.variant.status == "mismatch"
    assert "`model.weight`" in ran.notes


@pytest.mark.parametrize(("backend", "status"), [("aot_eager", "ok"), ("replacing", "mismatch")])
def test_a_weight_whose_data_is_replaced_is_compared(shell, backend, status):
    shell.run("""
        class Averaged(nn.Linear):
            def forward(self, x):
                self.bias.data = 0.9 * self.bias.data + 0.1 * x.mean(0)
                return x @ self.weight
        model, x = Averaged(4, 4), torch.randn(2, 4)
        def replacing(graph, inputs):
            return lambda *args: (graph(*args), setattr(model.bias, "data", torch.ones(4)))[0]
    """)
    ran = shell.bench("with torch.no_grad(): model(x)", f"--backend {backend} --repeat 2")
    assert ran.variant.status == status


@pytest.mark.gpu
@pytest.mark.parametrize(("allowed", "status"), [(True, "ok"), (False, "mismatch")])
def test_tf32_is_allowed_for_only_where_it_is_on(shell, allowed, status):
    shell.run("""
        model, x = nn.Conv2d(32, 32, 3).cuda(), torch.randn(4, 32, 16, 16).cuda()
        def rough(graph, inputs):
            return lambda *args: [v.half().float() for v in graph(*args)]
    """)
    with shell["torch"].backends.cudnn.flags(enabled=True, allow_tf32=allowed):
        ran = shell.bench("with torch.no_grad(): model(x)", "--backend rough --repeat 2")
    assert ran.variant.status == status


@pytest.mark.gpu
def test_flex_attention_is_checked_although_it_has_no_float64_kernel(shell):
    shell.run("""
        from torch.nn.attention.flex_attention import flex_attention
        q = torch.randn(2, 2, 256, 64, device="cuda", dtype=torch.float16, requires_grad=True)
        def attend(q):
            return flex_attention(q, q, q, lambda score, b, h, i, j: score - (i - j).abs() / 64)
    """)
    accuracy = shell.bench("attend(q).float().square().sum().backward()", INDUCTOR).variant.accuracy
    assert accuracy.passed, accuracy.reason
