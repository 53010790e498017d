"""Capture a function's kernels as a CUDA graph, so that one which cannot be does no harm."""

from __future__ import annotations

import contextlib
import gc
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from compile_magic.fast.installing import holding

_current_stream_id = getattr(torch._C, "_cuda_getCurrentStream", torch.cuda.current_stream)
"""A Stream takes longer to make than a short graph to launch."""


class _FillsConstants(torch.overrides.TorchFunctionMode):
    """Makes ``torch.tensor(1.0, device="cuda")`` by a kernel. A copy from the host would wait."""

    def __torch_function__(self, op: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_of_a_number = len(args) == 1 and isinstance(args[0], bool | int | float)
        if is_of_a_number and (op is torch.tensor or op is torch.as_tensor):
            return torch.full((), args[0], **kwargs)
        return op(*args, **kwargs)


@contextlib.contextmanager
def without_waits(*, constants: bool) -> Iterator[None]:
    """Take out two that change no answer: distributions' checks, and perhaps copies of numbers."""
    before = torch.distributions.Distribution._validate_args
    try:
        torch.distributions.Distribution.set_default_validate_args(False)
        with _FillsConstants() if constants else contextlib.nullcontext():
            yield
    finally:
        torch.distributions.Distribution.set_default_validate_args(before)


def renew_accumulators(weights: Iterable[torch.Tensor]) -> None:
    """Have autograd make anew the nodes that add to these weights' gradients.

    An old loss keeps those nodes alive, and they would run on its stream, outside the capture.
    torch drops a weight's node when its dtype changes.
    """
    for weight in weights:
        data, gradient = weight.data, weight.grad
        try:
            weight.data = data.new_empty(0, dtype=torch.half if data.itemsize > 2 else torch.float)
        finally:
            weight.data, weight.grad = data, gradient


@contextlib.contextmanager
def no_garbage_collected() -> Iterator[None]:
    was_enabled = gc.isenabled()
    try:
        gc.disable()
        yield
    finally:
        if was_enabled:
            gc.enable()


def _refuse_to_wait() -> None:
    raise RuntimeError("It waits for the GPU.")


@contextlib.contextmanager
def _waits_raise() -> Iterator[None]:
    """They raise before CUDA hears of them, since that would void the capture."""
    before = torch.cuda.get_sync_debug_mode()
    try:
        torch.cuda.set_sync_debug_mode("error")
        with holding([(vars(torch._C), "_cuda_synchronize", _refuse_to_wait)]):
            yield
    finally:
        torch.cuda.set_sync_debug_mode(before)


class CudaGraphs:
    """The graphs of one function. They share their memory, so they are replayed one at a time."""

    device_type = "cuda"

    def __init__(self) -> None:
        self._last_stream: torch.cuda.Stream | None = None
        self._last_id: Any = None

    @staticmethod
    def is_available() -> bool:
        return torch.cuda.is_available()

    @staticmethod
    def is_capturing() -> bool:
        return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()

    def take_turn(self, device: torch.device) -> None:
        """Queue what follows behind the last replay, if that was on another stream."""
        if (stream_id := _current_stream_id(device.index)) != self._last_id:
            stream = torch.cuda.current_stream(device)
            if self._last_stream is not None:
                stream.wait_stream(self._last_stream)
            self._last_stream, self._last_id = stream, stream_id

    def capture(
        self, function: Callable[[], Any], device: torch.device, beside: Any
    ) -> tuple[Any, Any]:
        """The graph, and the result that its replays fill. ``beside`` is a graph, or None."""
        graph, pool = torch.cuda.CUDAGraph(), beside.pool() if beside else None
        with contextlib.ExitStack() as stack:
            stack.enter_context(warnings.catch_warnings())
            warnings.simplefilter("ignore")  # the earlier calls gave them
            stack.enter_context(torch.cuda.device(device))
            stack.callback(torch.cuda.set_stream, torch.cuda.current_stream())
            stack.enter_context(no_garbage_collected())  # freeing a graph would void the capture
            stream = torch.cuda.Stream()
            with torch.cuda.graph(graph, pool, stream, "thread_local"), _waits_raise():
                return graph, function()
