"""Take the values of strings out of what a report quotes from torch and from errors."""

from __future__ import annotations

import dataclasses
import os
import re
from collections.abc import Callable, Collection
from typing import Any

from compile_magic.report.model import Excerpt, OutputCheck, Report

_HIDDEN = "…"
_QUOTED = re.compile(r"""(['"])((?:\\.|(?!\1)[^\\\n])*)\1?""")
_MESSAGES = ("error", "error_detail", "guard", "hint", "reason", "suggestion", "text")
_START = 12
"""How many leading characters identify a long string, since a message may cut it short."""
_LEAST_IN_CODE, _LEAST_UNQUOTED = 6, 8
_WORD = re.compile(rf"[A-Za-z_]{{1,{_START}}}|(cuda|b?float)[:\d]*")


def without_compared_strings(guard: str) -> str:
    """Hide the strings that a guard compares with, whatever their source: ``token == '…'``."""
    subject, *value = re.split(r"( [!=]= |_contains\((?!.*__dict__))", guard, maxsplit=1)
    return subject + _QUOTED.sub(rf"\1{_HIDDEN}\1", "".join(value))


def _without(text: str, string: str, *, is_code: bool) -> str:
    is_plain = len(string) < _LEAST_UNQUOTED or _WORD.fullmatch(string)
    if is_plain and is_code and (len(string) < _LEAST_IN_CODE or string.startswith("cuda")):
        return text
    for form in {string, repr(string)[1:-1]}:
        if is_plain:  # as a subscript, such a word is a key or a module's name
            text = re.sub(rf"""(?<![\w\]]\[)(['"]){re.escape(form)}\1""", rf"\1{_HIDDEN}\1", text)
            continue
        first, *rests = text.split(form[:_START])
        cuts = (len(os.path.commonprefix([rest, form[_START:]])) for rest in rests)
        text = first + "".join(
            _HIDDEN + rest[cut:] if _ends_there(form[_START:], rest, cut) else form[:_START] + rest
            for rest, cut in zip(rests, cuts, strict=True)
        )
    return text


def _ends_there(tail: str, rest: str, common: int) -> bool:
    """Whether a text has the whole string or breaks off in it, and does not just start alike."""
    return common == len(tail) or not re.match(r"[\w/]", rest[common:])


def _mapped(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, list):
        return [_mapped(item, change) for item in value]
    if not dataclasses.is_dataclass(value) or isinstance(value, type | Excerpt):
        return value
    names = (*_MESSAGES, "name") if isinstance(value, OutputCheck) else _MESSAGES
    return dataclasses.replace(
        value,
        **{
            name: change(item) if isinstance(item, str) else _mapped(item, change)
            for name, item in vars(value).items()
            if name in names or not isinstance(item, str)
        },
    )


def hidden(text: str, strings: Collection[str], *, is_code: bool = False) -> str:
    for string in sorted(
        (s for s in strings if repr(s)[1:-1][:_START] in text or s[:_START] in text),
        key=len,
        reverse=True,
    ):
        text = _without(text, string, is_code=is_code)
    return text


def without_strings(report: Report, strings: Collection[str]) -> Report:
    """Hide these strings in a report's messages and generated code, but not in the user's lines."""
    if not strings:
        return report
    cleaned: Report = _mapped(report, lambda text: hidden(text, strings))
    sources = {key: hidden(text, strings, is_code=True) for key, text in report.sources.items()}
    return dataclasses.replace(cleaned, sources=sources)
