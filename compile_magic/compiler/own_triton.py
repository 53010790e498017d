"""Watch hand-written Triton kernels that Python launches, with no wrapper of Inductor's."""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
import sys
import textwrap
from collections.abc import Callable, Hashable, Iterator
from types import FrameType
from typing import Any
from unittest.mock import patch

import torch

from compile_magic.compiler import profiler
from compile_magic.compiler.captured import Binary, OwnLaunch, Position, Span, scalars
from compile_magic.compiler.dynamo.frames import never_compile
from compile_magic.compiler.eager_trace import in_backward
from compile_magic.compiler.features import WHILE_RUNNING, Unavailable, optional
from compile_magic.compiler.inductor.probe import described
from compile_magic.compiler.observed import Argument
from compile_magic.compiler.positions import folder_of, is_plumbing
from compile_magic.compiler.profiler import Marks
from compile_magic.report.model import LaunchInfo

Timer = Callable[[Callable[[], Any], Hashable, tuple[Any, ...]], tuple[Any, Span | None]]
"""Runs and times a launch once, given the launch, a key that identifies it, and its arguments."""

_FEATURE = "Your own Triton kernels"
_OPTIONS = ("num_warps", "num_stages")
_MOST_PROFILES = 20


def _launchers() -> list[Any]:
    """The classes whose ``run`` launches a kernel. Autotuners and heuristics end up there."""
    if "triton" not in sys.modules:
        return []
    if os.environ.get("TRITON_INTERPRET") == "1":
        import triton.runtime.interpreter  # noqa: F401
    homes = {"jit": "JITFunction", "interpreter": "InterpretedFunction"}
    modules = {name: sys.modules.get(f"triton.runtime.{home}") for home, name in homes.items()}
    return [getattr(module, name) for name, module in modules.items() if module]


def _is_from_library(kernel: Any) -> bool:
    return bool(
        kernel.fn.__code__.co_filename.startswith((folder_of("torch"), folder_of("triton")))
    )


def source_of(kernel: Any) -> str:
    """The kernel as it was typed, and then the Triton functions that it calls."""
    found, kinds = [kernel], tuple(_launchers())
    for function in (item.fn for item in found):  # it grows
        called = (function.__globals__.get(name) for name in function.__code__.co_names)
        own = (item for item in called if isinstance(item, kinds) and not _is_from_library(item))
        found += [item for item in own if not any(item is known for known in found)]
    texts = ("".join(getattr(item, "raw_src", "")) or inspect.getsource(item.fn) for item in found)
    return "\n\n".join(textwrap.dedent(text).rstrip() + "\n" for text in texts)


def binary_of(kernel: Any, bound: dict[str, Any], built: Any) -> Binary:
    """Describe a launched kernel, from its arguments by name and what the launch returned."""
    parameters = inspect.signature(kernel.fn).parameters.values()
    constants = (p for p in parameters if "constexpr" in str(p.annotation))
    config = {p.name: bound.get(p.name, p.default) for p in constants}
    config = {name: getattr(value, "value", value) for name, value in config.items()}
    if built is None:  # the interpreter
        chosen = {name: bound[name] for name in _OPTIONS if name in bound}
        return Binary(LaunchInfo(config=scalars(config | chosen)), None)
    launch = LaunchInfo(
        config=scalars(config | {name: getattr(built.metadata, name) for name in _OPTIONS}),
        registers=getattr(built, "n_regs", None),
        spills=getattr(built, "n_spills", None),
        shared_bytes=built.metadata.shared,
    )
    if files := getattr(built, "metadata_group", None):
        return Binary(launch, os.path.dirname(next(iter(files.values()))))
    from triton.runtime.cache import get_cache_manager

    return Binary(launch, get_cache_manager(built.hash).cache_dir)


def _is_a_trial(caller: FrameType | None) -> bool:
    """Whether the autotuner is trying a configuration, which it does hundreds of times."""
    while caller is not None and caller.f_code.co_filename.startswith(folder_of("triton")):
        if caller.f_code.co_name == "kernel_call":
            return True
        caller = caller.f_back
    return False


