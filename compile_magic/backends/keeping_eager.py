"""``keeping_eager``: the way round a fault that no option mends."""

from __future__ import annotations

import functools
import linecache
from collections.abc import Callable
from typing import Any

import torch

from compile_magic.compiler.captured import Statement
from compile_magic.compiler.dynamo.cutting import Cutter
from compile_magic.compiler.dynamo.frames import original
from compile_magic.errors import SettingsError

Place = str | torch.nn.Module | tuple[torch.nn.Module, str]


def text_of(statement: Statement) -> str:
    return linecache.getline(*statement.position).strip() if statement.position else ""


def _parts(place: Place) -> tuple[set[int] | None, str | None]:
    match place:
        case str():
            return None, place.strip()
        case torch.nn.Module():
            return set(map(id, place.modules())), None
        case (torch.nn.Module() as module, str() as line):
            return {id(original(module))}, line.strip()
    raise SettingsError(
        f"keeping_eager() takes a line's text, a module, or a pair of them, not {place!r:.60}."
    )


def keeping_eager(*places: Place, **arguments: Any) -> Callable[..., Any]:
    """A backend for ``torch.compile`` that compiles all but some places, with no graph break.

    A place is the text of a source line, a module, or ``(module, line)`` for that line in that
    module alone. ``arguments`` are those of ``torch.compile``, for the rest.
    """
    wanted = list(map(_parts, places))

    def is_compiled(statement: Statement) -> bool:
        return not any(
            (modules is None or statement.module_id in modules)
            and line in (None, text_of(statement))
            for modules, line in wanted
        )

    return Cutter(is_compiled, functools.partial(torch.compile, **arguments))
