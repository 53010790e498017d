"""Apple's MPS, which none of this has run on.

``record_for_mps`` wrote the wrappers with Inductor's own code generator, from fake tensors on
Linux: ``metal`` with torch 2.14, and ``metal-2.8`` with torch 2.8.
"""

import pytest
import torch
from torch.utils._pytree import tree_map_only

from compile_magic.accuracy.distance import distance, typical_size
from compile_magic.compiler import profiler
from compile_magic.compiler.captured import Capture, Graph
from compile_magic.compiler.inductor import binaries
from compile_magic.compiler.inductor.probe import define_marked
from compile_magic.compiler.inductor.wrapper import parse
from compile_magic.compiler.observed import Launched
from compile_magic.compiler.reference import Widening, in_float64
from compile_magic.explain.own_compile import explain_own
from compile_magic.explain.selection import selected
from compile_magic.magics.kernel_files import write_kernels
from compile_magic.measure.measurements import OwnCompile
from compile_magic.report.model import Environment
from compile_magic.settings import ShowSettings
from tests.compiler.recordings import wrapper

BOTH_FORMS = pytest.mark.parametrize("name", ["metal", "metal-2.8"])


@BOTH_FORMS
def test_metal_kernels_are_listed_shown_and_saved(name, tmp_path):
    code = wrapper(name)
    graph, parsed = Graph((0, 0), "", wrappers=[code]), parse(code.code)
    built = {(code.path, key): binaries.describe(d, None) for key, d in parsed.definitions.items()}
    own = OwnCompile(
        environment=Environment(torch="2", device="mps:0", device_name="Apple GPU", threads=1),
        capture=Capture(graphs=[graph]),
        launched=[Launched(graph, code, launch) for launch in parsed.launches],
        binaries=built,
    )
    run = selected(explain_own(own), ShowSettings(stage=("all",)))
    kernels = run.report.variants[0].kernels
    assert [(kernel.language, kernel.category) for kernel in kernels] == [
        ("metal", "pointwise"),
        ("extern", "matmul"),
        ("metal", "reduction"),
    ]
    body = run.report.sources[kernels[2].source_id].split("\n")[kernels[2].body_line - 1 :]
    assert body[0].startswith("kernel void generated_kernel")
    assert run.report.summary.startswith("2 Metal kernels, 1 library call")
    assert "metal::precise::sin" in str(run.report)
    write_kernels(run, str(tmp_path))
    assert [path.suffix for path in tmp_path.iterdir()] == [".metal"] * 2


@BOTH_FORMS
def test_the_probe_reaches_each_launch(name):
    lines = []
    scope = {
        "__launch__": lambda line, *args, **kwargs: lines.append(line),
        "empty_strided": lambda *args, **kwargs: None,
        "assert_size_stride": lambda *args: None,
        "extern_kernels": torch,
        "torch": torch,
    }
    parsed = parse(wrapper(name).code)
    scope |= dict.fromkeys(parsed.definitions, type("Library", (), {"generated_kernel": None}))
    define_marked(wrapper(name), scope)
    scope["call"]([None, None])
    assert lines == [launch.line for launch in parsed.launches]
    assert len(lines) == 3


def test_the_profiler_is_not_asked_for_what_it_cannot_see():
    with pytest.raises(LookupError, match="no kernels on mps"):
        profiler.traced(pytest.fail, torch.device("mps"))


class OnMps(torch.Tensor):
    """Numbers on the CPU that claim to be on MPS, and refuse float64 as it does."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, numbers):
        if numbers.dtype == torch.float64:
            raise TypeError("Cannot convert a MPS Tensor to float64 dtype")
        # A build without MPS cannot hold its device, so "meta" stands in below Python.
        made = cls._make_wrapper_subclass(cls, numbers.shape, dtype=numbers.dtype, device="meta")
        made.numbers = numbers
        return made

    device = torch.device("mps:0")

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        args, kwargs = tree_map_only(OnMps, lambda tensor: tensor.numbers, (args, kwargs or {}))
        leaves = kwargs.pop("device", None) == torch.device("cpu")
        result = op(*args, **kwargs)
        return result if leaves else tree_map_only(torch.Tensor, OnMps, result)


def test_distances_are_worked_out_on_the_host():
    ones = torch.ones(8)
    with pytest.raises(TypeError, match="float64"):
        OnMps(ones).double()
    assert distance(OnMps(ones * 1.5), OnMps(ones)).peak == 0.5
    assert distance(ones * 1.5, OnMps(ones)).rms == 0.5
    assert typical_size(OnMps(ones)) == 1


def test_the_yardstick_is_float32_and_is_not_taken_for_exact():
    x, widening = OnMps(torch.full((4,), 2048.0, dtype=torch.float16)), Widening()
    with in_float64(widening):
        result = (x + 1).float()
    assert result.numbers.tolist() == [2049.0] * 4
    assert widening.fell_back
