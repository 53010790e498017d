"""The arithmetic of a pass, on a clock that the test moves."""

import pytest

from compile_magic.loop.passes import BETWEEN_RUNS, Passes
from compile_magic.measure.looped import Looped, Part


def test_the_gap_between_runs_is_shared_among_the_passes():
    now = [0.0]
    passes = Passes(lambda: now[0])
    for _ in range(3):
        now[0] += 3  # the first pass, which is seen only in part
        for _ in range(4):
            passes.next_pass(1)
            now[0] += 1
            passes.loaded(1)
            passes.at(2)
            now[0] += 2
        passes.next_pass(1)
        passes.end_run()
        now[0] += 10
    found = {key: time_s for key, time_s in passes.mean_s({2: "step"}).items() if time_s}
    assert found == {("data", 1): 1, ("step", 2): 2, ("other", BETWEEN_RUNS): pytest.approx(2.2)}


@pytest.mark.parametrize(
    ("parts", "step_s", "on_gpu", "after_s"),
    [
        ({"data": 97, "step": 3}, 3, False, 98.5),
        ({"step": 100}, 10, False, 93.5),  # most of the step's line is other work
        ({"data": 1, "step": 2, "wait": 7}, 9, True, 5.5),
        ({"data": 10, "step": 2}, 8, True, 11),  # the GPU was hidden behind the loader
    ],
)
def test_a_pass_with_a_step_twice_as_fast(parts, step_s, on_gpu, after_s):
    own = [Part(kind, time_s, ("f", 1)) for kind, time_s in parts.items()]
    looped = Looped(position=("f", 1), passes=8, parts=own, steps_per_pass=1)
    assert looped.time_with_s(2, step_s, on_accelerator=on_gpu) == pytest.approx(after_s)
