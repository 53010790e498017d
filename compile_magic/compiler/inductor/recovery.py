"""Jupyter's Stop signals the whole process group, so it also ends the compilers that torch runs.

Torch takes their death for a lasting fact: it caches the failed build, or that the processor has
no vector instructions, and goes on sending work to a dead pool.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

from compile_magic.compiler.features import Unavailable, optional

_FEATURE = "Recovery from an interrupted compile"


def _forget_builds() -> None:
    """What was finished is on disk, and is loaded again."""
    from torch._inductor import async_compile, codecache, cpu_vec_isa

    for kind in vars(codecache).values():
        if isinstance(kind, type) and issubclass(kind, codecache.CppCodeCache):
            kind.cache.clear()
    async_compile.CompiledTritonKernels.cache_clear()
    kinds = [kind for kind in vars(cpu_vec_isa).values() if isinstance(kind, type)]
    for owner in (cpu_vec_isa, *kinds):
        for function in vars(owner).values():
            if hasattr(function, "cache_clear"):
                function.cache_clear()


def _replace_dead_workers() -> None:
    """They ignore the signal, but only once they have imported torch."""
    from torch._inductor import async_compile

    processes: list[Any] = [getattr(pool, "process", None) for pool in async_compile._pool_set]
    if any(process and process.poll() is not None for process in processes):
        async_compile.after_fork()


@contextlib.contextmanager
def surviving_interrupts(unavailable: list[Unavailable]) -> Iterator[None]:
    """Around a block that may compile."""
    if "torch._inductor.async_compile" in sys.modules:
        with optional(_FEATURE, unavailable):
            _replace_dead_workers()
    try:
        yield
    except BaseException as error:
        if not isinstance(error, Exception) and "torch._inductor.async_compile" in sys.modules:
            with optional(_FEATURE, unavailable):
                _forget_builds()
        raise
