"""How near a winner is to the hardware's limits."""

from dataclasses import replace

import pytest
import torch

from compile_magic.compiler.arithmetic import work_of
from compile_magic.explain.limits import limit_text
from compile_magic.report.model import TimeSplit, Variant
from tests.explain.measured import measurements, op

WINNER = Variant(label="inductor", backend="inductor", status="ok", median_s=0.5)


def text(operations, weight_bytes, winner=WINNER):
    ops = [replace(op("mm", 0.1), operations=operations, weight_bytes=weight_bytes)]
    run = measurements(ops=ops, run={"arithmetic_ceiling": ("bfloat16", 1000.0)})
    environment = replace(run.environment, bandwidth_bytes_per_s=100.0)
    return limit_text(winner, replace(run, environment=environment))


@pytest.mark.parametrize(
    ("operations", "weight_bytes", "said"),
    [
        (400, 5, "about 80% of the arithmetic that a large one in bfloat16 gets"),
        (50, 30, "weights uses about 60% of the memory's speed"),
        (50, 300, "about 10% of the arithmetic"),  # a cache must have held those weights
    ],
)
def test_the_nearer_limit_is_given(operations, weight_bytes, said):
    assert said in text(operations, weight_bytes)


def test_with_no_products_there_is_only_the_busy_share():
    assert text(0, 0) == ""
    busy = replace(WINNER, split=TimeSplit(kernel_s=0.4))
    assert text(0, 0, busy) == "As for the hardware, the GPU is busy for 80% of the step."


def test_a_product_counts_its_arithmetic_and_its_weight_alone():
    x, weight = torch.ones(2, 3), torch.nn.Parameter(torch.ones(5, 3))
    assert work_of(torch.ops.aten.mm.default, (x, weight.T), {}, x @ weight.T) == (60, 60)
    assert work_of(torch.ops.aten.sin.default, (weight,), {}, weight.sin()) == (0, 0)
