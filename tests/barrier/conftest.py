"""A shell in an empty folder, and a training step with some lines of the test's own."""

import textwrap

import pytest

from tests.training.models import EAGER

SETUP = """
import os, threading, time
model, x = nn.Sequential(nn.Linear(4, 4), nn.Tanh()), torch.randn(3, 4)
opt, turn = torch.optim.SGD(model.parameters(), 0.1), 0
"""
STEP = """
def step():
    global turn
    opt.zero_grad(); loss = model(x).square().mean(); loss.backward(); opt.step(); turn += 1
"""


@pytest.fixture
def train(shell, tmp_path, monkeypatch):
    """Benchmarks ``step()``, which ends with ``lines``, and asserts that the whole was checked."""
    monkeypatch.chdir(tmp_path)

    def train(setup, lines, cell="step()", flags=EAGER, *, is_whole=True):
        body = textwrap.indent(textwrap.dedent(lines).strip(), "    ")
        shell.run(f"{SETUP}{textwrap.dedent(setup)}{STEP}{body}")
        ran = shell.bench(cell, flags)
        assert ran.variant.accuracy.passed, ran.variant.accuracy.reason
        assert ("Only `" not in ran.notes) == is_whole, ran.notes
        return ran

    return train
