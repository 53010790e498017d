"""A share of the benchmark's cells, each against a twin process: every effect, place and flag."""

import sys
import types

import pytest

from benchmarks import harm
from benchmarks.corpus.effects import EFFECTS, FLAGS, MOMENTS, PLACES, Case

CASES = [
    Case(effect, [*PLACES][n % len(PLACES)], [*MOMENTS][n % len(MOMENTS)], [*FLAGS][n % len(FLAGS)])
    for n, effect in enumerate(EFFECTS)
]


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case.effect}, {case.flag}")
def test_the_world_is_that_of_one_plain_run(case, monkeypatch):
    monkeypatch.setitem(sys.modules, "__main__", types.ModuleType("__main__"))  # not a shell's
    is_same, result, why = harm.outcome_of(case)
    assert (is_same, result) == (True, "checked"), why
