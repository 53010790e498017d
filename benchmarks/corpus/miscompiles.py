"""Faults from PyTorch's tracker, by their numbers there. Each counts only while torch has it."""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import functional as F


@dataclass(frozen=True)
class Miscompile:
    number: int
    function: Callable[..., Any]
    shapes: tuple[tuple[int, ...], ...]
    place: str
    """A part of the line that is compiled wrongly."""

    def inputs(self, device: str) -> tuple[torch.Tensor, ...]:
        torch.manual_seed(0)
        return tuple(
            torch.rand(shape).to(device) if shape else torch.zeros(()) for shape in self.shapes
        )

    def shows(self, device: str) -> bool:
        """By plain calls, with no help from the check."""
        sides = []
        for function in (self.function, torch.compile(self.function)):
            inputs = self.inputs(device)
            results = [function(*inputs) for _ in range(4)]
            aliases = [results[0].data_ptr() == tensor.data_ptr() for tensor in inputs]
            sides.append(copy.deepcopy((results, inputs, aliases)))
        try:
            torch.testing.assert_close(*sides, rtol=1e-4, atol=1e-4)
        except AssertionError:
            return True
        return False


def fake_quantized(x: torch.Tensor) -> torch.Tensor:
    return x.bfloat16().float() + x.half().float()


def delay_line(line: torch.Tensor, sample: torch.Tensor) -> torch.Tensor:
    line[1:] = line[:-1].clone()
    return sample.cos()


def debiased_step(weights: torch.Tensor, slope: torch.Tensor, turn: torch.Tensor) -> torch.Tensor:
    turn.add_(1)
    done = turn.item()
    scale = (slope / (1 - 0.95**done)).sqrt() + 1
    weights.addcdiv_(slope, scale, value=-0.5 / (1 - 0.8**done))
    return weights * 2


def doubled_after_idle_dropout(x: torch.Tensor) -> torch.Tensor:
    F.dropout(x, 0.3, False).mul_(2)
    return x + 1


def bits_after_a_write(x: torch.Tensor) -> torch.Tensor:
    before = x.view(torch.int32) + 0
    x.neg_()
    return before


def with_first_rows(table: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    patched = table.slice_scatter(rows, end=len(rows))
    table.copy_(patched)
    return patched


def doubled_rows(table: torch.Tensor) -> torch.Tensor:
    rows = torch.arange(8, device=table.device) % 3
    table[rows] += table[rows]
    return table.sum(0)


MISCOMPILES = [
    Miscompile(185337, fake_quantized, ((32, 32),), "bfloat16"),
    Miscompile(197829, delay_line, ((256, 32), (32,)), "line[1:] ="),
    Miscompile(185382, debiased_step, ((32,), (32,), ()), "done"),
    Miscompile(195422, doubled_after_idle_dropout, ((32, 32),), "F.dropout"),
    Miscompile(198101, bits_after_a_write, ((32, 32),), "x.view"),
    Miscompile(195451, with_first_rows, ((32, 8), (4, 8)), "patched"),
    Miscompile(138908, doubled_rows, ((8, 32),), "+="),
]
