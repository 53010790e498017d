"""Compressing the bulkiest parts of a report's data, so that a notebook stays small.

A part leaves a valid stand-in behind, so a reader that ignores ``packed`` still has every figure.
"""

from __future__ import annotations

import base64
import copy
import json
import zlib
from collections.abc import Iterator
from typing import Any

_ABSENT_CODE = "This code is in `packed`. compile_magic.report.files.from_dict reads it."
_NOTEBOOK_INDENT = 6

_Place = tuple[str | int, ...]


def _timelines(data: dict[str, Any]) -> Iterator[tuple[_Place, Any]]:
    for name in ("eager", "as_typed"):
        if data[name]:
            yield (name, "timeline"), None
    for index in range(len(data["variants"])):
        yield ("variants", index, "timeline"), None


def _code(data: dict[str, Any]) -> Iterator[tuple[_Place, Any]]:
    for key, text in data["sources"].items():
        if len(text) > len(_ABSENT_CODE):
            yield ("sources", key), _ABSENT_CODE


def _attribution(data: dict[str, Any]) -> Iterator[tuple[_Place, Any]]:
    for index, variant in enumerate(data["variants"]):
        for name in ("launch_order", "by_line", "by_module"):
            yield ("variants", index, name), []
        for kernel in range(len(variant["kernels"])):
            yield ("variants", index, "kernels", kernel, "origins"), []
            yield ("variants", index, "kernels", kernel, "fusion"), None


def _swap(data: Any, place: _Place, value: Any) -> Any:
    for key in place[:-1]:
        data = data[key]
    old, data[place[-1]] = data[place[-1]], value
    return old


def _stored_bytes(data: dict[str, Any]) -> int:
    text = json.dumps(data, indent=1, ensure_ascii=False)
    return len(text.encode(errors="replace")) + _NOTEBOOK_INDENT * text.count("\n")


def packed(data: dict[str, Any], room_bytes: int) -> dict[str, Any]:
    """Pack one kind of part after another until a notebook would store the data in that room."""
    parts: list[tuple[_Place, Any]] = []
    for kind in (_timelines, _code, _attribution):
        if _stored_bytes(data) <= room_bytes:
            break
        data = data if parts else copy.deepcopy(data)
        parts += [(place, _swap(data, place, stand_in)) for place, stand_in in list(kind(data))]
        content = json.dumps(parts, separators=(",", ":")).encode()
        text = base64.b64encode(zlib.compress(content)).decode()
        data["packed"] = {"bytes": len(content), "zlib": text}
    return data


def unpacked(data: Any, most_bytes: int) -> Any:
    """Return the data with its packed parts back in place, or raise ``ValueError``."""
    if "packed" not in data:
        return data
    try:
        data = copy.deepcopy(data)
        content = base64.b64decode(data.pop("packed")["zlib"])
        for place, value in json.loads(zlib.decompressobj().decompress(content, most_bytes)):
            _swap(data, place, value)
    except (LookupError, TypeError, ValueError, RecursionError, zlib.error) as error:
        raise ValueError("its packed parts cannot be read") from error
    return data
