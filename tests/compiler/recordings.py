"""What ``record_on_gpu`` wrote with torch 2.11 on an H100, as the objects that it came from."""

import json
from pathlib import Path
from types import SimpleNamespace

import torch

from compile_magic.compiler import profiler
from compile_magic.compiler.captured import Wrapper

RECORDED = Path(__file__).with_name("recorded")


def wrapper(name):
    return Wrapper(f"{name}.py", (RECORDED / f"{name}.txt").read_text(), "", ahead_of_use=False)


def rows_of(name):
    return json.loads((RECORDED / f"{name}-events.json").read_text())


def trace(name):
    return trace_from(rows_of(name))


def trace_from(rows):
    kinds = torch.autograd.DeviceType
    rows = [row | {"device_type": getattr(kinds, row["device_type"])} for row in rows]
    events = [SimpleNamespace(**{k: lambda v=v: v for k, v in row.items()}) for row in rows]
    return profiler.read_events(events)
