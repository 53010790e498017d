"""What IPython 8 added and the magics need, for the IPython 7.34 that Colab pins."""

from __future__ import annotations

import contextlib
import functools
import io
import linecache
import re
import tokenize
from collections.abc import Callable, Iterable
from typing import Any, TypeVar, cast

from IPython.core import magic

F = TypeVar("F", bound=Callable[..., Any])
_NO_CODE = (tokenize.ENDMARKER, tokenize.NL, tokenize.NEWLINE, tokenize.COMMENT)


def _ends_with_semicolon(code: str) -> bool:
    with contextlib.suppress(tokenize.TokenError, SyntaxError):
        tokens = tokenize.generate_tokens(io.StringIO(code).readline)
        return [token.string for token in tokens if token.type not in _NO_CODE][-1:] == [";"]
    return False


def output_can_be_silenced(method: F) -> F:
    """Decorate a magic so that it returns no value if its code ends with a semicolon."""
    if hasattr(magic, "output_can_be_silenced"):
        return magic.output_can_be_silenced(method)

    @functools.wraps(method)
    def silenced(self: Any, line: str, cell: str | None = None, *args: Any, **more: Any) -> Any:
        value = method(self, line, cell, *args, **more)
        return None if _ends_with_semicolon(line if cell is None else cell) else value

    return cast(F, silenced)


def cell_number(compiler: Any, filename: str, typed: Iterable[tuple[int, str]]) -> int | None:
    """The execution count behind one of Python's file names. ``typed`` has the latest first."""
    if hasattr(compiler, "format_code_name"):
        named = compiler.format_code_name(filename)
        digits = re.search(r"\d+", named[1]) if named else None
        return int(digits[0]) if digits else None
    if filename not in getattr(linecache, "_ipython_cache", ()):
        return None
    if numbered := re.match(r"<ipython-input-(\d+)-", filename):
        return int(numbered[1])
    code = "".join(linecache.getlines(filename))
    for count, text in typed:  # a kernel names the file after the cell's text
        # The history drops a cell's last newline.
        if filename in (compiler.get_code_name(raw, code, count) for raw in (text, f"{text}\n")):
            return count
    return None
