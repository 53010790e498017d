"""Inductor's modes and options: check them before any work is done, and set them for a block."""

from __future__ import annotations

import contextlib
import typing
from collections.abc import Mapping
from typing import Any

from compile_magic.errors import SettingsError, unknown
from compile_magic.settings.values import MODES


def _modes() -> dict[str, Any]:
    from torch._inductor import list_mode_options

    return list_mode_options()


def check_mode(mode: str) -> None:
    if mode not in MODES and mode not in _modes():
        raise SettingsError(unknown("mode", mode, _modes()))


def mode_options(mode: str | None, dynamic: bool | None) -> dict[str, Any]:
    """The Inductor options that a mode stands for."""
    if mode in (None, "default"):
        return {}
    from torch._inductor import list_mode_options

    return dict(list_mode_options(mode, dynamic))


def known_options() -> dict[str, Any]:
    from torch._inductor import config

    return dict(config.get_config_copy())


def checked_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Inductor options, with known names and values of the right type."""
    if not options:
        return {}
    from torch._inductor import config

    known = known_options()
    checked = {}
    for key, value in options.items():
        if key not in known:
            raise SettingsError(unknown("Inductor option", key, known))
        kind = config.get_type(key)  # type: ignore[attr-defined]
        if (kind is bool and value in (0, 1)) or (kind is float and type(value) is int):
            value = kind(value)
        if typing.get_origin(kind) is None and not isinstance(value, kind):
            raise SettingsError(
                f"The option {key} takes a value such as {known[key]!r}, not {value!r}."
            )
        checked[key] = value
    if checked.get("freezing_discard_parameters"):
        raise SettingsError("freezing_discard_parameters would destroy your weights. Leave it out.")
    return checked


def option_patch(options: Mapping[str, Any]) -> contextlib.AbstractContextManager[Any]:
    """Set Inductor options for a block, also for a user's backend that calls Inductor."""
    from torch._inductor import config

    patch: contextlib.AbstractContextManager[Any] = config.patch(dict(options))
    return patch
