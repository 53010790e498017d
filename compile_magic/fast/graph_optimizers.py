"""Step an optimizer inside a CUDA graph, while its learning rate and counts stay on the host."""

from __future__ import annotations

import collections
import contextlib
import ctypes
from collections.abc import Iterable
from typing import Any

import torch

from compile_magic.fast.installing import holding
from compile_magic.fast.optimizers import can_fuse_weights

_FUSED_IN_A_GRAPH = torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD
_CAPTURABLE = torch.optim.RMSprop, torch.optim.Adamax, torch.optim.Adadelta, torch.optim.RAdam
_NOTES = {"_warned_capturable_if_run_uncaptured": True, "_need_device_dtype_check_for_fused": False}
"""What such a step would leave on its optimizer."""


def is_served_optimizer(value: Any) -> bool:
    """Whether it is one of torch's whose only state on the host is its counts."""
    if type(value) not in (*_FUSED_IN_A_GRAPH, *_CAPTURABLE):
        return False
    groups = value.param_groups
    settings = (group[name] for group in groups for name in group.keys() - {"lr", "params"})
    parts = (part for own in settings for part in (own if isinstance(own, tuple) else (own,)))
    return not any(map(torch.is_tensor, parts)) and not any(g["differentiable"] for g in groups)


class Steps:
    """The steps that one optimizer made in one call."""

    def __init__(self, optimizer: Any) -> None:
        self.optimizer = optimizer
        self.counts: collections.Counter[torch.Tensor] = collections.Counter()
        """By weight."""
        self.can_fuse = type(optimizer) in _FUSED_IN_A_GRAPH
        self.is_scaled = False
        """Whether a ``GradScaler`` makes them, and so may skip one."""

    def add(self) -> None:
        """Call it as a step begins."""
        groups = self.optimizer.param_groups
        due = [weight for group in groups for weight in group["params"] if weight.grad is not None]
        self.counts.update(due)
        self.can_fuse &= can_fuse_weights(due, [weight.grad for weight in due])


class _NumberByOps:
    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor = tensor

    @property
    def value(self) -> float:
        return self._tensor.item()

    @value.setter
    def value(self, number: float) -> None:
        self._tensor.fill_(number)


def _number_in(count: torch.Tensor) -> ctypes.c_float | _NumberByOps:
    """Its ``value`` reads and writes the count. Ops on each would take a tenth of a replay's time.

    It holds while the tensor keeps its memory, which a graph's guards compare before each replay.
    """
    is_usual = type(count) is torch.Tensor and count.is_cpu and count.dtype == torch.float32
    return ctypes.c_float.from_address(count.data_ptr()) if is_usual else _NumberByOps(count)


class OptimizersOnDevice:
    """Stand-ins on the device for what a call's optimizers keep on the host."""

    def __init__(self, steps: Iterable[Steps], device: torch.device, *, rates: bool) -> None:
        """Without ``rates``, the learning rates stay numbers, and a graph holds them as such."""
        self._entries: list[tuple[Any, str, Any]] = []
        self._rates: list[tuple[dict[str, Any], torch.Tensor]] = []
        self._states: list[dict[str, Any]] = []
        self._increments: list[float] = []
        self._is_scaled = False
        for own in steps:
            self._add(own, device, rates=rates)
        self._on_host = [state["step"] for state in self._states]
        self._numbers = list(map(_number_in, self._on_host))
        self._last_rates: dict[int, float | None] = {}
        self._known: list[float] | None = None
        """The counts that the device has, unless a step was cut short."""
        self._counts = torch.zeros(len(self._states), dtype=torch.float32, device=device)
        self._entries += zip(self._states, ["step"] * len(self._states), self._counts, strict=True)

    def _add(self, steps: Steps, device: torch.device, *, rates: bool) -> None:
        optimizer = steps.optimizer
        self._is_scaled |= steps.is_scaled
        self._entries += ((vars(optimizer), *note) for note in _NOTES.items())
        if steps.can_fuse:  # a scaler then leaves it to the kernel to skip a step
            self._entries.append((vars(optimizer), "_step_supports_amp_scaling", True))
        for group in optimizer.param_groups:
            has_own_counts = group.get("fused") or group.get("capturable")
            for weight in () if has_own_counts else group["params"]:
                if weight in steps.counts and "step" in optimizer.state.get(weight, ()):
                    self._states.append(optimizer.state[weight])
                    self._increments.append(float(steps.counts[weight]))
            if steps.can_fuse:
                self._entries += [(group, "fused", True), (group, "foreach", None)]
            if "capturable" in group:
                self._entries.append((group, "capturable", True))
            if rates or torch.is_tensor(group["lr"]):
                self._rates.append((group, torch.zeros((), dtype=torch.float32, device=device)))
                self._entries.append((group, "lr", self._rates[-1][1]))

    def standing_in(self) -> contextlib.AbstractContextManager[None]:
        return holding(self._entries)

    def _host_counts(self) -> list[float]:
        return [number.value for number in self._numbers]

    def before_steps(self) -> None:
        """Bring the device up to date with whatever the host has changed since the last steps."""
        for index, (group, rate) in enumerate(self._rates):
            if torch.is_tensor(own := group["lr"]):
                rate.fill_(own.reshape(()))
            elif own != self._last_rates.get(index):
                rate.fill_(own)
            self._last_rates[index] = None if torch.is_tensor(own) else own
        known, self._known = self._known, None
        if self._on_host and known != self._host_counts():
            self._counts.copy_(torch.stack(self._on_host), non_blocking=True)

    def after_steps(self) -> None:
        """Bring the host's counts up to date."""
        if self._on_host and self._is_scaled:
            torch._foreach_copy_(self._on_host, list(self._counts.cpu()))
        else:
            for number, increment in zip(self._numbers, self._increments, strict=True):
                number.value += increment
        self._known = self._host_counts()
