"""A step holds the lines without which it would be another, in a cell's loop or a function's."""

import textwrap

import pytest

from tests.state.twin import bench_like_a_plain_run

pytestmark = pytest.mark.slow
SET_UP = """
import types
class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.hidden, self.heat = nn.Linear(3, 3), torch.zeros(4, 3), 1.0
    def cool(self):
        self.heat *= 0.5
    def forward(self, x):
        self.hidden = (self.cell(x) + self.hidden).tanh()
        return self.hidden / self.heat
def reset(model):
    model.hidden = torch.zeros(4, 3)
model, plain, box = Recurrent(), nn.Linear(3, 3), types.SimpleNamespace()
opt = torch.optim.SGD([*model.parameters(), *plain.parameters()], 0.01)
batches = list(torch.randn(12, 4, 3))
"""
RECURS = "loss = model(x).square().mean()"
UPDATE = "opt.zero_grad()\nloss.backward()\nopt.step()"
LINES = {
    "a reset": f"model.hidden = torch.zeros(4, 3)\n{RECURS}",
    "a cut history": f"model.hidden = model.hidden.detach()\n{RECURS}",
    "a history cut in place": f"model.hidden.detach_()\n{RECURS}",
    "helpers": f"reset(model)\nmodel.cool()\n{RECURS}",
    "a result in an attribute": "box.out = plain(x)\nloss = box.out.square().mean()",
    "results in a tensor": (
        "outputs = torch.zeros(2, 4, 3).to('cpu')\nfor t in range(2):\n"
        "    outputs[t] = plain(x + t)\nloss = outputs.square().mean()"
    ),
    "a sum": "loss = torch.zeros(())\nfor t in range(2):\n    loss += plain(x + t).sum()",
}


def assert_is_whole(report, lines):
    assert (report.step.kind, report.variants[0].accuracy.passed) == ("training", True)
    timed = set(map(str.strip, report.step.code.split("\n")))
    assert set(map(str.strip, lines.split("\n"))) <= timed


@pytest.mark.parametrize("is_in_a_function", [False, True], ids=["cell", "function"])
@pytest.mark.parametrize("kind", LINES)
def test_in_a_loop(shell, kind, is_in_a_function):
    lines = f"{LINES[kind]}\n{UPDATE}"
    loop = f"for x in batches:\n{textwrap.indent(lines, '    ')}"
    set_up = f"{SET_UP}def train():\n{textwrap.indent(loop, '    ')}"
    ran = bench_like_a_plain_run(shell, set_up, "train()" if is_in_a_function else loop)
    assert_is_whole(ran.report, lines)


@pytest.mark.parametrize(
    "kind", [own for own in LINES if own not in ("helpers", "a history cut in place")]
)
def test_in_a_single_step(shell, kind):
    lines = f"{LINES[kind]}\n{UPDATE}"
    assert_is_whole(bench_like_a_plain_run(shell, f"{SET_UP}x = batches[0]", lines).report, lines)


def test_a_single_step_never_cuts_the_history_of_the_users_last_state(shell):
    lines = f"{LINES['a history cut in place']}\n{UPDATE}"
    ran = bench_like_a_plain_run(shell, f"{SET_UP}x = batches[0]", lines)
    assert "fails when it is repeated" in ran.usage_error


HANDED_ON = {
    "a hook": f"plain(x)\nloss = seen['out'].sum()\n{UPDATE}",
    "a call that gives nothing": f"seen.update(own=plain(x))\nloss = seen['own'].sum()\n{UPDATE}",
    "a list that is not empty": (
        f"states = [x]\nstates += [plain(x)]\nloss = torch.stack(states).sum()\n{UPDATE}"
    ),
    "a mask on a gradient, and a list of optimizers": (
        "plain(x).sum().backward()\nplain.weight.grad *= 0.5\nfor own in [opt]:\n    own.step()"
    ),
}


@pytest.mark.parametrize("kind", HANDED_ON)
def test_what_no_variable_links_to_the_model(shell, kind):
    hook = "plain.register_forward_hook(lambda layer, args, out: seen.update(out=out))"
    is_a_loop, lines = "list that" in kind, HANDED_ON[kind]
    cell = f"for x in batches:\n{textwrap.indent(lines, '    ')}" if is_a_loop else lines
    ran = bench_like_a_plain_run(shell, f"{SET_UP}x, seen = batches[0], {{}}\n{hook}", cell)
    assert_is_whole(ran.report, lines)


def test_a_layer_is_not_pruned_again_in_each_repeat(shell):
    lines = f"prune.l1_unstructured(plain, 'weight', 1)\nloss = plain(batches[0]).sum()\n{UPDATE}"
    report = bench_like_a_plain_run(
        shell, f"{SET_UP}from torch.nn.utils import prune", lines
    ).report
    assert "prune" not in report.step.code


def test_a_call_that_only_looks_at_the_model_is_not_timed(shell):
    set_up = f"{SET_UP}sizes = []\ndef note(model): sizes.append(len(model.state_dict()))"
    lines = textwrap.indent(f"note(plain)\nloss = plain(x).sum()\n{UPDATE}", "    ")
    report = bench_like_a_plain_run(shell, set_up, f"for x in batches:\n{lines}").report
    assert "note" not in report.step.code
