"""Benchmark a script as if it were the body of a ``%%compile_bench`` cell."""

from __future__ import annotations

import contextlib
import os
import sys
import tokenize
import traceback
import types
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any
from unittest.mock import patch

from compile_magic.cli.for_programs import ScriptFailed
from compile_magic.errors import CompileMagicError, StepError, first_line
from compile_magic.runtime.progress_line import load_compiler, progress_line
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


@contextlib.contextmanager
def _as_main(filename: str) -> Iterator[dict[str, Any]]:
    """Set up what ``python script.py`` does: ``__main__``, ``argv`` and imports from beside it."""
    module = types.ModuleType("__main__")
    module.__file__ = filename
    with contextlib.ExitStack() as stack:
        stack.callback(sys.modules.__setitem__, "__main__", sys.modules["__main__"])
        sys.modules["__main__"] = module
        stack.enter_context(patch.object(sys, "argv", [filename]))
        stack.enter_context(patch.object(sys, "path", [os.path.dirname(filename), *sys.path]))
        yield vars(module)


def _show(error: BaseException, filename: str) -> None:
    """Print the traceback from the script's first frame on, as Python itself would."""
    frames = error.__traceback__
    while frames is not None and frames.tb_frame.f_code.co_filename != filename:
        frames = frames.tb_next
    traceback.print_exception(type(error), error, frames)


def bench_script(path: str, settings: Settings) -> Result:
    """Run and benchmark a script. If the script fails, its traceback is shown."""
    source, filename = _source(path), os.path.abspath(path)
    load_compiler(quiet=settings.quiet)
    from compile_magic.cell.plain_run import PlainRun
    from compile_magic.running.cell import CellBench

    with _as_main(filename) as namespace:
        try:
            bench = CellBench(PlainRun(source, filename, namespace), settings, namespace, namespace)
            bench.execute()
        except CompileMagicError:
            raise
        except SystemExit as stop:  # as in sys.exit(main())
            if stop.code:
                raise ScriptFailed.by_exit(stop) from None
        except Exception as error:
            _show(error, filename)
            raise ScriptFailed(first_line(error), 1) from None
        with progress_line(quiet=settings.quiet) as progress:
            return bench.measure(progress)
