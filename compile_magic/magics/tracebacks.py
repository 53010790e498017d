"""Show an error in the user's code as IPython would without a magic, and ours as one message."""

from __future__ import annotations

import contextlib
import functools
import types
from collections.abc import Iterator
from typing import Any

from IPython.core.error import UsageError

from compile_magic.errors import CompileMagicError
from compile_magic.runtime import interrupts
from compile_magic.runtime.user_code import drop_our_frames


def _show_as(error: BaseException, lines: list[str]) -> None:
    """Have IPython show ``lines`` as the error's traceback. A partial pickles; a lambda won't."""
    with contextlib.suppress(AttributeError):
        error._render_traceback_ = functools.partial(list, lines)  # type: ignore[attr-defined]


def _show_next_syntax_error_alone(shell: Any) -> None:
    """Show the next syntax error without the frames that IPython lists for one raised in a run."""

    def once(filename: str | None = None, running_compiled_code: bool = False) -> None:
        del shell.showsyntaxerror
        shell.showsyntaxerror(filename)

    shell.showsyntaxerror = once


def _drop_signal_handler(frames: types.TracebackType | None) -> None:
    while frames is not None and frames.tb_next is not None:
        if frames.tb_next.tb_frame.f_code is interrupts.on_stop.__code__:
            frames.tb_next = None
        frames = frames.tb_next


@contextlib.contextmanager
def users_errors(shell: Any, filename: str) -> Iterator[None]:
    """Make the traceback of an error in the cell's own run start at the cell."""
    try:
        yield
    except SyntaxError as error:
        if error.filename == filename:
            _show_next_syntax_error_alone(shell)
        raise
    except (Exception, KeyboardInterrupt) as error:
        frames = error.__traceback__
        while frames is not None and frames.tb_frame.f_code.co_filename != filename:
            frames = frames.tb_next
        _drop_signal_handler(frames)
        drop_our_frames(frames)
        if frames is not None and not hasattr(error, "_render_traceback_"):
            render = shell.InteractiveTB.structured_traceback
            _show_as(error, render(type(error), error, frames, tb_offset=0))
        raise


@contextlib.contextmanager
def our_errors() -> Iterator[None]:
    """Show our own errors, and an interrupt, as one message each. It wraps a whole magic."""
    try:
        with interrupts.whole_imports():
            yield
    except CompileMagicError as error:
        message = "\n".join([str(error), *getattr(error, "__notes__", ())])
    except KeyboardInterrupt as error:
        if not hasattr(error, "_render_traceback_"):
            said = getattr(error, "__notes__", None) or ["What the repeats changed is put back."]
            _show_as(error, [f"KeyboardInterrupt: stopped. {' '.join(said)}"])
        raise
    else:
        return
    # Raised out here, it carries no frames that would keep the model alive in sys.last_value.
    raise UsageError(message)
