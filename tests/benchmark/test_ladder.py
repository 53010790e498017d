"""The table of trials never contradicts its winner."""

import pytest

from compile_magic.benchmark.ladder import Ladder


def climbed(*trials):
    """Each is its label, its base, its short speed-up, and its speed over the best before it."""
    ladder = Ladder()
    for label, base, speedup, duel in trials:
        ladder.start(label, label, base)
        ladder.note(label, outcome="slower", speedup=speedup, spent_s=1.0)
        if base is not None:
            ladder.note_duel(label, base, duel)
    return ladder


def test_short_timings_are_put_on_the_scale_of_the_winners_fresh_one():
    ladder = climbed(("a", None, 1.5, None), ("b", "a", 3.0, 2.0), ("c", "b", 2.7, 0.9))
    a, b, c = ladder.trials({"b": 2.4}, "b", won=True)
    assert (a.speedup, b.speedup, c.speedup) == pytest.approx((1.2, 2.4, 2.16))
    assert (a.gain, b.gain, c.gain) == pytest.approx((1.2, 2.0, 0.9))
    assert [trial.is_rung for trial in (a, b, c)] == [True, True, False]
    assert b.outcome == "winner"


def test_a_trial_that_was_not_shown_to_be_faster_has_no_higher_figure():
    ladder = climbed(("a", None, 2.0, None), ("b", "a", 2.2, 1.01))
    _, b = ladder.trials({"a": 1.9}, "a", won=True)
    assert (b.speedup, b.outcome) == (None, "slower")
    assert "level with the best" in b.reason


def test_a_best_trial_that_did_not_win_says_why_its_gain_does_not_count():
    (best,) = climbed(("a", None, 1.1, None)).trials({"a": 1.08}, "a", won=False)
    assert (best.speedup, best.outcome) == (1.08, "slower")
    assert "not beyond the noise" in best.reason
