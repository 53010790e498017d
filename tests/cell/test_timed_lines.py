"""Each line that the report calls timed is timed, and each gain that it gives is one that lasts."""

import pytest

from tests.training.models import EAGER

SETUP = """
import time
model, x = nn.Linear(4, 2), torch.randn(3, 4)
opt = torch.optim.SGD(model.parameters(), 0.1)
def slowly(value): time.sleep(0.02); return value * 1
"""


@pytest.mark.parametrize(
    "lines",
    [
        "weights = slowly(x[:, :2])\nloss = (out * weights).sum()",
        "scale = slowly(2.0)\nloss = out.sum() * scale",
        "loss = (out * slowly(x[:, :2])).sum()",
    ],
)
def test_what_reads_no_weight_between_the_model_and_its_loss(shell, lines):
    shell.run(SETUP)
    report = shell.bench(f"out = model(x)\n{lines}\nloss.backward()\nopt.step()", EAGER).report
    assert report.eager.median_s > 0.02
    assert "slowly" in report.step.code


def test_a_line_that_is_not_timed_is_not_listed(shell):
    shell.run(SETUP)
    cell = """
        for _ in range(2):
            batch = slowly(x)
            loss = model(batch).sum()
            print("next")
            loss.backward()
            opt.step()
            print(loss.item())
    """
    report = shell.bench(cell, EAGER).report
    assert report.eager.median_s < 0.02
    assert "timed lines 2, 4 and 6 to 8," in report.step.description


def test_the_wait_in_a_logging_line_of_a_loop_is_timed(shell):
    shell.run(f"""{SETUP}
class Slow(torch.Tensor):
    def item(self): time.sleep(0.02); return 0.0""")
    cell = "for _ in range(1):\n    y = model(x).sum().as_subclass(Slow)\n    print(f'{y.item()}')"
    assert shell.bench(cell, EAGER).report.eager.median_s > 0.02


COUNTING = """
class Counting(nn.Module):
    turns = 0
    def forward(self, x):
        self.turns += 1
        return x.sin() * ({factor})
net, x = Counting(), torch.ones(4)
"""


@pytest.mark.slow
@pytest.mark.parametrize("cell", ["net(x)", "for _ in range(12): net(x)"])
def test_code_that_ends_up_eager_has_no_speed_up(shell, cell):
    shell.run(COUNTING.format(factor="len(str(10**self.turns))"))
    ran = shell.bench(cell)
    variant = ran.variant
    assert (variant.speedup, variant.verdict, variant.break_even_calls) == (None, None, None)
    assert (variant.hits_recompile_limit, variant.accuracy.passed) == (True, True)
    assert ran.report.summary.startswith("No lasting speed-up")


def test_code_that_recompiles_once_keeps_its_speed_up(shell):
    shell.run("""
        class Warming(nn.Module):
            left = 2
            def forward(self, x):
                self.left = max(self.left - 1, 0)
                return x.sin() * self.left
        net, x = Warming(), torch.ones(4)
    """)
    variant = shell.bench("net(x)").variant
    assert variant.speedup is not None
    assert not variant.hits_recompile_limit


@pytest.mark.slow
def test_a_long_loop_is_timed_whole_and_profiled_by_its_start(shell, device):
    shell.run("""
        model = nn.Sequential(nn.Linear(8, 8), nn.Tanh()).to(device)
        x, opt = torch.ones(2, 8, device=device), torch.optim.AdamW(model.parameters())
    """)
    cell = "for _ in range(300):\n    opt.zero_grad(); model(x).sum().backward(); opt.step()"
    ran = shell.bench(cell, "--repeat 2")
    assert "scaled up from the first 20 of its 300 turns" in ran.notes
    assert {k.calls for k in ran.variant.kernels if k.language != "extern"} == {300}
    assert ran.variant.accuracy.passed
    assert int(next(iter(shell["opt"].state.values()))["step"]) == 300


def test_the_headline_says_how_many_calls_were_checked(shell, monkeypatch):
    monkeypatch.setattr("compile_magic.accuracy.sampling.Sampler._has_time", lambda _: False)
    shell.run(SETUP)
    ran = shell.bench("for _ in range(20): model(x)")
    assert "outputs match · 6 of 20 calls checked" in ran.report.summary


def test_a_graph_that_the_sample_would_miss_is_checked(shell, monkeypatch):
    monkeypatch.setattr("compile_magic.accuracy.sampling.Sampler._has_time", lambda _: False)
    shell.run(f"{SETUP}def f(x, odd): return x.sin() + (odd and torch.compiler.is_compiling())")
    accuracy = shell.bench("for turn in range(20): f(x, turn == 10)").variant.accuracy
    assert accuracy.passed is False
    assert "call 11" in accuracy.reason


@pytest.mark.parametrize("error", [0, 1])
def test_a_graph_that_only_compiled_outputs_lead_to_is_checked(shell, error):
    shell.run(f"""
        x = torch.randn(4, 4)
        def f(x):
            if not torch.compiler.is_compiling(): return x.sin()
            return (x.sin() + {error} * (not x.is_contiguous())).t().contiguous().t()
    """)
    accuracy = shell.bench("y = x\nfor _ in range(2): y = f(y)").variant.accuracy
    assert accuracy.passed is (not error), accuracy.reason


def test_a_line_that_is_timed_in_part_says_so(shell):
    shell.run(f"{SETUP}opt = torch.optim.SGD(model.parameters(), 0.1)")
    ran = shell.bench("""
        for _ in range(2):
            opt.zero_grad(); scale = torch.ones(1)
            loss = (model(x) * scale).sum(); loss.backward(); opt.step()
            print(loss.item())
    """)
    assert "timed lines 2 to 5" in ran.report.step.description
    assert "Of line 5, only the model's work and the waits" in ran.notes
