"""Name a function or module that was passed as an object, as its caller would."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from compile_magic.compiler.dynamo.frames import original
from compile_magic.errors import SettingsError
from compile_magic.step.definition import Call


def name_of(target: Any, variables: Mapping[str, Any]) -> str:
    """The caller's name for a target, so that the code to paste fits their script."""
    for name, value in variables.items():
        if value is target and not name.startswith("_"):
            return name
    if inspect.ismethod(target):
        return f"{name_of(target.__self__, variables)}.{target.__name__}"
    name = getattr(original(target), "__name__", "model")
    return name if name.isidentifier() else "function"


def others_in(
    given: Sequence[Any], variables: Mapping[str, Any], evaluate: Callable[[str], Any]
) -> list[Call]:
    """The ``--vs`` implementations, named apart. Text is an expression, which may give a list."""
    others: dict[str, Call] = {}
    for item in given:
        value = evaluate(item) if isinstance(item, str) else item
        is_list = isinstance(value, list | tuple)
        for callee in value if is_list else [value]:
            if not callable(callee) or isinstance(callee, type):
                kind = "class" if isinstance(callee, type) else type(callee).__name__
                raise SettingsError(f"--vs takes a function or a module; {item} gives a {kind}.")
            name = item if isinstance(item, str) and not is_list else name_of(callee, variables)
            if name in others and others[name].callee is not callee:
                name = f"{name}_{len(others) + 1}"
            others[name] = Call(name, callee)
    return list(others.values())
