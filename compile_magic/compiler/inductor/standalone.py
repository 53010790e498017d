"""The text of a file that builds one kernel, runs it on sample inputs and times it."""

from __future__ import annotations

from typing import Any

from compile_magic.compiler.inductor.wrapper import parse
from compile_magic.compiler.observed import Argument, Launched

_BUILD = """\
from torch._inductor import config
from torch._inductor.async_compile import AsyncCompile

config.compile_threads = 1
async_compile = AsyncCompile()
{setup}
async_compile.wait(globals())"""

_FILE = '''\
"""{title}

Run this file to time it, with the torch that generated it. Floats in the sample inputs are
random. Integers are zero, since they may be indexes.
"""

import torch
import torch.utils.benchmark
{build}


def sample(shape, strides, dtype, device):
    span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides)) if all(shape) else 0
    numbers = torch.rand(span) if dtype.is_floating_point else torch.zeros(span)
    return numbers.to(device, dtype).as_strided(shape, strides)


args = [
{args}]
kwargs = {{{kwargs}}}


def run():
    return {callee}(*args, **kwargs)


if __name__ == "__main__":
    run()
    timer = torch.utils.benchmark.Timer(
        "run()", globals={{"run": run}}, num_threads=torch.get_num_threads()
    )
    print(f"{name}: {{timer.blocked_autorange().median * 1e6:.1f}} us a call, launch included")
'''


def _expression(value: Any) -> str:
    if isinstance(value, Argument):
        if len(value.strides) != len(value.shape):
            raise LookupError("it takes a tensor in a library's own layout")
        return f"sample({value.shape}, {value.strides}, torch.{value.dtype}, {value.device!r})"
    if isinstance(value, tuple):
        return f"[{', '.join(map(_expression, value))}]"
    if isinstance(value, float):
        return f"float('{value}')"
    return f"torch.{value!r}" if type(value).__name__ == "device" else repr(value)


def file_text(launched: Launched) -> str:
    """A script that runs one launch. Raises LookupError, saying why, if it cannot run alone."""
    launch = launched.launch
    if not launch.callee or not (launched.arguments or launched.keywords):
        raise LookupError("its arguments were not seen")
    keywords = {key: _expression(value) for key, value in launched.keywords}
    if "stream" in keywords:
        keywords["stream"] = "torch.accelerator.current_stream().native_handle"
        if any(getattr(a, "device", "").startswith("cuda") for a in launched.arguments):
            keywords["stream"] = "torch.cuda.current_stream().cuda_stream"
    callee = launch.callee
    if definition := parse(launched.wrapper.code).definitions.get(launch.name):
        build = _BUILD.format(setup=definition.setup)
    elif callee.startswith("extern_kernels."):
        build = "import torch._inductor.lowering  # it fills extern_kernels\n"
        build += "from torch._inductor.select_algorithm import extern_kernels"
    elif callee.startswith(("aten.", "torch.ops.aten.")):
        build, callee = "", "torch.ops." + callee.removeprefix("torch.ops.")
    else:
        raise LookupError("it is not one of torch's own ops")
    used = (getattr(argument, "device", "cpu") for argument in launched.arguments)
    if other := next(
        (device for device in used if not device.endswith(("cpu", ":0", "mps"))), None
    ):
        build = f"torch.accelerator.set_device_index({other!r})\n{build}"
    return _FILE.format(
        title=f"{launch.name}, as torch.compile {'generated' if definition else 'calls'} it.",
        build=build,
        args="".join(f"    {_expression(value)},\n" for value in launched.arguments),
        kwargs=", ".join(f"{key!r}: {value}" for key, value in keywords.items()),
        callee=callee,
        name=launch.name,
    )
