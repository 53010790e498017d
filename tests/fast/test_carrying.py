"""Tensors that a graphed step keeps in attributes or globals, and that are new at each call."""

import types

import pytest
import torch
from torch import nn

from compile_magic import fast

pytestmark = pytest.mark.filterwarnings("error:fast.graphed")
SETTLED = 9
"""By this call, a graph is replayed."""


class Recurrent(nn.Module):
    """It keeps a hidden state, assigns a buffer anew, and stores what it has worked out."""

    def __init__(self):
        super().__init__()
        self.cell, self.head = nn.Linear(3, 3), nn.utils.spectral_norm(nn.Linear(3, 2))
        self.register_buffer("mean", torch.zeros(3))
        self.state = self.scores = self.latest = self.before = None

    def forward(self, x):
        h, c = self.state or (torch.zeros_like(x), torch.ones_like(x))
        h = (self.cell(x - self.mean) + h.detach()[:1] * c[:1]).tanh()
        self.state = h, c[:1] * 0.9 + h.detach()[:1] * 0.1
        if self.training:
            self.mean = 0.9 * self.mean + 0.1 * x.mean(0)
        self.before, self.latest = self.latest, x
        self.scores = self.head(h).softmax(1)
        return self.scores[:, 0].mean()


class Trainer:
    def __init__(self, device):
        torch.manual_seed(0)
        self.net = Recurrent().to(device)
        self.opt, self.step = torch.optim.Adam(self.net.parameters(), 0.01), 0

    def update(self):
        self.opt.zero_grad()
        self.loss = self.net(self.batch)
        self.loss.backward()
        self.opt.step()

    def held(self):
        net = self.net
        return self.loss, net.state, net.scores, net.head.weight, net.before, net.state_dict()


class Twins:
    def __init__(self, device):
        self.sides, self.device, self.kept = [Trainer(device), Trainer(device)], device, []
        self.graphed = fast.graphed(self.sides[0].update)

    def run(self, count=SETTLED, rows=4):
        """Says how many of the calls were replays."""
        before, ours = self.graphed.call.replays, self.sides[0]
        for _ in range(count):
            batch = torch.randn(rows, 3, device=self.device)
            for side in self.sides:
                side.batch, side.step = batch, side.step + 1
                side.update()
            torch.testing.assert_close(*(s.held() for s in self.sides), rtol=1e-3, atol=1e-4)
            assert ours.net.latest is batch
            new = ours.loss, ours.net.mean, ours.net.scores
            self.kept += [(own, own.detach().clone()) for own in new]
        return self.graphed.call.replays - before


def test_they_are_read_and_stored_by_replays_and_never_written_over(graphing):
    twins = Twins(graphing)
    twins.run(2 * SETTLED)
    assert twins.run() == SETTLED
    assert all(own.equal(was) for own, was in twins.kept)


LATER = {
    "a reset": lambda net: setattr(net, "state", None),
    "other values": lambda net: setattr(net, "mean", net.mean + 1),
    "a checkpoint": lambda net: net.load_state_dict({"mean": torch.ones(3)}, strict=False),
    "eval": lambda net: net.eval(),
}


@pytest.mark.parametrize("change", LATER)
def test_what_is_done_to_one_between_calls_is_followed(graphing, change):
    twins = Twins(graphing)
    assert twins.run(2 * SETTLED)
    for side in twins.sides:
        side.net.mean = side.net.mean.clone()  # the earlier ones are kept, to be compared
        LATER[change](side.net)
    assert twins.run()


def test_a_short_batch_between_full_ones(graphing):
    twins = Twins(graphing)
    twins.run(2 * SETTLED)
    assert (twins.run(1, rows=2), twins.run(4) > 0) == (0, True)


def test_a_global_that_it_assigns(graphing):
    scope = {"__name__": "__main__", "total": torch.zeros(2, device=graphing)}
    exec("def add(x):\n    global total\n    total = total + x", scope)
    add = fast.graphed(scope["add"])
    for _ in range(20):
        add(torch.ones(2, device=graphing))
    assert (scope["total"].tolist(), add.call.replays > 10) == ([20, 20], True)


def test_one_that_a_backward_pass_is_yet_to_reach_gets_its_gradient(graphing):
    weight = nn.Parameter(torch.ones(2, device=graphing))
    box = types.SimpleNamespace(features=None)
    head = nn.Parameter(torch.ones(2, device=graphing))
    learn = fast.graphed(lambda: (box.features * head).sum().backward())
    for turn in range(2 * SETTLED):
        box.features = torch.full((2,), float(turn), device=graphing)
        learn()
    assert learn.call.replays
    box.features = 3 * weight
    learn()
    assert weight.grad.tolist() == [3, 3]


def test_one_that_is_stored_before_its_backward_pass_rules_a_graph_out(graphing):
    net, box = nn.Linear(2, 1).to(graphing), types.SimpleNamespace()
    forward = fast.graphed(lambda x: setattr(box, "out", net(x).sum()))

    def learn():
        for _ in range(2 * SETTLED):
            forward(torch.ones(2, device=graphing))
            box.out.backward()

    with pytest.warns(match="fast.graphed runs"):
        learn()
    assert net.bias.grad == 2 * SETTLED


def test_a_table_that_is_replaced_once_is_not_copied_at_each_call(graphing):
    box = types.SimpleNamespace(table=torch.zeros(2, device=graphing))
    look_up = fast.graphed(lambda x: x + box.table)
    for turn in range(40):
        if turn % 12 == 0:
            box.table = box.table + 1
        assert look_up(torch.zeros(2, device=graphing))[0] == 1 + turn // 12
    assert len(look_up.call.latest.inputs.copies) == 1


def test_weights_that_are_frozen_between_calls_get_their_gradients(graphing):
    judge = nn.Linear(2, 1).to(graphing).requires_grad_(False)

    @fast.graphed
    def gradients(x):
        judge.requires_grad_(True)
        judge(x).sum().backward()
        judge.requires_grad_(False)

    for turn in range(2 * SETTLED):
        judge.zero_grad()
        gradients(torch.full((2,), float(turn), device=graphing))
        assert judge.weight.grad.tolist() == [[turn, turn]]
    assert gradients.call.replays
