"""Jupyter's Stop signals the whole process group, so it also ends the compilers that torch runs.

Torch takes their death for a lasting fact: it caches the failed build, or that the processor has
no vector instructions, and goes on sending work to a dead pool. Half a library on disk would even
outlast a restart.
"""

from __future__ import annotations

import contextlib
import stat
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from compile_magic.compiler.features import Unavailable, optional

_FEATURE = "Recovery from an interrupted compile"


def _forget_builds() -> None:
    """Clear torch's in-memory build caches. What was finished is loaded again from disk."""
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


def remove_half_linked(since_s: float) -> None:
    """Delete the libraries that an interrupted linker left unfinished since ``since_s``.

    A linker makes its output executable last of all. One that is still at work holds a lock.
    """
    from filelock import FileLock, Timeout
    from torch._inductor.runtime.cache_dir_utils import cache_dir

    for library in Path(cache_dir()).glob("*/*.so"):
        with contextlib.suppress(FileNotFoundError, Timeout):
            if library.stat().st_mtime >= since_s - 1 and not library.stat().st_mode & stat.S_IXUSR:
                with FileLock(
                    Path(cache_dir(), "locks", library.name.split(".")[0] + ".lock"), 0.5
                ):
                    if not library.stat().st_mode & stat.S_IXUSR:
                        library.unlink()


def _replace_dead_workers() -> None:
    """Reset the compile pools if a worker died: they ignore Stop only once torch is imported."""
    from torch._inductor import async_compile

    processes: list[Any] = [getattr(pool, "process", None) for pool in async_compile._pool_set]
    if any(process and process.poll() is not None for process in processes):
        async_compile.after_fork()


@contextlib.contextmanager
def surviving_interrupts(unavailable: list[Unavailable]) -> Iterator[None]:
    """Around a block that may compile, repair what an interrupt does to torch's compilers."""
    if "torch._inductor.async_compile" in sys.modules:
        with optional(_FEATURE, unavailable):
            _replace_dead_workers()
    start_s = time.time()
    try:
        yield
    except BaseException as error:
        if not isinstance(error, Exception) and "torch._inductor.async_compile" in sys.modules:
            with optional(_FEATURE, unavailable):
                _forget_builds()
                remove_half_linked(start_s)
        raise
