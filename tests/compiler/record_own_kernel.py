"""Write the wrapper that Inductor generates around a hand-written Triton kernel, with no GPU.

python -m tests.compiler.record_own_kernel

Torch is told that Triton can build for the CPU. The real compile then goes as far as the wrapper,
which is recorded with its provenance, and fails where Triton is asked to build.
"""

import contextlib
import sys
from unittest.mock import patch

import torch
import torch._inductor.compile_fx
import triton
import triton.language as tl
from torch._dynamo.device_interface import CpuInterface
from torch._inductor.runtime import triton_helpers

from compile_magic.compiler import capture
from compile_magic.compiler.captured import Capture
from tests.compiler.recordings import RECORDED


@triton.jit
def add_into(total, x, N: tl.constexpr):
    i = tl.arange(0, N)
    tl.store(total + i, tl.load(total + i) + tl.load(x + i))


def step(total, x):
    half = x * 0.5 + 0.5
    add_into[(1,)](total, half, N=64)
    return total.log1p()


def scan_and_softmax(total, x):
    return (total.sin() * 2).cumsum(0), (x.view(8, 8) + 1).softmax(1)


def generated_graph(function=step, **options):
    stand_ins = [
        (CpuInterface, "raise_if_triton_unavailable", staticmethod(lambda *args: None)),
        (triton_helpers, "try_filter_backend_options_for_target", lambda *args: {}),
        (torch.utils._triton, "triton_hash_with_backend", lambda: ""),
    ]
    modules = [module for name, module in sys.modules.items() if name.startswith("torch.")]
    stand_ins += [
        (m, "has_triton", lambda *a, **k: True) for m in modules if "has_triton" in vars(m)
    ]
    with contextlib.ExitStack() as stack:
        for stand_in in stand_ins:
            stack.enter_context(patch.object(*stand_in, create=True))
        stack.enter_context(capture.into(made := Capture()))
        stack.enter_context(contextlib.suppress(torch._inductor.exc.InductorError))
        compiled = torch.compile(function, options={"compile_threads": 1, **options})
        compiled(torch.zeros(64), torch.ones(64))
    return made.graphs[0]


if __name__ == "__main__":
    code = generated_graph().wrappers[0].code.replace(__file__, "net.py")
    (RECORDED / "own-kernel.txt").write_text(code)
