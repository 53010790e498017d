"""Steps as tutorials type them are tuned, and the code trains as the cell does."""

import pytest
import torch

from compile_magic.tune.moves.move import Tried

pytestmark = pytest.mark.slow
SET_UP = """
torch.manual_seed(0)
net = nn.Sequential(nn.EmbeddingBag(50, 8, sparse={sparse}), nn.Linear(8, 1)).to(device)
opt, words = torch.optim.{optimizer}(net.parameters(), 0.01), torch.randint(50, (8, 3)).to(device)
"""
ONE_BATCH = "opt.zero_grad()\nloss = net(words).square().mean()\nloss.backward()\nopt.step()"
MICRO_BATCHES = """
for part in words.chunk(2):
    loss = net(part).square().mean() / 2
    loss.backward()
nn.utils.clip_grad_norm_(net.parameters(), 0.1)
opt.step()
opt.zero_grad()"""


def assert_trains_alike(shell, set_up, variant, step):
    def trained(snippet, lines):
        shell.run(f"{set_up}{snippet}")
        for _ in range(8):
            shell.run(f"words = torch.randint(50, (8, 3)).to(device)\n{lines};")
        return shell["net"].state_dict()

    want = trained("", step)
    torch.testing.assert_close(trained(variant.snippet, variant.step or step), want)


@pytest.mark.parametrize("optimizer", ["SGD", "Adagrad"])
def test_sparse_gradients(shell, device, search, optimizer):
    shell.run(set_up := SET_UP.format(sparse=True, optimizer=optimizer))
    report, trials = search(ONE_BATCH, only=["loss", "fused"], tried=Tried.BOTH)
    assert report.variants[0].accuracy.passed, trials
    assert any(trial.error == 0 for label, trial in trials.items() if "loss compiled" in label)
    assert_trains_alike(shell, set_up, report.variants[0], ONE_BATCH)


@pytest.mark.parametrize("compiled", [False, True])
def test_micro_batches_in_a_graph_add_up_before_the_update(shell, graph_wins, compiled):
    shell.run(set_up := SET_UP.format(sparse=False, optimizer="Adam"))
    report, trials = graph_wins(MICRO_BATCHES, compiled=compiled)
    assert "one CUDA graph" in report.variants[0].label, trials
    assert "opt.step()" in report.step.code
    assert_trains_alike(shell, set_up, report.variants[0], MICRO_BATCHES)
    assert shell["graphed_step"].call.replays >= 4
