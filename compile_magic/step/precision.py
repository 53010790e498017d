"""``--precision``: run the whole step in a lower precision, eager and compiled alike."""

from __future__ import annotations

from dataclasses import replace

import torch

from compile_magic.errors import SettingsError
from compile_magic.settings.values import AUTOCAST_DTYPES
from compile_magic.state.reach import reachable
from compile_magic.step.definition import Step


def _device_type(step: Step) -> str:
    held = (v for v in reachable([*step.inputs, *step.state]) if isinstance(v, torch.Tensor))
    return next((t.device.type for t in held if t.device.type not in ("cpu", "meta")), "cpu")


def with_precision(step: Step, precision: str | None) -> Step:
    """The step under that precision."""
    if precision is None:
        return step
    device = _device_type(step)
    if precision == "tf32":
        if device != "cuda":
            raise SettingsError(f"TF32 needs a CUDA GPU, and this step is on {device}. Try bf16.")
        if step.modes.values["matmul_precision"] is None:  # it could not be put back
            raise SettingsError("You have set fp32_precision yourself. Leave out --precision tf32.")
        modes = step.modes.changed(matmul_precision="high")
    else:
        dtype = getattr(torch, AUTOCAST_DTYPES[precision])
        modes = step.modes.changed(
            **{f"autocast_{device}": True, f"autocast_dtype_{device}": dtype}
        )
    narrowed = step.narrowed and with_precision(step.narrowed, precision)
    return replace(step, modes=modes, narrowed=narrowed, precision=precision)


def context_for(step: Step, device: torch.device) -> str:
    """The call that gives the step's precision: of ``fast`` for TF32, and else of ``torch``."""
    if step.precision == "tf32":
        return "in_tf32()"
    cache = "" if step.modes.values["autocast_cache"] else ", cache_enabled=False"
    return f'autocast("{device.type}", dtype=torch.{AUTOCAST_DTYPES[step.precision or ""]}{cache})'
