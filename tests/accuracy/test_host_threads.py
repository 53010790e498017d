"""Answers are compared on one thread, so that workers side by side do not stall each other."""

import psutil
import pytest
import torch

from compile_magic.accuracy.deviation import Answer, Sample, deviation
from compile_magic.accuracy.distance import typical_size
from compile_magic.workers.worker import run_alone

NUMBERS = 200_001


def sample(value, dtype):
    """Made from bytes, since torch would fill so large a tensor with all its threads."""
    one = bytes(torch.tensor([value], dtype=dtype).view(torch.uint8).tolist())
    values = torch.frombuffer(bytearray(one * NUMBERS), dtype=dtype)
    return Sample(values, values.shape, 1)


def compare_large_answers(channel):
    torch.set_num_threads(2)
    threads, errors = [psutil.Process().num_threads()], []
    for dtype in (torch.float32, torch.bfloat16):
        actual = sample(4, dtype).minus(sample(1, dtype))
        answers = Answer({"output": [actual]}), Answer({"output": [sample(2, dtype)]})
        errors.append(deviation(*answers).error)
        assert typical_size(actual.values) == 3
    threads.append(psutil.Process().num_threads())
    actual.values.neg()
    return errors, *threads, psutil.Process().num_threads()


@pytest.mark.slow
def test_comparing_large_answers_starts_no_thread():
    errors, before, after, after_a_whole_op = run_alone(compare_large_answers)
    assert errors == pytest.approx([0.5, 0.5])
    assert before == after < after_a_whole_op
