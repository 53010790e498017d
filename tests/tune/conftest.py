from dataclasses import replace

import pytest
import torch

from compile_magic import cli, load
from compile_magic.backends.config import Config
from compile_magic.tune import moves
from compile_magic.tune import search as searching
from compile_magic.tune.moves.move import Tried

EVERY_MOVE = moves.MOVES


@pytest.fixture
def search(shell, monkeypatch):
    """A search among some moves alone, with a backend that compiles quickly.

    It runs in this process, to spare the workers' start, unless ``in_workers``. The cell may be a
    script's path.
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
        flags = f"--tune --time 0.2 {flags}"
        if cell.endswith(".py"):
            cli.main(["bench", cell, *flags.split(), "--save", f"{cell}.json"])
        report = load(f"{cell}.json") if cell.endswith(".py") else shell.bench(cell, flags).report
        return report, {t.label.removeprefix("aot_eager, "): t for t in report.tuning.trials}

    yield run
    torch.compiler.reset()


@pytest.fixture
def graph_wins(search, graphing, monkeypatch):
    """A search in which a graph always wins, since a recording of ops is no faster than they."""
    on_any_device = [
        replace(move, obstacles=move.obstacles[1:], gain=lambda shares: 1.0)
        for move in (moves.WHOLE_GRAPH, moves.BUCKETS, moves.GRAPH_ALONE)
    ]
    monkeypatch.setattr(searching, "with_no_compiler", lambda outcome, best: outcome)
    for name in ("SHORT_TIMING_S", "_MOST_FOR_A_VERDICT_S"):  # no timing decides anything here
        monkeypatch.setattr(f"compile_magic.tune.trials.{name}", 0.01)

    def run(cell, flags="", *, compiled=False, **options):
        def finalists(self):
            timed = [a for a in self.attempts if a.speedup and a.config.rewrites.is_graphed]
            return [a for a in timed if a.config.is_compiled == compiled][:1] or plain(self)

        monkeypatch.setattr(searching.Search, "_finalists", finalists)
        monkeypatch.setattr("compile_magic.tune.trials.Trials._timed_afresh", in_this_order)
        return search(
            cell, flags, only=["loss"] * compiled, more=on_any_device, tried=Tried.BOTH, **options
        )

    def in_this_order(self, variants, *_):
        self._experiment.time(variants, repeat=5)
        return variants

    plain = searching.Search._finalists
    return run
