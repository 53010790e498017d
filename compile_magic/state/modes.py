"""The torch settings that a ``with`` block changes: read them once, and apply them again later."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

AUTOCAST_DEVICES = ("cpu", "cuda", "xpu", "mps")
_Switch = tuple[Callable[[], Any], Callable[[Any], Any]]


def _matmul_precision() -> str | None:
    try:
        return torch.get_float32_matmul_precision()
    except RuntimeError:  # torch refuses once the per-backend settings are in use
        return None


def _attribute(owner: Any, name: str) -> _Switch:
    return functools.partial(getattr, owner, name), functools.partial(setattr, owner, name)


@functools.cache
def _switches() -> dict[str, _Switch]:
    cuda = torch.backends.cuda
    switches: dict[str, _Switch] = {
        "grad": (torch.is_grad_enabled, torch.set_grad_enabled),
        "dtype": (torch.get_default_dtype, torch.set_default_dtype),
        "threads": (torch.get_num_threads, torch.set_num_threads),
        "matmul_precision": (_matmul_precision, torch.set_float32_matmul_precision),
        "autocast_cache": (torch.is_autocast_cache_enabled, torch.set_autocast_cache_enabled),
        "flash": (cuda.flash_sdp_enabled, cuda.enable_flash_sdp),
        "efficient": (cuda.mem_efficient_sdp_enabled, cuda.enable_mem_efficient_sdp),
        "math": (cuda.math_sdp_enabled, cuda.enable_math_sdp),
        "cudnn_attention": (cuda.cudnn_sdp_enabled, cuda.enable_cudnn_sdp),
        "cudnn": _attribute(torch.backends.cudnn, "enabled"),
        "cudnn_benchmark": _attribute(torch.backends.cudnn, "benchmark"),
        "cudnn_deterministic": _attribute(torch.backends.cudnn, "deterministic"),
        "mkldnn": _attribute(torch.backends.mkldnn, "enabled"),
    }
    for device in AUTOCAST_DEVICES:
        switches[f"autocast_{device}"] = (
            functools.partial(torch.is_autocast_enabled, device),
            functools.partial(torch.set_autocast_enabled, device),
        )
        switches[f"autocast_dtype_{device}"] = (
            functools.partial(torch.get_autocast_dtype, device),
            functools.partial(torch.set_autocast_dtype, device),
        )
    return switches


@dataclass(frozen=True)
class Modes:
    """Grad mode, autocast, attention kernels and the like, at one moment."""

    values: dict[str, Any]
    inference: bool
    default_device: torch.device

    @classmethod
    def current(cls) -> Modes:
        values = {name: read() for name, (read, _) in _switches().items()}
        return cls(values, torch.is_inference_mode_enabled(), torch.get_default_device())

    @property
    def grad(self) -> bool:
        return bool(self.values["grad"])

    @property
    def autocast(self) -> bool:
        return any(self.values[f"autocast_{device}"] for device in AUTOCAST_DEVICES)

    def changed(self, **values: Any) -> Modes:
        """A copy with some switches set; turning ``grad`` on also leaves inference mode."""
        inference = self.inference and not values.get("grad")
        return Modes({**self.values, **values}, inference, self.default_device)

    def set(self) -> None:
        """Set each switch that differs."""
        for name, (read, write) in _switches().items():
            if (value := self.values[name]) is not None and read() != value:
                write(value)

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Run a block under these settings; whatever it does, the present ones come back."""
        before = Modes.current()
        with contextlib.ExitStack() as stack:
            stack.callback(before.set)
            if self.inference != before.inference:
                stack.enter_context(torch.inference_mode(self.inference))
            if self.default_device != before.default_device:
                stack.enter_context(self.default_device)
            self.set()
            yield
