"""The check's rounds and the recording of arguments, with torch's own ops as the kernels."""

import threading

import pytest
import torch

from compile_magic.accuracy.values import Tolerance
from compile_magic.compiler.inductor.wrapper import Definition
from compile_magic.lab import inputs
from compile_magic.lab.arena import Arena
from compile_magic.lab.check import EditCheck, Harmed
from compile_magic.measure import arguments
from compile_magic.measure.tried import Harm, Inputs


def recorded(signature, *given, body=""):
    definition = Definition("k", "cpp", f'extern "C" void kernel({signature})\n{{\n{body}\n}}', "")
    recording = arguments.Recording([], kernels=1)
    recording.add("key", definition, given)
    return recording.read("key", "k")


def passed(call, original, edit, tolerance=None, synchronize=lambda: None):
    """For each round, whether every buffer passed."""
    arena, results = Arena(call), {}
    launches = (lambda kernel=kernel: kernel(*arena.arguments) for kernel in (original, edit))
    check = EditCheck(arena, *launches, synchronize, tolerance or Tolerance())
    for kind in Inputs:
        inputs.fill(arena, kind)
        compared = check.compare(kind, check.run_edit(kind))
        results[kind] = all(item.value.result.passed for item in compared)
    return results


def one_to_one(x, out=None):
    out = torch.empty_like(x) if out is None else out
    return recorded("const float* in_ptr0, float* out_ptr0", x, out)


def test_offsets_strides_aliasing_and_alignment_are_kept():
    base = torch.arange(200.0)
    given = base[3:63].view(6, 10).t(), base[10:20], base[101:105], 7
    call = recorded("const float* in_ptr0, float* out_ptr0, const float* in_ptr1, long n", *given)
    arena = Arena(call)
    inputs.fill(arena, Inputs.GIVEN)
    for made, tensor in zip(arena.arguments[:3], given, strict=False):
        assert torch.equal(made, tensor)
        assert (made.stride(), made.data_ptr() % 256) == (tensor.stride(), tensor.data_ptr() % 256)
    arena.arguments[1][0] = -1
    assert (len(call.buffers), arena.arguments[0][7, 0], arena.arguments[3]) == (2, -1, 7)


def test_a_large_buffer_is_sampled_in_whole_rows_and_a_small_one_kept(monkeypatch):
    monkeypatch.setattr(arguments, "MOST_BYTES", 50_000)
    table, ids = torch.arange(7.0).repeat(10_000, 1), torch.arange(100)
    call = recorded("const float* in_ptr0, const long* in_ptr1", table, ids)
    assert [buffer.is_sampled for buffer in call.buffers] == [True, False]
    assert sum(len(buffer.data) for buffer in call.buffers) <= 50_000
    arena = Arena(call)
    inputs.fill(arena, Inputs.GIVEN)
    assert torch.equal(arena.arguments[0], table)


@pytest.mark.parametrize("kind", list(Inputs))
def test_indexes_stay_valid_and_distinct(kind):
    arena = Arena(recorded("const long* in_ptr0", torch.arange(5, 55)))
    inputs.fill(arena, kind)
    assert sorted(arena.arguments[0].tolist()) == list(range(5, 55))


def test_an_output_that_is_read_too_keeps_what_it_held():
    call = recorded("float* out_ptr0", torch.ones(4), body="atomic_add(&out_ptr0[0], 1);")
    arena = Arena(call)
    inputs.fill(arena, Inputs.GIVEN)
    assert arena.arguments[0].tolist() == [1] * 4


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_rounding_passes_and_three_percent_does_not(dtype):
    call = one_to_one(torch.randn(64, 512).to(dtype), torch.empty(64, dtype=dtype))
    wide = torch.promote_types(dtype, torch.float32)

    def total(x, out):
        out.copy_(x.to(wide).sum(1))

    def in_another_order(x, out):
        out.copy_(x.to(wide).flip(1).view(64, 32, 16).sum(1).sum(1))

    def too_large(x, out):
        out.copy_(x.to(wide).sum(1) * 1.03)

    assert all(passed(call, total, in_another_order).values())
    assert not any(passed(call, total, too_large).values())
    assert all(passed(call, total, too_large, Tolerance(rtol=0.05)).values())


def test_a_softmax_that_overflows_fails_on_large_inputs_alone():
    results = passed(
        one_to_one(torch.randn(32, 128)),
        lambda x, out: out.copy_(x.softmax(1)),
        lambda x, out: out.copy_(x.exp() / x.exp().sum(1, keepdim=True)),
    )
    assert [kind for kind, is_right in results.items() if not is_right] == [Inputs.LARGE]


@pytest.mark.parametrize("dtype", [torch.bool, torch.int64, torch.float16])
def test_one_element_left_out_is_caught(dtype):
    call = one_to_one(torch.ones(100), torch.zeros(100, dtype=dtype))
    results = passed(call, lambda x, out: out.zero_(), lambda x, out: out[1:].zero_())
    assert not any(results.values())


def test_a_templates_operand_is_an_input_although_its_name_does_not_say_so():
    call = recorded("float* arg_A, float* out_ptr0", torch.ones(8), torch.empty(8))
    with pytest.raises(Harmed) as caught:
        passed(call, lambda a, out: out.copy_(a * 2), lambda a, out: out.copy_(a.mul_(2)))
    assert (caught.value.fault.harm, caught.value.fault.buffer) == (Harm.CHANGES_INPUT, "arg_A")


def test_a_write_before_the_start():
    def early(x, out):
        out.as_strided((10,), (1,), out.storage_offset() - 2).fill_(1.1)

    with pytest.raises(Harmed) as caught:
        passed(one_to_one(torch.ones(8)), lambda x, out: out.fill_(1.1), early)
    assert caught.value.fault.harm is Harm.WRITES_OUTSIDE
    assert -8 <= caught.value.fault.offset_bytes < -4


def test_work_that_ends_only_when_the_whole_device_is_awaited():
    threads = []

    def queued(x, out):
        threads.append(threading.Thread(target=out.copy_, args=(x,)))

    def synchronize():
        threads[-1].start()
        threads[-1].join()

    with pytest.raises(Harmed) as caught:
        passed(one_to_one(torch.ones(8)), lambda x, out: out.copy_(x), queued, None, synchronize)
    assert (caught.value.fault.harm, caught.value.fault.buffer) == (Harm.WRITES_LATE, "out_ptr0")


@pytest.mark.gpu
def test_work_on_a_side_stream():
    side = torch.cuda.Stream()

    def aside(x, out):
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            torch.cuda._sleep(200_000_000)
            out.copy_(x)

    call = one_to_one(torch.ones(1024, device="cuda"))
    with pytest.raises(Harmed) as caught:
        passed(call, lambda x, out: out.copy_(x), aside, None, torch.cuda.synchronize)
    assert caught.value.fault.harm is Harm.WRITES_LATE
