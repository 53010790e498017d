"""Run a script or a module once, as Python would, and benchmark its step."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import os
import shlex
import sys
import tokenize
import traceback
import types
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from importlib.machinery import ModuleSpec
from typing import TYPE_CHECKING
from unittest.mock import patch

from compile_magic.cli.for_programs import ScriptFailed
from compile_magic.errors import CompileMagicError, StepError, first_line
from compile_magic.runtime.asked import Asked
from compile_magic.runtime.progress_line import load_compiler, progress_line
from compile_magic.runtime.user_code import drop_our_frames
from compile_magic.settings import Settings

if TYPE_CHECKING:
    from compile_magic.benchmark.method import Result


def _source(path: str) -> str:
    if path.lower().endswith(".ipynb"):
        raise StepError(
            f"{path} is a notebook. Put %%compile_bench at the top of one of its cells."
        )
    try:
        with tokenize.open(path) as stream:  # as Python itself reads it
            source = stream.read()
    except OSError as error:
        raise StepError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except (SyntaxError, UnicodeError):
        source = "\0"
    if "\0" in source:
        raise StepError(f"{path} is not text in an encoding that Python reads. Save it as UTF-8.")
    if source.lstrip().startswith("%"):
        raise StepError(
            f"{path} starts with a magic. Remove it, and give its flags to the command."
        )
    return source


@dataclass(frozen=True)
class Program:
    """A script's path, or with ``is_module`` the name that ``python -m`` would take."""

    target: str
    arguments: Sequence[str] = ()
    is_module: bool = False


def _spec_of(name: str) -> ModuleSpec:
    """Find a module as ``python -m`` does, which imports the packages above it."""
    try:
        spec = importlib.util.find_spec(name)
        if spec is not None and spec.submodule_search_locations is not None:
            spec = importlib.util.find_spec(f"{name}.__main__")
    except (ImportError, ValueError) as error:
        raise StepError(f"Cannot find the module {name}: {error}.") from None
    if spec is None or not (spec.origin or "").endswith(".py"):
        raise StepError(f"No module {name!r} can be run from here. Give a name as for python -m.")
    return spec


@contextlib.contextmanager
def _as_main(program: Program) -> Iterator[types.ModuleType]:
    """Set up what Python does: ``__main__``, ``argv``, and imports from beside the script."""
    module, path = types.ModuleType("__main__"), program.target
    folder = os.getcwd() if program.is_module else os.path.dirname(os.path.realpath(path))
    command = shlex.join(["compile-magic", "bench", *(["-m"] if program.is_module else []), path])
    with contextlib.ExitStack() as stack:
        stack.enter_context(patch.object(Asked, "command", command))
        stack.enter_context(patch.object(sys, "path", [folder, *sys.path]))
        if program.is_module:
            module.__spec__ = spec = _spec_of(path)
            module.__package__, module.__loader__, path = (
                spec.parent,
                spec.loader,
                spec.origin or "",
            )
        module.__file__ = os.path.abspath(path)
        stack.callback(sys.modules.__setitem__, "__main__", sys.modules["__main__"])
        sys.modules["__main__"] = module
        stack.enter_context(patch.object(sys, "argv", [path, *program.arguments]))
        yield module


def _show(error: BaseException, filename: str) -> None:
    """Print the traceback from the script's first frame on, as Python itself would."""
    frames = error.__traceback__
    while frames is not None and frames.tb_frame.f_code.co_filename != filename:
        frames = frames.tb_next
    drop_our_frames(frames)
    traceback.print_exception(type(error), error, frames)


def bench_script(program: Program, settings: Settings, deliver: Callable[[Result], None]) -> None:
    """Run and benchmark a script. If the script fails, its traceback is shown."""
    with _as_main(program) as module:
        source, filename, namespace = _source(sys.argv[0]), module.__file__ or "", vars(module)
        load_compiler(quiet=settings.quiet)
        from compile_magic.cell.plain_run import PlainRun
        from compile_magic.running.cell import CellBench

        progress = functools.partial(progress_line, quiet=settings.quiet)
        try:
            plain = PlainRun(source, filename, namespace)
            bench = CellBench(plain, settings, namespace, progress, deliver, os.getcwd())
            bench.execute()
        except CompileMagicError:
            raise
        except SystemExit as stop:  # as in sys.exit(main())
            if stop.code:
                raise ScriptFailed.by_exit(stop) from None
        except Exception as error:
            _show(error, filename)
            raise ScriptFailed(first_line(error), 1) from None
        bench.finish()
