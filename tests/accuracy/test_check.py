"""The accuracy check passes rounding, and nothing more."""

import pytest
import torch

from compile_magic.accuracy.structure import Pair
from compile_magic.accuracy.values import Tolerance, Yardstick, against_eager
from compile_magic.measure.checked import Kind
from tests.training.models import BERT, EAGER, INDUCTOR, SKEWED

SPOILING = """
def spoiling(change):
    def backend(graph, inputs):
        return lambda *args: [change(value) for value in graph(*args)]
    return backend
x = torch.randn(64, 8).to(device)
"""


def judged(shell, function, change, flags=""):
    shell.run(SPOILING + f"f = lambda x: {function}\nspoilt = spoiling(lambda v: {change})")
    return shell.bench("f(x)", f"--backend spoilt --repeat 2 --no-profile {flags}").variant


@pytest.mark.parametrize(
    ("function", "change"),
    [
        ("x.sin()", "v * 1.01"),
        ("x.bfloat16().sin()", "v * 1.01"),
        ("x.sin() * 1e-6", "v * 0"),
        ("x.sin().masked_fill(x > 1, -1e9)", "v + 0.01"),
        ("x.sin()", "v.index_fill(0, torch.tensor([5], device=device), 0)"),
        ("x.log()", "v.nan_to_num()"),
        ("x.log()", "v * 1.01"),
        ("x.argmax(1)", "v.roll(1)"),
        ("x > 0", "~v"),
        ("x.sin()", "v.double()"),
        ("x.sin()", "v[:1]"),
        ("torch.complex(x, x.cos())", "v.conj()"),
        ("nn.functional.dropout(x)", "v * 1.01"),
    ],
)
def test_a_wrong_answer_gets_no_speed_up(shell, device, function, change):
    variant = judged(shell, function, change)
    assert (variant.status, variant.speedup, variant.verdict) == ("mismatch", None, None)
    assert variant.median_s


@pytest.mark.parametrize(
    ("function", "change"),
    [
        ("x.sin() * 1e-6", "v * (1 + 1e-6)"),
        ("x.log() / x.round().abs()", "v"),
        ("x.argmax(1)", "v"),
        ("nn.functional.dropout(x)", "v"),
    ],
)
def test_a_right_answer_passes(shell, device, function, change):
    assert judged(shell, function, change).accuracy.passed


@pytest.mark.parametrize(
    ("function", "reason"),
    [("x[:0].sin()", "empty"), ("x * float('nan')", "NaN")],
)
def test_an_answer_that_cannot_be_told_is_not_passed(shell, function, reason):
    shell["device"] = "cpu"
    variant = judged(shell, function, "v")
    assert variant.accuracy.passed is None
    assert reason in variant.accuracy.reason
    assert "not checked" in variant.summary


def test_a_result_that_needs_no_tensor_work_is_not_passed(shell):
    shell["device"] = "cpu"
    variant = judged(shell, "x.sin().shape[0]", "v")
    assert variant.status == "not_compiled" or variant.accuracy.passed is None


def test_a_fault_of_the_check_is_not_blamed_on_the_compiler(shell):
    shell.run("""
        class Unreadable(dict):
            def items(self):
                raise RuntimeError("do not look")
        wrap = torch.compiler.disable(lambda y: Unreadable(y=y))
        model, x = nn.Linear(4, 4), torch.ones(4)
        model.register_forward_hook(lambda module, args, y: [0] * 1001 + [wrap(y)]);
    """)
    variant = shell.bench("model(x)").variant
    assert variant.accuracy, (variant.error, variant.error_detail)
    assert (variant.speedup is None, variant.error, variant.accuracy.passed) == (False, None, None)
    assert "The check itself failed" in variant.accuracy.reason
    assert "do not look" in variant.accuracy.reason


def test_the_users_tolerances_win(shell):
    shell["device"] = "cpu"
    assert judged(shell, "x.sin()", "v * 1.01", "--rtol 0.02").accuracy.passed
    assert not judged(shell, "x.sin()", "v * (1 + 1e-6)", "--rtol 0 --atol 0").accuracy.passed


def test_nested_outputs_are_compared_one_by_one(shell):
    shell.run("device = 'cpu'" + SPOILING)
    shell.run("""
        import collections, dataclasses
        Pair = collections.namedtuple("Pair", "low high")

        @dataclasses.dataclass
        class Box:
            inside: torch.Tensor

        def f(x):
            return {"pair": Pair(x - 1, [x + 1, None]), "box": Box(x.sum(0)), "n": 3}

        spoilt = spoiling(lambda v: v * 1.01 if v.dim() == 1 else v)
    """)
    ran = shell.bench("f(x)", "--backend spoilt --repeat 2 --no-profile")
    assert {check.name: check.passed for check in ran.variant.accuracy.outputs} == {
        "output['pair'].low": True,
        "output['pair'].high[0]": True,
        "output['box'].inside": False,
        "output['n']": True,
    }


def test_an_input_changed_in_place_is_the_answer(shell):
    shell.run("""
        def f(x):
            x.mul_(2)

        def twice(graph, inputs):
            return lambda *args: (graph(*args), graph(*args))[1]

        x = torch.ones(4)
    """)
    ran = shell.bench("f(x)", "--backend eager,twice --repeat 2 --no-profile")
    assert [variant.accuracy.passed for variant in ran.report.variants] == [True, False]
    assert shell["x"].tolist() == [2] * 4


