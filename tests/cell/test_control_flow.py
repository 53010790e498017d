"""Loops, branches and magics around the step, and steps that are no model's call."""

import logging

import pytest

from tests.state.twin import bench_like_a_plain_run
from tests.training.models import EAGER

SETUP = """
import io, types
model, x = nn.Linear(4, 4), torch.randn(3, 4)
opt, state = torch.optim.SGD(model.parameters(), 0.1), types.SimpleNamespace(turn=0)
batches, losses = [x, torch.randn(3, 5), x], []
"""

CELLS = [
    ("while state.turn < 3:\n    model(x).sum().backward()\n    state.turn += 1", "training"),
    (
        "while True:\n    model(x)\n    state.turn += 1\n    if state.turn == 3:\n        break",
        "inference",
    ),
    ("todo = [x, x]\nwhile todo:\n    model(todo.pop())", "inference"),
    (
        "for b in batches:\n    try:\n        model(b)\n    except RuntimeError:\n        continue",
        "inference",
    ),
    (
        "match state.turn:\n    case 0: model(x)\n    case _: pass\nstate.turn = 1",
        "inference",
    ),
    (
        "for b in (x, x):\n    match {'x': b}:\n        case {'x': v}:\n            model(v)",
        "inference",
    ),
    (
        "for _ in range(3):\n    losses.append(model(x).sum())\nsum(losses).backward()\nopt.step()",
        "training",
    ),
    (
        "for _ in range(2):\n    own = []\n"
        "    for b in (x, x):\n        own.append(model(b).sum())\n    sum(own).backward()",
        "training",
    ),
    (
        "parts = {}\nfor k in 'ab':\n    parts[k] = model(x).sum()\nsum(parts.values()).backward()",
        "training",
    ),
    ("%time out = model(x)", "inference"),
    ("out = %time model(x)\nout.sum().backward()", "training"),
    ("%%time\nfor _ in range(2):\n    model(x).sum().backward()\n    opt.step()", "training"),
]


@pytest.mark.parametrize(("cell", "kind"), CELLS)
@pytest.mark.slow
def test_the_step_is_found_and_checked(shell, cell, kind):
    ran = bench_like_a_plain_run(shell, SETUP, cell, EAGER)
    assert (ran.report.step.kind, ran.report.step.compiled) == (kind, ["model"])
    assert (ran.variant.status, ran.variant.accuracy.passed) == ("ok", True)
    assert ran.text.count("Wall time") == cell.count("%time")
    assert "put back" not in ran.notes


def test_a_loop_is_timed_for_as_many_turns_as_it_ran(shell):
    shell.run(
        SETUP + "log = io.StringIO()\nopt.register_step_post_hook(lambda *_: log.write('.'));"
    )
    cell = "while state.turn < 7:\n    model(x).sum().backward(); opt.step(); state.turn += 1"
    assert shell.bench(cell, EAGER).variant.accuracy.passed
    assert (shell["log"].tell() % 7, shell["log"].tell() > 21) == (0, True)


def test_lines_under_time_keep_their_numbers(shell):
    shell.run(SETUP)
    (line,) = shell.bench("%%time\n\ny = x + 1\nmodel(y)", EAGER).report.step.lines
    assert (line.line, line.code) == (5, "model(y)")


@pytest.mark.parametrize(
    "line", ["writer.writerow(model(x)[0].tolist())", "n = file.write(f'{model(x).sum()}\\n')"]
)
def test_a_row_that_the_loop_writes_is_written_once(shell, line):
    shell.run(SETUP + "import csv\nfile = io.StringIO()\nwriter = csv.writer(file)")
    ran = shell.bench(f"for _ in range(2):\n    {line}", EAGER)
    assert shell["file"].getvalue().count("\n") == 2
    assert "put back" not in ran.notes


OPTIMIZER = "opt = torch.optim.Adam(model.parameters())\nmodel(x).sum().backward()\n"
OTHER_STEPS = {
    "an optimizer": (OPTIMIZER, "opt.step()"),
    "an optimizer with a schedule": (
        OPTIMIZER + "schedule = torch.optim.lr_scheduler.StepLR(opt, 99)",
        "opt.step()",
    ),
    "a function around an optimizer": (OPTIMIZER + "def update(): opt.step()", "update()"),
    "gradients for each sample": (
        "from torch.func import functional_call, grad, vmap\n"
        "weights = {k: v.detach() for k, v in model.named_parameters()}\n"
        "each = vmap(grad(lambda w, row: functional_call(model, w, row).sin().sum()), (None, 0))",
        "each(weights, x)",
    ),
    "torch.cond in training": (
        "def branch(x): return torch.cond(x.sum() > -99, lambda v: model(v), lambda v: -v, (x,))",
        "branch(x).sum().backward()",
    ),
    "NumPy": ("def spread(a): return (a - a.mean(0)) ** 2\na = numpy.ones((4, 3))", "spread(a)"),
    "a Cython function": (
        "from numpy.random import default_rng\n"
        "def noisy(): model(x + default_rng(0).random()).sum().backward()",
        "noisy()",
    ),
}


@pytest.mark.parametrize("name", OTHER_STEPS)
@pytest.mark.slow
def test_other_steps(shell, name):
    setup, cell = OTHER_STEPS[name]
    ran = bench_like_a_plain_run(shell, SETUP + setup, cell, then=cell)
    assert ran.variant.accuracy.passed, (ran.variant.error, ran.variant.accuracy)
    assert "could not be had" not in ran.notes
    assert "put back" not in ran.notes


def test_silenced_loggers_hide_nothing(shell, monkeypatch):
    shell.run(SETUP)
    monkeypatch.setattr(logging.getLogger("torch.__trace"), "disabled", True)
    logging.disable(logging.CRITICAL)
    try:
        variant = shell.bench("model(x)", EAGER).variant
    finally:
        logging.disable(logging.NOTSET)
    assert (variant.status, variant.graphs) == ("ok", 1)


def test_a_list_of_losses_starts_empty_in_each_of_the_steps_in_a_row(shell):
    shell.run(SETUP)
    cell = "for b in (x, x):\n    losses.append(model(b).square().sum())\nsum(losses).backward()"
    assert "of 4 steps in a row." in shell.bench(cell, EAGER).variant.accuracy.reason
    assert len(shell["losses"]) == 2


def test_timeit_is_refused_by_name(shell):
    shell.run(SETUP)
    assert "%timeit hides its code" in shell.refusal("%timeit -n1 -r1 model(x)")
