"""Run the same cells with and without the magic, and compare all that they leave behind.

The walk here shares no code with the state guard, so a blind spot of one is not the other's.
"""

import collections
import contextlib
import inspect
import logging
import pickle
import random
import signal
import sys
import textwrap
import types

import numpy
import torch

from tests.shell import QUICK

SEEDS = """
import random, numpy
random.seed(0); numpy.random.seed(0); torch.manual_seed(0);
"""
_OPENED = ("__main__", "torch.nn", "torch.optim", "torch.amp", "transformers.", "peft.", "types")


def _tensor(tensor):
    if torch.nn.parameter.is_lazy(tensor):
        return "lazy"
    numbers = tensor.detach().to_dense().cpu().contiguous().reshape(-1).view(torch.uint8)
    history = type(tensor.grad_fn).__name__
    return tensor.dtype, tensor.shape, tensor.requires_grad, history, numbers.numpy().tobytes()


def _parts(value):
    if isinstance(value, torch.Tensor):
        return [("grad", value.grad)] if value.is_leaf else []
    if isinstance(value, dict):
        plain = str | float
        return [(k if isinstance(k, plain) else i, v) for i, (k, v) in enumerate(value.items())]
    if isinstance(value, list | tuple | collections.deque):
        return list(enumerate(value))
    if isinstance(value, types.FunctionType) and value.__module__ == "__main__":
        return list(inspect.getclosurevars(value).nonlocals.items())
    if isinstance(value, type):
        own = vars(value).items() if value.__module__ == "__main__" else ()
        return [(name, item) for name, item in own if isinstance(item, int | list)]
    if str(type(value).__module__).startswith(_OPENED):
        return sorted(getattr(value, "__dict__", {}).items())
    return []


def _own(value):
    if isinstance(value, torch.Tensor):
        return _tensor(value)
    if isinstance(value, torch.Generator):
        return _tensor(value.get_state())
    if isinstance(value, random.Random | numpy.random.Generator | numpy.ndarray):
        return pickle.dumps(value)
    if isinstance(value, bool | int | float | str):
        return repr(value)
    return type(value).__name__


def walk(shell):
    """Each object that the user's variables lead to, by its path."""
    hidden = shell.ipython.user_ns_hidden
    names = sorted(shell.names - {*hidden, "__annotations__"})
    todo = [(name, shell[name]) for name in names]
    found, opened = {}, set()
    for path, value in todo:
        found[path] = value
        if id(value) not in opened:
            opened.add(id(value))
            todo += [(f"{path}.{key}", part) for key, part in _parts(value)]
    return found


def settings():
    """What a process holds apart from the user's variables."""
    module = torch.nn.modules.module
    return {
        "torch's generator": _tensor(torch.get_rng_state()),
        "CUDA's generator": torch.cuda.is_initialized() and _tensor(torch.cuda.get_rng_state()),
        "Python's generator": random.getstate(),
        "NumPy's generator": pickle.dumps(numpy.random.get_state()),
        "grad mode": (torch.is_grad_enabled(), torch.is_inference_mode_enabled()),
        "autocast": [torch.is_autocast_enabled(device) for device in ("cpu", "cuda")],
        "threads": torch.get_num_threads(),
        "dtype": torch.get_default_dtype(),
        "backward": torch.autograd._engine_run_backward,
        "global hooks": len(module._global_forward_hooks) + len(module._global_forward_pre_hooks),
        "dispatch modes": torch._C._len_torch_dispatch_stack(),
        "profile callback": sys.getprofile(),
        "interrupt handler": signal.getsignal(signal.SIGINT),
        "log filters": [list(handler.filters) for handler in logging.root.handlers],
    }


def state(shell):
    objects, first_path = walk(shell), {}
    shared = {
        f"{path} is": first_path.setdefault(id(value), path)
        for path, value in objects.items()
        if isinstance(value, torch.Tensor)
    }
    return {path: _own(value) for path, value in objects.items()} | shared | settings()


def _after(shell, setup, cell, then, around=contextlib.nullcontext):
    device = shell.ipython.user_ns.get("device", "cpu")
    hidden = shell.ipython.user_ns_hidden
    for name in shell.names - {*hidden, "torch", "nn"}:  # a restart would take ten times as long
        if not name.endswith("__"):
            del shell.ipython.user_ns[name]
    shell["device"] = device
    if device == "cuda":
        torch.cuda.init()
    shell.run(SEEDS)
    shell.run(setup)
    random.seed(1)  # some libraries draw from it when they are first imported
    before = walk(shell)
    with around():
        ran = shell.attempt(cell)
    now = walk(shell)
    found = state(shell) | {
        f"{path} is the same object": now.get(path) is value
        for path, value in before.items()
        if isinstance(value, torch.Tensor | torch.nn.Module | list | dict)
    }
    if then:
        shell.run(then)
        found |= {f"later, {path}": value for path, value in state(shell).items()}
    return ran, found


def bench_like_a_plain_run(
    shell, setup, cell, flags=QUICK, *, then="", around=contextlib.nullcontext
):
    """Assert that the magic leaves what a plain run does, also once ``then`` has run after it."""
    cell = textwrap.dedent(cell).strip()
    plain, expected = _after(shell, setup, cell, then)
    assert plain.error is None, plain.text
    ran, actual = _after(shell, setup, f"%%compile_bench {flags}\n{cell}", then, around)
    differing = [p for p in {**expected, **actual} if expected.get(p, ...) != actual.get(p, ...)]
    assert not differing, f"{differing[:12]} differ from a plain run's. {ran.text[-2000:]}"
    return ran
