import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from compile_magic.measure.statistics import break_even_calls, compare, t_quantile


def noisy(generator, count, scale=1.0, noise=0.02):
    return [scale * generator.lognormvariate(0, noise) for _ in range(count)]


@pytest.mark.parametrize(("freedom", "table"), [(1, 12.706), (4, 2.776), (9, 2.262), (30, 2.042)])
def test_t_matches_the_tables(freedom, table):
    assert t_quantile(0.05, freedom) == pytest.approx(table, abs=1e-3)


@pytest.mark.parametrize(
    ("scale", "noise", "verdict"),
    [
        (1 / 1.05, 0.02, "faster"),
        (1.05, 0.02, "slower"),
        (1.0, 0.02, "no_difference"),
        (1 / 1.01, 0.001, "no_difference"),
        (1.0, 0.5, "inconclusive"),
    ],
)
def test_a_verdict_needs_certainty_and_a_gap_of_two_percent(scale, noise, verdict):
    generator = random.Random(0)
    result = compare(noisy(generator, 40, 1, noise), noisy(generator, 40, scale, noise))
    assert result.verdict == verdict


def test_equal_steps_are_rarely_told_apart_and_the_interval_covers_the_truth():
    generator = random.Random(1)
    results = [compare(*(noisy(generator, 20, 1, 0.2) for _ in "ab")) for _ in range(200)]
    assert sum(result.verdict in ("faster", "slower") for result in results) <= 2
    assert sum(result.interval[0] <= 1 <= result.interval[1] for result in results) >= 184


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(st.tuples(*[st.floats(1e-7, 10)] * 2), min_size=2, max_size=30))
def test_the_interval_holds_the_estimate_and_agrees_with_the_verdict(rounds):
    result = compare(*zip(*rounds, strict=True))
    low, high = result.interval
    assert low <= result.speedup <= high
    assert result.verdict != "faster" or low > 1
    assert result.verdict != "slower" or high < 1


def test_a_wide_gap_is_a_verdict_though_the_slow_side_is_noisy():
    eager = [0.95, 1.23, 1.55]
    assert compare(eager, [0.08] * 3).verdict == "faster"
    assert compare([0.08] * 3, eager).verdict == "slower"
    assert compare(eager, [0.6] * 3).verdict == "inconclusive"


def test_break_even():
    assert break_even_calls(10.0, 0.75, 0.5) == 40
    assert break_even_calls(10.0, 0.5, 0.75) is None


@pytest.mark.parametrize(
    ("rounds", "call_s", "verdict"),
    [
        (4, 1e-3, "inconclusive"),
        (9, 1e-3, "inconclusive"),
        (10, 1e-3, "faster"),
        (5, 9.0, "faster"),
        (3, 0.05, "faster"),
        (3, 0.01, "inconclusive"),
    ],
)
def test_no_verdict_comes_from_too_few_rounds(rounds, call_s, verdict):
    generator = random.Random(2)
    eager, compiled = noisy(generator, rounds, call_s), noisy(generator, rounds, call_s / 6)
    assert compare(eager, compiled).verdict == verdict
