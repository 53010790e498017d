"""How a setting is described, typed and checked."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from compile_magic.errors import SettingsError, unknown


@dataclass(frozen=True)
class Flag:
    """How a setting is typed and explained."""

    help: str
    parse: Callable[[Any], Any]
    """Converts typed text or a Python value, or raises ValueError with what it expected."""
    metavar: str | None = None
    """The value's placeholder in the help, such as ``PATH``; None for a switch."""
    short: str | None = None
    choices: tuple[str, ...] = ()
    negatable: bool = False
    repeatable: bool = False
    if_repeated: str | None = None
    """The warning for a repeated flag that people expect to add up, though only the last counts."""
    notebook_only: bool = False
    one_run: bool = False
    """Whether it applies to one run only, so that ``%config`` offers no default for it."""


def _switch(value: Any) -> bool:
    if not isinstance(value, bool):
        raise ValueError("True or False")
    return value


def setting(default: Any, help: str, parse: Callable[[Any], Any] = _switch, **flag: Any) -> Any:
    return field(default_factory=lambda: default, metadata={"flag": Flag(help, parse, **flag)})


def flags_of(settings: type[Any]) -> dict[str, Flag]:
    """The flags of a settings class, by field name."""
    return {f.name: f.metadata["flag"] for f in dataclasses.fields(settings)}


def spelling(name: str) -> str:
    """``random_check`` is typed as ``--random-check``."""
    return "--" + name.replace("_", "-")


def spellings(flags: Mapping[str, Flag]) -> Iterable[str]:
    """Every way to type a flag."""
    for name, flag in flags.items():
        yield spelling(name)
        if flag.negatable:
            yield spelling(f"no_{name}")
        if flag.short:
            yield f"-{flag.short}"


def parse_values(flags: Mapping[str, Flag], values: Mapping[str, Any]) -> dict[str, Any]:
    """Convert and check each value by its flag."""
    parsed = {}
    for given, value in values.items():
        name = "option" if given == "options" else given  # as torch.compile spells it
        if name not in flags:
            raise SettingsError(unknown("setting", name, flags))
        if value is None:
            continue
        try:
            parsed[name] = flags[name].parse(value)
        except SettingsError:
            raise
        except ValueError as expected:
            raise SettingsError(f"{spelling(name)} takes {expected}, not {value!r}.") from None
    return parsed
