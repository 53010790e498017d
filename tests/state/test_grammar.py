"""Whatever a step writes, and however: it equals a plain run's, or the report names it.

``STATE_EXAMPLES=2000`` runs more of them.
"""

import os
import random
import re

import pytest

from tests.state.grammar import example
from tests.state.twin import SEEDS
from tests.training.models import EAGER

QUICK_EXAMPLES = 8
EXAMPLES = int(os.environ.get("STATE_EXAMPLES", 100))


def left_by(shell, made, cell):
    shell.run(SEEDS + made.setup)
    try:
        ran = shell.attempt(cell)
    finally:
        shell.run("for handle in handles: handle.remove()")
    probes = made.probes | {"model": "model.weight.tolist()"}
    return ran, {name: eval(probe, shell.ipython.user_ns) for name, probe in probes.items()}


@pytest.mark.parametrize(
    "seed",
    [pytest.param(n, marks=[pytest.mark.slow] * (n >= QUICK_EXAMPLES)) for n in range(EXAMPLES)],
)
@pytest.mark.slow
def test_no_silent_difference_and_no_false_name(shell, record_property, seed):
    made = example(random.Random(seed))
    plain, expected = left_by(shell, made, made.cell)
    assert plain.error is None, plain.text
    ran, actual = left_by(shell, made, f"%%compile_bench {EAGER}\n{made.cell}")
    if ran.error is None:
        said = ran.notes
        assert ran.variant.status != "mismatch", ran.variant.accuracy.reason
    else:
        said = ran.usage_error
        assert "would use up your data" in said
    warnings = " ".join(re.findall(r"The repeats \w+ (`.*?`), (?:which|and there)", said))
    differing = {name for name in expected if actual[name] != expected[name]}
    named = set(re.findall(r"`([a-z]+)", warnings))
    assert named == differing, made.setup[-500:] + said
    record_property("outcome", "refused" if ran.error else "named" if named else "put back")
