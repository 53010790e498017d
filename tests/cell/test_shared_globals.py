"""A function that reads the cell's variables as globals gets the values of each repeat's turn."""

import pytest

from tests.state.twin import bench_like_a_plain_run

FLAGS = "--backend noting --no-dynamic --repeat 2 --no-profile"
SET_UP = """
import builtins
net, data = nn.Linear(3, 1), torch.randn(7, 3)
opt = torch.optim.SGD(net.parameters(), 0.1)

def noting(graph, inputs):
    builtins.compiled_for.append(inputs[-1].shape[0])
    return graph

def closure():
    opt.zero_grad()
    loss = net(rows).sum()
    loss.backward()
    return loss

def outer():
    opt.step(closure)

class Trainer:
    def step(self):
        opt.step(closure)

trainer = Trainer()
"""
CELLS = {
    "the loop's variable": "for rows in data.split(4):\n    opt.step(closure)",
    "made in the loop": "for part in data.split(4):\n    rows = 2 * part\n    outer()",
    "unpacked": "for i, rows in enumerate(data.split(4)):\n    trainer.step()",
    "after a comprehension's of that name": (
        "for part in data.split(4):\n"
        "    kept = [net(rows) for rows in [part]]\n"
        "    rows = part\n"
        "    outer()"
    ),
}


@pytest.fixture
def compiled_for(monkeypatch):
    """The batch sizes. They are kept out of the notebook, whose state is put back."""
    monkeypatch.setattr("builtins.compiled_for", sizes := [], raising=False)
    return sizes


@pytest.mark.parametrize("kind", CELLS)
def test_each_batch_reaches_the_model_and_the_last_is_left(shell, compiled_for, kind):
    ran = bench_like_a_plain_run(shell, SET_UP, CELLS[kind], FLAGS)
    assert (ran.variant.accuracy.passed, set(compiled_for)) == (True, {4, 3})
    assert len(shell["rows"]) == 3


@pytest.mark.parametrize("loss", ["error()", "out.sum() + error()"])
def test_a_loss_that_reads_the_models_output_as_a_global_is_part_of_the_step(shell, loss):
    set_up = f"{SET_UP}\ndef error(): return out.square().mean()"
    cell = f"opt.zero_grad()\nout = net(data)\nloss = {loss}\nloss.backward()\nopt.step()"
    ran = bench_like_a_plain_run(shell, set_up, cell)
    assert (ran.report.step.code, ran.variant.accuracy.passed) == (cell, True)
    assert "net.weight.grad" in {value.name for value in ran.variant.accuracy.outputs}


def test_a_local_variable_of_the_same_name_is_not_handed_on(shell, compiled_for):
    shell.run(f"{SET_UP}\nrows = data")
    shell.run("""
        def train():
            for _ in range(12):
                rows = data[:2]
                (net.bias * rows).sum().backward()
                opt.step(closure)
    """)
    shell.bench("train()", FLAGS)
    assert set(compiled_for) == {7}
