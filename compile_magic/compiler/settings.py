"""Torch's settings for the whole process that ``Modes`` does not hold, to repeat in another."""

from __future__ import annotations

import importlib
import operator
from typing import Any

import torch

_CONFIGS = (
    *("torch._dynamo.config", "torch._functorch.config", "torch._inductor.config"),
    *("torch.compiler.config", "torch.fx.experimental._config"),
)
_OF_ONE_PROCESS = ("compile_threads", "worker_start_method")
_FLAGS = (
    "backends.cuda.matmul.allow_fp16_reduced_precision_reduction",
    "backends.cuda.matmul.allow_bf16_reduced_precision_reduction",
    "backends.cuda.matmul.allow_fp16_accumulation",
    # Torch 2.9 has the last three in place of the first.
    *(
        ("backends.cudnn.allow_tf32",)
        if torch.__version__ < "2.9"
        else (f"backends.{of}.fp32_precision" for of in ("cuda.matmul", "cudnn.conv", "cudnn.rnn"))
    ),
)


def changed_settings() -> dict[str, Any]:
    """The compiler's options that are not at their defaults, and the flags that choose kernels."""
    found: dict[str, Any] = {name: operator.attrgetter(name)(torch) for name in _FLAGS}
    for name in _CONFIGS:
        options = importlib.import_module(name)._get_dict(skip_default=True, ignored_prefixes=["_"])
        found[name] = {key: value for key, value in options.items() if key not in _OF_ONE_PROCESS}
    found["deterministic"] = torch.are_deterministic_algorithms_enabled()
    found["warn_only"] = torch.is_deterministic_algorithms_warn_only_enabled()
    return found


def apply_settings(settings: dict[str, Any]) -> None:
    for name in _FLAGS:
        owner, _, last = name.rpartition(".")
        if operator.attrgetter(name)(torch) != settings[name]:
            setattr(operator.attrgetter(owner)(torch), last, settings[name])
    if settings["deterministic"]:
        torch.use_deterministic_algorithms(True, warn_only=settings["warn_only"])
    for name in _CONFIGS:
        importlib.import_module(name).load_config(settings[name])
