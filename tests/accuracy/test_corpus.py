"""A share of the benchmark's corpus: each kind of fault is caught, and right code passes."""

import pytest

from benchmarks import check
from benchmarks.corpus import faults, networks, programs
from benchmarks.corpus.miscompiles import MISCOMPILES


@pytest.mark.parametrize("index", range(len(faults.FAULTS)), ids=[f.name for f in faults.FAULTS])
@pytest.mark.slow
def test_each_planted_fault_is_caught(device, index):
    fault = faults.FAULTS[index]
    network, dtype = list(networks.NETWORKS)[index % 3], list(networks.DTYPES)[index // 3 % 3]
    cell = network, dtype, fault.steps[(index + 1) % len(fault.steps)]
    outcome, reason = check.planted(
        fault.backend, cell, device, 0.25 * (fault.kind == "randomness")
    )
    assert outcome == "caught", reason


@pytest.mark.parametrize("step", networks.STEPS)
def test_the_corpus_passes_without_a_fault(device, step):
    unspoilt = faults.of_result(lambda y: y)
    outcome, reason = check.planted(unspoilt, ("transformer", "bfloat16", step), device, 0.25)
    assert outcome == "passed", reason


def test_stale_weights_are_caught_where_rounding_hides_the_updates(device):
    cell = "transformer", "bfloat16", "training"
    outcome, reason = check.planted(faults.stale("weight"), cell, device)
    assert outcome == "caught"
    assert "does not follow a change to the weights" in reason


@pytest.mark.slow
@pytest.mark.parametrize("index", range(len(MISCOMPILES)), ids=[str(m.number) for m in MISCOMPILES])
def test_real_miscompiles_are_caught(device, index):
    outcome, reason = check.from_the_tracker(index, device)
    if outcome == "not in this torch":
        pytest.skip("this torch compiles it right")
    assert outcome == "caught", reason


@pytest.mark.slow
@pytest.mark.parametrize(
    "cell", [("recurrent", "bfloat16", "training"), ("convolutional", "float16", "generation")]
)
def test_inductors_code_raises_no_false_alarm(device, cell):
    outcome, reason = check.right_network(cell, True, device)
    assert outcome == "passed", reason


@pytest.mark.slow
@pytest.mark.parametrize("name", programs.PROGRAMS)
def test_each_program_gets_its_verdict(device, name):
    program = programs.PROGRAMS[name]
    outcome, reason = check.of_program(name, program.dtypes[0], 1, device)
    assert outcome == ("caught" if program.is_wrong else "passed"), reason
