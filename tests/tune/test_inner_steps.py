"""The function that trains may be called by another, or by the optimizer, and is still cut."""

import pytest
import torch

from compile_magic.backends.config import Config

pytestmark = pytest.mark.slow
WITH_LOSS = Config(backend="aot_eager", backend_name="aot_eager").rewritten(loss=True)
SET_UP = """
import functools
torch.manual_seed(0)
net = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 1)).to(device)
opt, quasi = torch.optim.Adam(net.parameters(), 0.01), torch.optim.LBFGS(net.parameters(), 0.1, 3)
x, log = torch.randn(16, 3).to(device), []

def error_of(model, x):
    return (model(x) - x[:, :1]).square().mean()

def train_step(x, *, weight=2.0):
    loss = weight * error_of(net, x)
    opt.zero_grad()
    loss.backward()
    opt.step()
    return loss.item()

def epoch():
    return sum(train_step(half) for half in x.chunk(2))

def closure():
    quasi.zero_grad()
    loss = (net(x) - x[:, :1]).square().mean()
    loss.backward()
    return loss

class Solver:
    def __init__(self):
        self.net, self.quasi = net, quasi
    def predict(self):
        return self.net(x)
    def never_run(self):
        loss = self.net(x).sum()
        loss.backward()
    def loss(self):
        self.quasi.zero_grad()
        loss = (self.predict() - x[:, :1]).square().mean()
        loss.backward()
        log.append(loss.item())
        return loss
    def fit(self):
        self.quasi.step(self.loss)

solver, held = Solver(), functools.partial(closure)
alias, listed = closure, [closure]
"""
STEPS = {
    "in a function": "total = epoch()",
    "a closure": "quasi.step(closure)",
    "a method that is a closure": "solver.fit()",
    "a closure that each pass defines": """
for rows in x.chunk(2):
    def fit_rows():
        quasi.zero_grad()
        loss = (net(rows) - rows[:, :1]).square().mean()  # the error
        loss.backward()
        return loss
    quasi.step(fit_rows)""",
}


def life(shell, snippet, step):
    shell.run(f"{SET_UP}{snippet}")
    for _ in range(10):
        shell.run(f"x.copy_(torch.randn(16, 3))\n{step};")
    return shell["net"].state_dict(), torch.tensor(shell["log"])


def assert_lives_alike(shell, variant, step):
    want = life(shell, "", step)
    got = life(shell, variant.snippet, variant.step or step)
    torch.testing.assert_close(got, want, rtol=1e-2, atol=1e-3)


@pytest.mark.parametrize("kind", STEPS)
def test_its_loss_is_compiled_and_the_function_is_left_as_it_was(shell, device, search, kind):
    shell.run(SET_UP)
    functions = shell["train_step"], shell["closure"], shell["Solver"].loss
    before = [(own.__code__, own.__kwdefaults__) for own in functions]
    report, trials = search(STEPS[kind], start=WITH_LOSS)
    variant = report.variants[0]
    assert "forward_and_loss" in variant.snippet, trials
    assert ("forward_and_loss(rows)" in (variant.step or "")) == ("each pass" in kind)
    assert (variant.status, variant.accuracy.passed) == ("ok", True)
    assert [(own.__code__, own.__kwdefaults__) for own in functions] == before
    assert_lives_alike(shell, variant, STEPS[kind])


@pytest.mark.parametrize("kind", STEPS)
def test_its_lines_are_one_graph(shell, graph_wins, kind):
    shell.run(SET_UP)
    report, trials = graph_wins(STEPS[kind], compiled=kind.startswith("a closure"))
    assert "one CUDA graph" in report.variants[0].label, trials
    assert_lives_alike(shell, report.variants[0], STEPS[kind])
    assert shell["graphed_step"].call.replays >= 10


@pytest.mark.parametrize(
    "step",
    [
        "quasi.step(held)",
        "quasi.step(alias)",
        "quasi.step(listed[0])",
    ],
    ids=["in a partial", "under another name", "in a list"],
)
def test_one_that_a_new_definition_would_not_replace_is_not_cut(shell, device, search, step):
    shell.run(SET_UP)
    report, _ = search(step, start=WITH_LOSS)
    assert "forward_and_loss" not in report.variants[0].snippet


@pytest.mark.parametrize(
    "step", [pytest.param("quasi.step(closure)", marks=pytest.mark.long), "solver.fit()"]
)
def test_a_worker_cuts_it_too(shell, search, step):
    shell["device"] = "cpu"
    shell.run(SET_UP)
    report, trials = search(step, start=WITH_LOSS, in_workers=True)
    assert not any("another process" in note.text for note in report.notes)
    assert "forward_and_loss" in report.variants[0].snippet, trials
