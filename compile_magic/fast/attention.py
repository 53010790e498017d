"""Choose the kernel of ``scaled_dot_product_attention``."""

from __future__ import annotations

from typing import Any

from torch.nn.attention import SDPBackend, sdpa_kernel

from compile_magic.fast.installing import Function, Stage, faster_for, result_for

_KERNELS = {
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "math": SDPBackend.MATH,
    "cudnn": SDPBackend.CUDNN_ATTENTION,
}


def prefer_attention(target: Any, kernel: str) -> Any:
    """Use one attention kernel for the inputs that it serves, and torch's others for the rest.

    ``kernel`` is "cudnn", "flash", "efficient" or "math", which is the unfused one.
    """
    if kernel not in _KERNELS:
        raise ValueError(f"No attention kernel {kernel!r}. Choose from {', '.join(_KERNELS)}.")
    # The unfused one serves every input. A CPU heeds no order, so there it must stand alone.
    others = [other for name, other in _KERNELS.items() if kernel not in (name, "math")]
    kernels, is_ordered = [_KERNELS[kernel], *others], bool(others)

    def layer(function: Function) -> Function:
        def call(*args: Any, **kwargs: Any) -> Any:
            with sdpa_kernel(kernels, set_priority=is_ordered):
                return function(*args, **kwargs)

        return call

    (faster := faster_for(target)).add(Stage.ATTENTION, layer)
    return result_for(faster)
