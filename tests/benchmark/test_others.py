"""--vs: other implementations, eager and compiled, checked against the first."""

import pytest
import torch

import compile_magic
from tests.shell import QUICK

SOFTMAX = """
    def by_hand(z): return z.exp() / z.exp().sum(-1, keepdim=True)
    def built_in(z): return z.softmax(-1)
    def wrong_axis(z): return z.softmax(0)
    x = torch.randn(8, 4)
"""
MODELS = """
    import copy
    first = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    second, x = copy.deepcopy(first), torch.randn(8, 4, requires_grad=True)
"""


def statuses(report):
    return {variant.label: variant.status for variant in report.variants}


def test_each_is_judged_eager_and_compiled(shell):
    shell.run(SOFTMAX)
    report = shell.bench("by_hand(x)", f"{QUICK} --vs built_in --vs wrong_axis").report
    assert statuses(report) == {
        "by_hand, aot_eager": "ok",
        "built_in, uncompiled": "ok",
        "built_in, aot_eager": "ok",
        "wrong_axis, uncompiled": "mismatch",
        "wrong_axis, aot_eager": "mismatch",
    }
    for variant in report.variants:
        assert (variant.speedup is None) == (variant.status == "mismatch")
        assert (variant.compile_s is None) == (variant.backend == "none")
    assert "wrong answer from wrong_axis" in report.summary


@pytest.mark.slow
def test_another_module_keeps_its_own_weights_as_they_were(shell):
    shell.run(MODELS)
    report = shell.bench("first(x).square().sum().backward()", f"{QUICK} --vs second").report
    assert set(statuses(report).values()) == {"ok"}
    assert all(any(o.name == "x.grad" for o in v.accuracy.outputs) for v in report.variants)
    assert shell["second"][0].weight.grad is None
    assert shell["second"][1].num_batches_tracked == 0


@pytest.mark.parametrize(
    ("cell", "other", "words"),
    [
        ("first(x)", "x", "x gives a Tensor"),
        ("first(x)", "secnod", "cannot be read"),
        ("first(x) + second(x)\nsecond(x)", "second", "--module"),
        ("first(x).sum().backward()\nopt.step()", "second", "less to do"),
    ],
)
def test_what_cannot_be_compared_is_refused(shell, cell, other, words):
    shell.run(MODELS + "    opt = torch.optim.SGD(first.parameters())")
    assert words in shell.refusal(cell, f"{QUICK} --vs '{other}'")


@pytest.mark.slow
def test_a_sweep_holds_functions_and_compares_at_each_point(shell):
    shell.run(SOFTMAX + "    candidates = [by_hand, wrong_axis]")
    report = shell.bench("fn(x)", f"{QUICK} --sweep fn=$candidates --vs built_in").report
    found = {
        p.value: {r.status for r in p.results if "built_in" in r.label} for p in report.sweep.points
    }
    assert found == {"by_hand": {"ok"}, "wrong_axis": {"mismatch"}}


@pytest.mark.slow
def test_bench_takes_the_functions_themselves():
    report = compile_magic.bench(
        torch.sigmoid, torch.randn(8), vs=[torch.tanh], backend="eager", repeat=3, profile=False
    )
    assert statuses(report)["tanh, uncompiled"] == "mismatch"


@pytest.mark.parametrize("target", ["plain", "module"])
@pytest.mark.slow
def test_what_another_builds_on_its_first_call_is_not_timed_and_does_not_stay(shell, target):
    shell.run("""
        import time
        tables = {}
        def plain(z): return z.relu()
        def lazy(z):
            if "one" not in tables:
                time.sleep(0.3)
                tables["one"] = torch.ones(4)
            return z.relu() * tables["one"]
        def in_place(z): return z.relu_()
        module, x = nn.ReLU(), -torch.ones(4)
    """)
    flags = f"{QUICK} --backend eager --vs lazy --vs in_place"
    report = shell.bench(f"{target}(x)", flags).report
    by_label = {variant.label: variant for variant in report.variants}
    assert by_label["lazy, uncompiled"].calls_per_sample > 1
    assert by_label["in_place, uncompiled"].status == "mismatch"
    assert (shell["tables"], shell["x"].sum()) == ({}, -4)
