"""A built kernel's launch configuration, and its place in torch's cache."""

from __future__ import annotations

import os
import re
from typing import Any

from compile_magic.compiler.captured import Binary
from compile_magic.compiler.inductor.wrapper import Definition
from compile_magic.report.model import LaunchInfo

_BY_HAND = re.compile(r"\b_mm\d*_|\bv\w+q_f\d\d\b|omp simd")
"""Matches an edit's hand-written vector code, whose width is not known."""


def describe(definition: Definition, kernel: Any) -> Binary:
    """Read a loaded kernel object's launch configuration and its place in the cache."""
    if definition.language == "metal":
        return Binary(LaunchInfo(), None)
    if definition.language == "cpp":
        from torch._inductor.cpu_vec_isa import pick_vec_isa

        bits: int | None = pick_vec_isa().bit_width() if "Vectorized" in definition.source else 0
        if not bits and _BY_HAND.search(definition.source):
            bits = None
        library = getattr(getattr(kernel, "__self__", None), "__file__", None)
        return Binary(LaunchInfo(vector_bits=bits), library)
    from torch._inductor.runtime.cache_dir_utils import triton_cache_dir

    launcher = kernel.launchers[0]
    config = launcher.config
    launch = LaunchInfo(
        config={**config.kwargs, "num_warps": config.num_warps, "num_stages": config.num_stages},
        registers=launcher.n_regs,
        spills=launcher.n_spills,
        shared_bytes=launcher.shared,
    )
    folder = triton_cache_dir(kernel.device_props.index or 0)
    return Binary(launch, os.path.join(folder, launcher.cache_hash))
