"""Tell from the stack whose effect this is: the step's, or a compiler's, a loader's or ours."""

from __future__ import annotations

import functools
import sys
import types
from enum import Enum, auto

from compile_magic.compiler import backward
from compile_magic.compiler.captured import Position
from compile_magic.compiler.dynamo.frames import is_backend_at_work
from compile_magic.runtime.user_code import is_users
from compile_magic.state.reach import is_in

COMPILERS = (
    *("torch._dynamo", "torch._export", "torch._inductor", "torch._logging", "torch._native"),
    *("torch._functorch._aot_autograd.autograd_cache", "torch.compiler._cache"),
    *("torch.utils.cpp_extension", "cupy", "cutlass", "flashinfer", "helion", "jax", "numba"),
    *("pykeops", "taichi", "tilelang", "triton", "tvm", "warp"),
)
_CACHE_REPAIR = ("compile_magic.compiler.inductor.recovery",)
"""Its library must take the real locks, or it would delete what another process is building."""
_DOWNLOAD_CACHES = (
    *("datasets.builder", "datasets.load", "huggingface_hub._snapshot_download"),
    *("huggingface_hub.file_download", "torch.hub", "transformers.dynamic_module_utils"),
)
_LOADERS = ("torch.utils.data.dataloader", "torch.utils.data._utils")
_HOSTS = ("ipykernel.iostream", "_frozen_importlib", "importlib._bootstrap")
_ON_THE_WAY = (
    "compile_magic.barrier",
    "compile_magic.fast",
    "torch._dynamo.eval_frame",
    "torch._dynamo.external_utils",
)
_RUNS_HOOKS = ("torch.autograd.graph", "torch.nn", "torch.optim")


class _Owner(Enum):
    USER = auto()
    LIBRARY = auto()
    """Code that acts for the user, even where no frame of the user's is on the stack."""
    EXEMPT = auto()
    OURS = auto()
    NOBODY = auto()
    """Code that acts for whoever called it."""


@functools.lru_cache(maxsize=8192)
def _owner(module: str, filename: str) -> _Owner:
    if is_in(module, _ON_THE_WAY) or (filename == "<string>" and module != "__main__"):
        return _Owner.NOBODY
    if is_in(module, COMPILERS + _CACHE_REPAIR + _DOWNLOAD_CACHES + _LOADERS + _HOSTS):
        return _Owner.EXEMPT
    if is_in(module, ("compile_magic",)):
        return _Owner.OURS
    if is_users(filename):
        return _Owner.USER
    package = module.partition(".")[0]
    is_plumbing = package in ("torch", "IPython", "ipykernel") or package in sys.stdlib_module_names
    return _Owner.NOBODY if is_plumbing and not is_in(module, _RUNS_HOOKS) else _Owner.LIBRARY


def _position(frame: types.FrameType) -> Position:
    return frame.f_code.co_filename, frame.f_lineno or frame.f_code.co_firstlineno


def step_line(innermost: types.FrameType) -> Position | None:
    """The line of the step that led to a frame; None if something else did."""
    frame: types.FrameType | None = innermost
    library = None
    while frame is not None:
        owner = _owner(str(frame.f_globals.get("__name__")), frame.f_code.co_filename)
        if owner is _Owner.USER:
            return None if backward.is_traced() and is_backend_at_work(frame) else _position(frame)
        if owner is _Owner.EXEMPT:
            return None
        if owner is _Owner.OURS:
            return library
        if owner is _Owner.LIBRARY:
            library = library or _position(frame)
        frame = frame.f_back
    return library or _position(innermost)  # a thread that the step started, or autograd's
