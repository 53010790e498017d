"""A report in a few kilobytes of JSON, for a program to read. Fields keep the report's names."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

from compile_magic.report import model

_MOST_ITEMS, _MOST_CHARACTERS = 5, 600
_NEVER_CUT = {"snippet", "step", "workaround", "variants", "points", "results", "parts"}
"""Code is of no use in part, and a program looks up its configuration or its point."""
_FIGURES = "label status verdict median_s speedup speedup_interval hits_recompile_limit"
_FIELDS: Mapping[type, str] = {
    model.Report: "summary findings notes environment step baseline eager as_typed variants "
    "loop patch sweep tuning export",
    model.Environment: "torch device device_name threads world_size compile_magic",
    model.StepInfo: "compiled kind description",
    model.Origin: "file line code",
    model.Timing: "median_s peak_memory_bytes",
    model.AsTyped: "median_s peak_memory_bytes accuracy",
    model.Variant: f"{_FIGURES} summary peak_memory_bytes compile_s cache_hit break_even_calls "
    "accuracy graphs graph_breaks recompiles error fault notes snippet step",
    model.Accuracy: "passed reason max_abs_error traded_error",
    model.GraphBreak: "reason hint file line code",
    model.Recompile: "guard hint file line code",
    model.Fault: "stage origins summary workaround speedup",
    model.SweepResult: _FIGURES,
    model.Tuning: "winner is_unclear summary",
}
"""What is kept of each class. One that is not here is kept whole."""


def clipped(text: str) -> str:
    return text if len(text) <= _MOST_CHARACTERS else text[: _MOST_CHARACTERS - 1] + "…"


def capped(name: str, items: Sequence[Any]) -> dict[str, Any]:
    """The first few items under ``name``, and if there are more, their number beside them."""
    total = {f"{name}_total": len(items)} if len(items) > _MOST_ITEMS else {}
    return {name: list(items[:_MOST_ITEMS]), **total}


def _plain(value: Any, *, is_whole: bool) -> Any:
    if dataclasses.is_dataclass(value):
        return brief_of(value)
    if isinstance(value, list):
        return [_plain(item, is_whole=is_whole) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return clipped(value) if isinstance(value, str) and not is_whole else value


def brief_of(part: Any, *names: str) -> dict[str, Any]:
    """JSON data for a report or a part of one: the fields in ``names``, or else the usual few."""
    data: dict[str, Any] = {}
    for name in names or _FIELDS.get(type(part), "").split() or vars(part):
        is_whole = name in _NEVER_CUT
        value = _plain(getattr(part, name), is_whole=is_whole)
        data |= capped(name, value) if isinstance(value, list) and not is_whole else {name: value}
    return data
