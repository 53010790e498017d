import pytest
import torch

from compile_magic.backends.config import Config
from compile_magic.tune import moves
from compile_magic.tune.moves.move import Tried

EVERY_MOVE = moves.MOVES


@pytest.fixture
def search(shell, monkeypatch):
    """A search among some moves alone, with a backend that compiles quickly.

    It runs in this process, to spare the workers' start, unless ``in_workers``.
    """

    def run(
        cell, flags="", *, only=(), more=(), start=None, in_workers=False, tried=Tried.COMPILED
    ):
        start = start or Config(backend="aot_eager", backend_name="aot_eager")
        chosen = [m for m in EVERY_MOVE if m.name.startswith((*only, "dynamic"))]
        monkeypatch.setattr("compile_magic.tune.trials._LEAST_EMULATED_GAIN", 0)
        monkeypatch.setattr("compile_magic.tune.tuning._what_may_be_tried", lambda _: tried)
        monkeypatch.setattr(moves, "MOVES", (*more, *chosen))
        monkeypatch.setattr("compile_magic.running.cell.configs_of", lambda *_: [start])
        if not in_workers:
            monkeypatch.setattr("compile_magic.benchmark.sending.room_for_workers", lambda _: 0)
        flags = flags.replace("--profile", "") if "--profile" in flags else f"--no-profile {flags}"
        report = shell.bench(cell, f"--tune --time 0.2 {flags}").report
        return report, {t.label.removeprefix("aot_eager, "): t for t in report.tuning.trials}

    yield run
    torch.compiler.reset()
