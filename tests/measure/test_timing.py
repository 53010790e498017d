import contextlib

import pytest

from compile_magic.measure import timing


class Runner:
    """Notes its calls, and counts a compile on each of the given ones."""

    def __init__(self, name, log, compiles_on=()):
        self.name, self.log, self.compiles_on = name, log, compiles_on
        self.calls = self.compiles = 0

    @contextlib.contextmanager
    def active(self):
        yield self.run

    def run(self):
        self.calls += 1
        self.compiles += self.calls in self.compiles_on
        self.log.append(self.name)


def test_each_round_has_both_in_a_random_order_after_a_reset():
    log = []
    clock = timing.Clock(reset=lambda: log.append("reset"), may_batch=False)
    samples = timing.interleave([Runner(n, log) for n in "ab"], [1, 1], clock, repeat=60)
    assert [len(own.times_s) for own in samples] == [60, 60]
    assert set(log[::2]) == {"reset"}
    assert set(zip(log[1::4], log[3::4], strict=True)) == {("a", "b"), ("b", "a")}


def test_short_calls_are_batched_unless_they_change_state():
    assert timing.Clock().batch_for(1e-5) > 100
    assert [timing.Clock(queued=True).batch_for(2**-n) for n in (13, 9, 7, 4)] == [66, 8, 4, 1]
    assert timing.Clock().batch_for(1.0) == timing.Clock(may_batch=False).batch_for(1e-5) == 1


@pytest.mark.parametrize(("call_s", "untimed"), [(1e-3, 5), (2.5e-3, 3), (20e-3, 1), (0.1, 0)])
def test_a_short_step_runs_untimed_after_each_switch(call_s, untimed):
    log = []
    clock = timing.Clock(reset=lambda: log.append("reset"), may_batch=False)
    (samples,) = timing.interleave([Runner("a", log)], [call_s], clock, repeat=4)
    assert len(samples.times_s) == 4
    assert log == ["reset", "a"] * 4 * (untimed + 1)


def test_a_round_that_compiles_is_thrown_away():
    late = Runner("b", [], compiles_on={3})
    samples = timing.interleave([Runner("a", []), late], [1, 1], timing.Clock(), repeat=5)
    assert (len(samples[1].times_s), late.calls) == (5, 6)


def test_warming_up_outlasts_late_compiles_and_gives_up_on_endless_ones():
    late = Runner("b", [], compiles_on={1, 3})
    timing.warm_up(late, timing.Clock(), least=3, calls=0)
    assert late.calls == 6
    with pytest.raises(timing.KeepsCompiling):
        timing.warm_up(Runner("b", [], compiles_on=range(999)), timing.Clock(), least=1)


@pytest.mark.parametrize(("most_s", "rounds"), [(0.0, 3), (60.0, 10)])
def test_past_its_budget_it_may_go_on_for_the_rounds_of_a_verdict(most_s, rounds):
    runners = [Runner(name, []) for name in "ab"]
    samples = timing.interleave(runners, [1, 1], timing.Clock(), budget_s=0, most_s=most_s)
    assert [len(own.times_s) for own in samples] == [rounds, rounds]
