"""Read the flags at the start of a magic's line, and leave the code after them as it was typed."""

from __future__ import annotations

import os
import re
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from compile_magic.errors import SettingsError, unknown
from compile_magic.settings.flags import Flag, spelling, spellings

_FLAG = re.compile(r"--?[A-Za-z][\w-]*(?==|\s|$)")
_VARIABLE = re.compile(r"\$(?:(\w+)|\{(\w+)\})")


@dataclass
class ParsedLine:
    values: dict[str, Any] = field(default_factory=dict)
    words: list[Any] = field(default_factory=list)
    """The words that are neither flags nor their values, on a line that takes no code."""
    code: str = ""


def _word_end(line: str, start: int) -> int:
    """The index at which a word ends: the first space outside quotes, brackets and comma lists."""
    depth, quote = 0, ""
    for index in range(start, len(line)):
        char = line[index]
        if quote:
            quote = "" if char == quote else quote
        elif char in "\"'" and not (index > start and line[index - 1].isalnum() and not depth):
            quote = char
        elif char in "([{":
            depth += 1
        elif char in ")]}":
            depth = max(depth - 1, 0)
        elif char.isspace() and not depth:
            goes_on = line[start:index].rstrip().endswith(",")  # as in: inductor, eager
            if not goes_on or _FLAG.match(line[index:].lstrip()):
                return index
    if quote or depth:
        raise SettingsError(f"A quote or bracket is not closed in: {line[start:]}")
    return len(line)


def _lookup(found: re.Match[str], names: Mapping[str, Any]) -> Any:
    name = found[1] or found[2]
    if name not in names and name not in os.environ:
        raise SettingsError(f"No variable {name!r} for {found[0]}. Define it in an earlier cell.")
    return names[name] if name in names else os.environ[name]


def _value(word: str, names: Mapping[str, Any], *, is_code: bool = False) -> Any:
    """Expand ``$name`` to the object, or inside a word to its text. Single quotes keep a ``$``."""
    if quoted := re.fullmatch(r"'([^']*)'|\"([^\"]*)\"", word):
        if quoted[1] is not None:
            return quoted[1]
        word = quoted[2]
    if whole := _VARIABLE.fullmatch(word):
        value = _lookup(whole, names)
        return value if isinstance(value, str) or not is_code else whole[1] or whole[2]
    name, _, rest = word.partition("=")
    if not is_code and name.isidentifier() and (listed := _VARIABLE.fullmatch(rest)):
        items = _lookup(listed, names)
        if isinstance(items, list | tuple) and any(map(callable, items)):  # they have no text
            return {name: items}
    return word if is_code else _VARIABLE.sub(lambda found: str(_lookup(found, names)), word)


def _named(typed: str, flags: Mapping[str, Flag]) -> Iterator[tuple[str, bool]]:
    """The settings that a flag stands for, each with False if it is negated."""
    shorts = {flag.short: name for name, flag in flags.items() if flag.short}
    name = typed.lstrip("-").replace("-", "_")
    if not typed.startswith("--") and set(name) <= set(shorts):  # -oq
        yield from ((shorts[letter], True) for letter in name)
    elif typed.startswith("--") and name in flags:
        yield name, True
    elif typed.startswith("--no") and name[3:] in flags and flags[name[3:]].negatable:
        yield name[3:], False
    else:
        raise SettingsError(unknown("flag", typed, spellings(flags)))


def parse_line(
    line: str, flags: Mapping[str, Flag], names: Mapping[str, Any], *, takes_code: bool
) -> ParsedLine:
    """Read a magic's line. With ``takes_code``, code starts at ``--`` or the first non-flag."""
    parsed, rest = ParsedLine(), line.strip()
    while rest and not rest.startswith("#"):
        found = _FLAG.match(rest)
        if found is None and takes_code:
            parsed.code = re.sub(r"^--\s+", "", rest)
            break
        if found is None:
            end = _word_end(rest, 0)
            parsed.words.append(_value(rest[:end], names))
            rest = rest[end:].lstrip()
            continue
        rest = rest[found.end() :]
        for name, positive in _named(found[0], flags):
            flag = flags[name]
            if flag.metavar is None:
                if rest.startswith("="):
                    raise SettingsError(f"{found[0]} takes no value. Type it by itself.")
                parsed.values[name] = positive
                continue
            rest = rest.removeprefix("=").lstrip()
            if not rest or rest.startswith("#") or _FLAG.match(rest):
                raise SettingsError(
                    f"{spelling(name)} needs a value: {spelling(name)} {flag.metavar}"
                )
            end = _word_end(rest, 0)
            value, rest = _value(rest[:end], names, is_code=flag.metavar == "EXPR"), rest[end:]
            if flag.repeatable:
                items = list(value) if isinstance(value, list | tuple) else [value]
                value = [*parsed.values.get(name, []), *items]
            elif flag.if_repeated and name in parsed.values:
                warnings.warn(flag.if_repeated, stacklevel=1)
            parsed.values[name] = value
        rest = rest.lstrip()
    return parsed