def _line_of(caller: FrameType | None) -> tuple[Position | None, bool]:
    """The user's line, and whether a captured graph stands between."""
    in_graph = False
    while caller is not None:
        filename = caller.f_code.co_filename
        if filename.startswith("<eval_with_key>"):
            in_graph = True
        elif not is_plumbing(filename):
            return (filename, caller.f_lineno), in_graph
        caller = caller.f_back
    return None, in_graph


@contextlib.contextmanager
def watching(
    note: Callable[[OwnLaunch], None], timer: Timer, unavailable: list[Unavailable]
) -> Iterator[None]:
    """Pass each launch in the block to ``note``, just after it."""
    sources = functools.cache(source_of)

    def watched(usual: Callable[..., Any]) -> Callable[..., Any]:
        def run(kernel: Any, *args: Any, **kwargs: Any) -> Any:
            caller, launch = sys._getframe(1), functools.partial(usual, kernel, *args, **kwargs)
            if kwargs.get("warmup") or _is_a_trial(caller) or _is_from_library(kernel):
                return launch()
            bound = dict(zip(kernel.arg_names, args, strict=False)) | kwargs
            arguments = described([bound.get(name) for name in kernel.arg_names])
            built, span = timer(launch, (id(kernel), arguments), arguments)
            with optional(_FEATURE, unavailable):
                (position, in_graph), binary = _line_of(caller), binary_of(kernel, bound, built)
                seen = kernel.fn.__name__, sources(kernel), position, arguments, binary
                note(OwnLaunch(*seen, in_backward(), in_graph, span))
            return built

        never_compile(run)
        return run

    with contextlib.ExitStack() as stack:
        with optional(_FEATURE, unavailable):
            for kind in _launchers():
                stack.enter_context(patch.object(kind, "run", watched(kind.run)))
        yield


def by_marks(marks: Marks) -> Timer:
    def timer(launch: Callable[[], Any], *_: Any) -> tuple[Any, Span]:
        marks.begin()
        try:
            built = launch()
        finally:
            span = marks.end()
        return built, span

    return timer


def device_of(arguments: tuple[Any, ...]) -> torch.device:
    devices = (value.device for value in arguments if isinstance(value, Argument))
    return torch.device(next((device for device in devices if device != "cpu"), "cpu"))


@contextlib.contextmanager
def by_first_launch(unavailable: list[Unavailable]) -> Iterator[Timer]:
    """For a cell that runs only once: profile a kernel's first launch on each set of arguments."""
    spans: dict[Hashable, Span | None] = {}

    def timer(launch: Callable[[], Any], key: Hashable, arguments: Any) -> tuple[Any, Span | None]:
        device = device_of(arguments)
        is_due = device.type == "cuda" and key not in spans and len(spans) < _MOST_PROFILES
        if not is_due or torch.cuda.is_current_stream_capturing():
            return launch(), spans.get(key)
        if not spans:
            stack.enter_context(profiler.detaching(device))
        built, spans[key] = _profiled(launch, device, unavailable)
        return built, spans[key]

    with contextlib.ExitStack() as stack:
        yield timer


def _profiled(
    launch: Callable[[], Any], device: torch.device, unavailable: list[Unavailable]
) -> tuple[Any, Span | None]:
    """Profile a launch. Even if profiling fails, the launch runs once and its error is raised."""
    marks, results, errors = Marks(on_device=True), [], []

    def work() -> None:
        try:
            results.append(by_marks(marks)(launch, None, ())[0])
        except Exception as error:
            errors.append(error)
        torch.accelerator.synchronize(device)

    with optional("The time of your own Triton kernels", unavailable, WHILE_RUNNING):
        marks.fill(profiler.traced(work, device))
    if errors and marks.spans:
        raise errors[0]
    built = results[0] if results else launch()
    return built, next((span for span in marks.spans if span.device_kernels), None)
