"""A live line that names the phase and the time gone."""

from __future__ import annotations

import contextlib
import contextvars
import importlib
import sys
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from typing import Any

from compile_magic.runtime.progress import Progress, RunStage, Update, silent

_TICK_S = 1.0


def _in_notebook(shell: Any) -> Callable[[str], None]:
    display_id, shown = uuid.uuid4().hex, False

    def show(text: str) -> None:
        nonlocal shown
        if text or shown:
            transient = {"display_id": display_id}
            shell.display_pub.publish({"text/plain": text}, transient=transient, update=shown)
            shown = True

    return show


def _in_terminal() -> Callable[[str], None] | None:
    stream = sys.stderr  # taken now: the repeats run with sys.stderr silenced

    def show(text: str) -> None:
        stream.write(f"\r\x1b[K{text}")
        stream.flush()

    return show if stream.isatty() else None


def with_forecasts(progress: Progress) -> Progress:
    """Wrap ``progress`` so that forecasts are printed, and stay. Other updates pass through."""
    stream = sys.stderr

    def report(update: Update) -> None:
        if update.stage is RunStage.FORECASTING:
            print(("\r\x1b[K" if stream.isatty() else "") + str(update), file=stream, flush=True)
        else:
            progress(update)

    return report


@contextlib.contextmanager
def progress_line(
    shell: Any = None, *, quiet: bool = False, first: RunStage = RunStage.PREPARING
) -> Iterator[Progress]:
    """Show a live progress line until the block ends. Without a shell it is for a terminal."""
    show = _in_notebook(shell) if hasattr(shell, "kernel") else _in_terminal()
    if quiet or show is None:
        yield silent if quiet else with_forecasts(silent)
        return
    updates, start, done = [Update(first)], time.monotonic(), threading.Event()

    def tick() -> None:
        while not done.wait(_TICK_S):
            show(f"{updates[-1]}… {time.monotonic() - start:.0f} s")

    show(f"{updates[-1]}…")
    # The context tells the kernel which cell this thread's output belongs to.
    thread = threading.Thread(target=contextvars.copy_context().run, args=(tick,), daemon=True)
    thread.start()
    try:
        yield with_forecasts(updates.append)
    finally:
        done.set()
        thread.join()
        show("")


def load_compiler(shell: Any = None, *, quiet: bool = False, may_clear: bool = False) -> None:
    """Import the compiler under a progress line, so that those seconds do not look like a hang.

    ``may_clear`` says that the cell has no other output yet, so that the line can go altogether.
    """
    if "torch._dynamo" not in sys.modules:
        with progress_line(shell, quiet=quiet, first=RunStage.LOADING):
            importlib.import_module("torch._dynamo")
        if may_clear and not quiet and hasattr(shell, "kernel"):
            shell.display_pub.clear_output()
