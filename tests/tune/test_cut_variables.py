"""When lines become a function, the variables that they set stay right for the code around them."""

import copy

import pytest
import torch

from compile_magic.backends.config import Config

pytestmark = pytest.mark.slow
WITH_LOSS = Config(backend="aot_eager", backend_name="aot_eager").rewritten(loss=True)
SET_UP = """
    torch.manual_seed(0)
    class Recurrent(nn.Linear):
        def forward(self, x, hidden=0):
            out = super().forward(x + hidden).tanh()
            return out, out / 2

    model = Recurrent(4, 4).to(device)
    opt, seen, rate = torch.optim.SGD(model.parameters(), 0.1), [], 1.0
    x, hidden, total = torch.randn(3, 4, device=device), torch.zeros(3, 4, device=device), 0

    def log():
        seen.append(size.item())

    def masked(out):
        return (out * mask).sum()

    def train_step():
        global hidden, last
        opt.zero_grad()
        last, hidden = model(x, hidden.detach())
        loss = last.square().sum()
        loss.backward()
        opt.step()
"""
UPDATE = "opt.zero_grad()\nloss.backward()\nopt.step()"
STEPS = {
    "read by an earlier line": (
        f"start = hidden.detach()\nout, hidden = model(x, start)\nloss = out.sum()\n{UPDATE}",
        "hidden",
    ),
    "read by the same lines": (
        f"out, hidden = model(x, hidden.detach())\nloss = out.sum()\n{UPDATE}",
        "hidden",
    ),
    "summed up": (
        f"out, _ = model(x)\ntotal += out.detach().sum()\nloss = out.sum() / total\n{UPDATE}",
        "total",
    ),
    "annealed": (
        f"out, _ = model(x)\nrate = rate * 0.5\nloss = rate * out.sum()\n{UPDATE}",
        "torch.tensor(rate)",
    ),
    "changed later": (
        f"out, _ = model(x)\npart = out.sum()\nloss = 2 * part\n{UPDATE}\npart += 1",
        "part",
    ),
    "read by a function": (
        f"out, _ = model(x)\nsize = out.norm()\nloss = 2 * size\n{UPDATE}\nlog()",
        "torch.tensor(seen)",
    ),
    "a function's globals": ("train_step()", "torch.stack([hidden, last])"),
}


def after_three_steps(shell, snippet, step, result):
    shell.run(SET_UP)
    shell.run(snippet)
    for _ in range(3):
        shell.run(f"x = torch.randn(3, 4, device=device)\n{step};")
    shell.run(f"result = {result}.detach()")
    return shell["result"], copy.deepcopy(shell["model"].state_dict())


@pytest.mark.parametrize("kind", STEPS)
def test_a_variable_that_other_code_needs_is_still_set(shell, device, search, kind):
    step, result = STEPS[kind]
    shell.run(SET_UP)
    report, trials = search(step, start=WITH_LOSS)
    variant = report.variants[0]
    assert "forward_and_loss" in variant.snippet, trials
    pasted = step.replace(report.step.code, variant.step) if variant.step else step
    torch.testing.assert_close(
        after_three_steps(shell, variant.snippet, pasted, result),
        after_three_steps(shell, "", step, result),
    )


def test_a_variable_that_is_no_longer_set_keeps_no_old_value(shell, device, search):
    shell.run(f"{SET_UP}\n    part = 'mine'")
    step = f"out, _ = model(x)\nloss = sum([part.sum() for part in out])\n{UPDATE}"
    report, _ = search(f"def other(out):\n    return out\n{step}", start=WITH_LOSS)
    variant = report.variants[0]
    assert variant.step.startswith("loss = forward_and_loss(model, x)")
    shell.run(f"{variant.snippet}\n{variant.snippet}\n{variant.step};")
    assert (shell["out"], shell["part"]) == (None, "mine")


@pytest.mark.parametrize(
    "lines",
    [
        "mask = out > 0\nloss = masked(out)",
        "n = len(x)\nloss = sum(out[i].sum() for i in range(n))\nassert loss < 99",
    ],
    ids=["by a function that they call", "by an argument of theirs"],
)
def test_lines_are_left_as_they_are_if_what_they_set_would_be_read_too_early(
    shell, device, search, lines
):
    shell.run(SET_UP)
    step = f"out, _ = model(x)\n{lines}\n{UPDATE}"
    _, trials = search(step, only=["loss"])
    assert trials["loss compiled"].outcome == "skipped"
