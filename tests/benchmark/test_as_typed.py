"""A cell that already runs compiled code is timed and checked as typed too."""

import pytest

from compile_magic.render.html import render_html
from tests.training.models import EAGER

PART = """
import time
@torch.compiler.disable
def dawdle():
    time.sleep(0.02)

def part(x):
    if not torch.compiler.is_compiling():
        dawdle()
    return x.sin()

fast_part = torch.compile(part, backend="eager")
def whole(x):
    return fast_part(x) + 1
x = torch.randn(8)
"""


def test_the_gain_is_over_the_parts_that_are_compiled_already(shell):
    shell.run(PART)
    report = shell.bench("whole(x)", "--backend eager --repeat 12 --no-profile").report
    assert report.baseline == "as_typed"
    assert report.eager.median_s >= 0.02 > report.as_typed.median_s
    ratio = report.as_typed.median_s / report.variants[0].median_s
    assert report.variants[0].speedup == pytest.approx(ratio)
    assert "as typed" in report.summary
    assert "baseline" in str(report)
    assert "as typed" in render_html(report)


def test_a_sweep_shows_the_baseline_that_its_speed_ups_are_against(shell):
    shell.run(PART + "n = 8")
    report = shell.bench("whole(x[:n])", EAGER + " --sweep n=8").report
    (point,) = report.sweep.points
    assert point.eager_median_s >= 0.02 > point.as_typed_median_s
    assert "As typed" in str(report)


def test_a_wrong_answer_of_the_users_own_compile_is_the_first_warning(shell):
    shell.run("""
        def off(graph, inputs):
            return lambda *args: [v * 1.1 for v in graph(*args)]
        model, x = torch.compile(nn.Linear(4, 4), backend=off), torch.randn(2, 4)
    """)
    report = shell.bench("model(x)", EAGER).report
    assert (report.baseline, report.as_typed.accuracy.passed) == ("eager", False)
    assert report.variants[0].accuracy.passed
    assert report.notes[0].level == "warning"
    assert "own compiled code gives another answer" in report.notes[0].text
    assert "wrong answer" in str(report)


def test_a_cell_with_nothing_compiled_has_no_such_timing(shell):
    report = shell.bench("torch.ones(4).sin() + 1", EAGER).report
    assert (report.baseline, report.as_typed) == ("eager", None)


@pytest.mark.slow
def test_the_compile_time_is_what_the_user_waited_for(shell):
    shell.run("import time\ndef f(x): return x.sin() * 1.5")
    cell = """
        start = time.perf_counter()
        torch.compile(f)(torch.ones(int(time.time()) % 1000 + 2))
        waited_s = time.perf_counter() - start
    """
    ran = shell.bench(cell, "--repeat 3 --no-profile")
    assert "the cell's own `torch.compile`" in ran.notes
    assert ran.variant.compile_s > shell["waited_s"] / 4
