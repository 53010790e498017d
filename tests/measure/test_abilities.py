"""What a GPU can do is read from its own maker's description of it."""

from types import SimpleNamespace

import pytest

from compile_magic.measure.step_facts import abilities_of_gpu


@pytest.mark.parametrize(
    ("architecture", "major", "want"),
    [
        (None, 7, (False, False, False)),
        (None, 9, (True, True, True)),
        ("gfx906", 9, (False, False, False)),
        ("gfx90a:sramecc+:xnack-", 9, (False, True, False)),
        ("gfx942", 9, (True, True, True)),
        ("gfx1030", 10, (False, False, False)),
    ],
)
def test_an_amd_gpu_is_not_judged_by_nvidias_numbers(architecture, major, want):
    gpu = SimpleNamespace(
        gcnArchName=architecture, major=major, minor=0, multi_processor_count=80, total_memory=1
    )
    found = abilities_of_gpu(gpu, is_amd=architecture is not None)
    assert (found.tf32, found.bfloat16, found.float8) == want
