"""A script for a bug report: the statements that have the fault, on random data if that will do."""

from __future__ import annotations

import inspect
import re
import subprocess
import sys
import tempfile
import textwrap
import types
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from compile_magic.runtime import interrupts
from compile_magic.runtime.user_code import is_users
from compile_magic.state.modes import AUTOCAST_DEVICES, Modes
from compile_magic.state.reach import are_atoms, names_in

_MOST_NUMBERS = 20_000
_SCRIPT = """\
import torch
from torch import inf, nan
{preamble}

{function}


def run(function):
    torch.manual_seed(0)
    inputs = [
{inputs}
    ]
    given = [x.clone() if getattr(x, "requires_grad", False) else x for x in inputs]
    with {modes}:
        for _ in range({calls}):
            outputs = [y for y in function(*given) if torch.is_tensor(y)]
    tensors = [x for x in given if torch.is_tensor(x)]
    shared = [y.data_ptr() == x.data_ptr() for y in outputs for x in tensors]
    if roots := [y for y in outputs if y.requires_grad]:
        torch.manual_seed(1)
        torch.autograd.backward(roots, [torch.randn(y.shape).to(y) for y in roots])
    gradients = [x.grad for x in inputs if getattr(x, "requires_grad", False)]
    return {{"outputs": outputs, "inputs": tensors, "gradients": gradients, "shared": shared}}


compiled = torch.compile({arguments})
expected, actual = run(forward), run(compiled)
torch.testing.assert_close(actual, expected, rtol={tolerance}, atol={tolerance}, equal_nan=True)
"""


@dataclass(frozen=True)
class Piece:
    """A graph, and how it was first called."""

    graph: torch.fx.GraphModule
    inputs: Sequence[Any]
    modes: Modes


def _binding(name: str, value: Any, seen: set[str]) -> Iterator[str]:
    """Code that gives a global its value, after those that it needs. Others are left unbound."""
    if name in seen or (name == "torch" and value is torch):
        return
    seen.add(name)
    is_own = isinstance(value, types.FunctionType) and is_users(value.__code__.co_filename)
    if isinstance(value, types.ModuleType):
        yield f"import {value.__name__}" + (f" as {name}" if name != value.__name__ else "")
    elif is_own:
        if value.__closure__:
            raise OSError("a closure cannot be written out")
        for used in sorted(names_in(value.__code__) & value.__globals__.keys()):
            yield from _binding(used, value.__globals__[used], seen)
        yield f"\n\n{textwrap.dedent(inspect.getsource(value))}"
    elif type(value) in (list, dict, set):  # such as a backend's log
        yield f"{name} = {type(value)()!r}"
    elif are_atoms([value]):
        yield f"{name} = {value!r}"
    elif (home := getattr(value, "__module__", "") or "").partition(".")[0] in (
        "torch",
        "math",
        "_operator",
    ):
        yield f"from {home} import {value.__name__}" + (
            f" as {name}" if name != value.__name__ else ""
        )


def _input(value: Any, *, literal: bool) -> str:
    if not isinstance(value, torch.Tensor):
        return repr(value)
    shape, numbers = list(value.shape), value.detach()
    if literal or not value.numel() or value.dim() == 0:
        made = f"torch.tensor({numbers.tolist()!r}, dtype={value.dtype}).view({shape})"
    elif value.is_floating_point():
        low, high = (f"{float(end):.2g}" for end in numbers.float().nan_to_num(0, 0, 0).aminmax())
        made = f"torch.empty({shape}).uniform_({low}, {high})"
    else:
        made = f"torch.randint({int(numbers.min())}, {int(numbers.max()) + 1}, {shape})"
    if not value.is_contiguous() and all(value.stride()):
        layout = f"{shape}, {list(value.stride())}, dtype={value.dtype}"
        made = f"torch.empty_strided({layout}).copy_({made})"
    if value.dtype != torch.float32 or value.device.type != "cpu":
        made += f'.to("{value.device.type}", {value.dtype})'
    return made + (".requires_grad_()" if value.requires_grad else "")


def _script(piece: Piece, arguments: dict[str, Any], calls: int, *, literal: bool) -> str:
    code = piece.graph.graph.python_code("self")
    function = re.sub(r";  [\w =]+ = None$", "", code.src.strip(), flags=re.M)
    seen, typed = {"inf", "nan"}, ["forward"]
    used = {
        name: value for name, value in code.globals.items() if re.search(rf"\b{name}\b", function)
    }
    preamble = [line for name, value in used.items() for line in _binding(name, value, seen)]
    for key, value in arguments.items():
        preamble += _binding(value.__name__, value, seen) if callable(value) else ()
        typed.append(f"{key}={value.__name__ if callable(value) else repr(value)}")
    switches = piece.modes.values
    autocasts = [
        f'torch.autocast("{device}", {switches[f"autocast_dtype_{device}"]})'
        for device in AUTOCAST_DEVICES
        if switches[f"autocast_{device}"]
    ]
    is_coarse = autocasts or any(getattr(x, "itemsize", 4) == 2 for x in piece.inputs)
    return _SCRIPT.format(
        preamble="\n".join(preamble),
        function=re.sub(r"def forward\(self,? ?", "def forward(", function),
        inputs="\n".join(f"        {_input(value, literal=literal)}," for value in piece.inputs),
        modes=", ".join([f"torch.set_grad_enabled({piece.modes.grad})", *autocasts]),
        calls=calls,
        arguments=", ".join(typed),
        tolerance=0.03 if is_coarse else 1e-4,
    )


def _last_error(script: str) -> str:
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "reproducer.py")).write_text(script, "utf-8")
        done = interrupts.allowed(
            lambda: subprocess.run(
                [sys.executable, path], capture_output=True, text=True, cwd=folder
            )
        )
    return done.stderr if done.returncode else ""


def reproducer(
    piece: Piece, arguments: dict[str, Any], calls: int, error: str | None
) -> str | None:
    """A script that was seen to fail: with ``error`` if that is given, else on its assertion."""
    size = sum(value.numel() for value in piece.inputs if isinstance(value, torch.Tensor))
    for literal in (False, True)[: 1 + (size <= _MOST_NUMBERS)]:
        try:
            script = _script(piece, arguments, calls, literal=literal)
        except (OSError, AttributeError, RuntimeError):  # a backend with no source, or an odd input
            return None
        said = _last_error(script)
        if (error in said) if error else ("in assert_close" in said):
            return script
    return None
