"""What an edit does to the step, from measurements that are built by hand."""

from dataclasses import replace

import pytest

from compile_magic.backends.code import Code
from compile_magic.explain.lab import gains_of_edits
from tests.explain.measured import measurements, samples


def gains(edited_s, **fields):
    run = measurements(0.5)
    (plain,) = run.variants
    other_mode = replace(
        plain, mode="max-autotune", code=Code(lines=("another",)), samples=samples(0.1)
    )
    edited = replace(plain, edits=("mine",), samples=samples(edited_s), **fields)
    return [f.text for f in gains_of_edits(replace(run, variants=[other_mode, edited, plain]))]


@pytest.mark.parametrize(
    ("edited_s", "words"),
    [
        (0.4, "500 ms → 400 ms. 1.25× faster"),
        (0.5, "500 ms → 500 ms. No difference"),
        (1.0, "500 ms → 1.00 s. Slower: 0.50× the speed without"),
    ],
)
def test_an_edit_is_set_against_its_own_configuration(edited_s, words):
    (text,) = gains(edited_s)
    assert text.startswith(f"Adding `mine` to `inductor`: {words}")


def test_a_wrong_edit_gains_nothing():
    assert gains(0.1, status="mismatch") == []