@pytest.mark.parametrize("cell", ["x = model(x)", "model(x)", "x.add_(1)\nmodel(x)"])
def test_every_repeat_sees_the_first_inputs(shell, cell):
    shell.run("""
        import io
        seen = io.StringIO()

        class Net(nn.Module):
            def forward(self, x):
                note(x)
                return x.add_(1) * 2

        @torch.compiler.disable
        def note(x):
            print(x.item(), file=seen)

        model, x = Net(), torch.zeros(1)
    """)
    assert shell.bench(cell, EAGER).variant.accuracy.passed
    values = shell["seen"].getvalue().split()
    assert len(set(values[:10])) == 1  # then come the check's steps in a row
    assert len(values) > 10


def test_an_error_that_an_argmax_would_hide(shell):
    shell.run(SKEWED + "model, x = nn.Linear(8, 8), torch.randn(4, 8)")
    ran = shell.bench("model(x).argmax(1)", "--backend wrong_forward --repeat 2 --no-profile")
    assert ran.variant.status == "mismatch"


def test_wrong_batch_norm_statistics_fail(shell):
    shell.run("""
        def twice(graph, inputs):
            return lambda *args: (graph(*args), graph(*args))[1]

        model, x = nn.BatchNorm1d(8), torch.randn(4, 8)
    """)
    ran = shell.bench("model(x).square().sum().backward()", "--backend twice --repeat 2")
    wrong = [check.name for check in ran.variant.accuracy.outputs if not check.passed]
    assert "model.running_mean (changed in place)" in wrong
    assert ran.variant.status == "mismatch"


@pytest.mark.slow
def test_inductors_own_random_numbers_are_no_mismatch(shell, device):
    shell.run("f, x = lambda x: nn.functional.dropout(x) + torch.randn_like(x), torch.randn(64)")
    ran = shell.bench("f(x.to(device))", INDUCTOR + " --no-profile")
    assert (ran.variant.status, ran.variant.accuracy.passed) == ("ok", True)


@pytest.mark.slow
def test_bfloat16_autocast_is_no_mismatch(shell, device):
    shell.run(BERT + "model.eval();")
    cell = """
        with torch.autocast(device, torch.bfloat16):
            loss = model(**batch).loss
        loss.backward()
    """
    variant = shell.bench(cell, INDUCTOR + " --no-profile").variant
    assert (variant.status, variant.accuracy.passed) == ("ok", True), variant.accuracy.reason


@pytest.mark.gpu
@pytest.mark.parametrize("half", [False, True], ids=["tf32", "bfloat16"])
def test_a_residual_network_in_training_is_no_mismatch(shell, half):
    shell.run("""
        from torchvision.models.resnet import BasicBlock
        model = nn.Sequential(nn.Conv2d(3, 32, 3), *(BasicBlock(32, 32) for _ in range(3))).cuda()
        x = torch.randn(8, 3, 32, 32, device="cuda")
    """)
    cell = f"with torch.autocast('cuda', torch.bfloat16, enabled={half}):\n    model(x)"
    variant = shell.bench(cell, INDUCTOR + " --train --no-profile").variant
    assert (variant.status, variant.accuracy.passed) == ("ok", True), variant.accuracy.reason


def test_a_bias_before_batch_norm_whose_gradient_is_all_rounding_is_no_mismatch(shell):
    shell.run(SKEWED)
    shell.run("""
        model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.Conv2d(8, 8, 3), nn.BatchNorm2d(8))
        x = torch.randn(4, 3, 8, 8)
        splitting = aot_autograd(
            fw_compiler=lambda graph, inputs: make_boxed_func(graph),
            decompositions=torch._decomp.core_aten_decompositions(),
        )
    """)
    variant = shell.bench("model(x)", "--train --backend splitting --repeat 2 --no-profile").variant
    assert (variant.status, variant.accuracy.passed) == ("ok", True), variant.accuracy.reason
    assert "cannot be told" in variant.accuracy.reason


@pytest.mark.parametrize(("error", "status"), [(1e-7, "ok"), (1e-4, "mismatch")])
def test_a_running_mean_near_zero_is_judged_by_its_deviation(shell, error, status):
    shell.run(f"""
        model = nn.Sequential(nn.BatchNorm1d(4), nn.BatchNorm1d(4))
        x = torch.randn(4096, 4)
        def drifting(graph, inputs):
            return lambda *args: (graph(*args), model[1].running_mean.add_({error}))[0]
    """)
    variant = shell.bench("model(x)", "--backend drifting --repeat 2 --no-profile").variant
    assert variant.status == status


@pytest.mark.parametrize(("error", "passed"), [(2e-6, None), (1e-3, False)])
def test_a_value_that_is_all_rounding_cannot_be_told_unless_far_off(error, passed):
    exact, eager, compiled = torch.zeros(8).double(), torch.full([8], 1e-7), torch.full([8], error)
    pair = Pair("bias.grad", Kind.GRADIENT, compiled, eager)
    first, _ = against_eager(pair, Tolerance())
    assert Yardstick(pair, first, exact).judged().result.passed is passed


@pytest.mark.parametrize(("error", "passed"), [(2**-9, True), (0.02, False)])
def test_a_loss_may_be_off_by_the_last_place_of_its_16_bit_terms(error, passed):
    eager = torch.tensor(0.6914)
    pair = Pair("output.loss", Kind.OUTPUT, eager + error, eager)
    stick = Yardstick(pair, against_eager(pair, Tolerance())[0], None)
    stick.add(eager, torch.finfo(torch.bfloat16).eps)
    assert stick.judged().result.passed is passed
