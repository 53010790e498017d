"""Reports to and from JSON data and files. What is read is untrusted, and is checked whole."""

from __future__ import annotations

import dataclasses
import json
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from compile_magic.errors import ReportError
from compile_magic.report import units
from compile_magic.report.migrations import upgraded
from compile_magic.report.model import SCHEMA_VERSION, Kernel, Report, SweepResult, Variant
from compile_magic.report.packing import unpacked
from compile_magic.runtime.files import draft_beside, write_whole

MAX_BYTES = 32_000_000
MAX_KERNELS = 20_000

_SAVE_ONE = "Make one with `%%compile_bench --save report.json`."
_SAVE_AGAIN = "Copy the file again, or rerun the cell with --save."
_SAVE_FEWER = "Compare fewer configurations at once, or measure a part of the model with --module."


def to_dict(report: Report) -> dict[str, Any]:
    """Return JSON data. A figure that is NaN or infinite counts as not measured."""
    data: dict[str, Any] = _plain(report)
    return data


def _plain(value: Any) -> Any:
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    if isinstance(value, list | tuple):
        return [item for item in map(_plain, value) if item is not None]
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    data = {field.name: _plain(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if isinstance(value, Variant | SweepResult) and len(data["speedup_interval"] or ()) != 2:
        data["speedup_interval"] = None
    return data


def from_dict(data: object) -> Report:
    """Check JSON data and return its report. Unknown fields are ignored."""
    return _checked(data, "This data")


def load(path: str | os.PathLike[str]) -> Report:
    """Read a report that was saved as ``.json``."""
    file = Path(os.path.expanduser(path))
    try:
        with file.open("rb") as stream:
            content = stream.read(MAX_BYTES + 1)
    except OSError as error:
        raise ReportError(f"Cannot read {file}: {error.strerror}. Check the path.") from error
    _check_size(len(content), str(file))
    return _checked(_parsed(content, str(file)), str(file))


def _parsed(content: bytes, subject: str) -> object:
    try:
        return json.loads(content)
    except (ValueError, RecursionError) as error:
        text = content.decode("utf-8-sig", errors="replace").strip()
        if not text:
            message = f"is empty. {_SAVE_AGAIN}"
        elif text.startswith("<"):
            message = f"is a web page: open it in a browser. Only .json reports load. {_SAVE_ONE}"
        elif not text.startswith("{"):
            message = f"is not a compile-magic report: it is not JSON. {_SAVE_ONE}"
        elif _ends_early(text, error):
            message = f"is cut short: it ends after {units.size(len(content))}. {_SAVE_AGAIN}"
        else:
            message = f"is damaged: it is not valid JSON ({error}). {_SAVE_AGAIN}"
        raise ReportError(f"{subject} {message}") from error


def _ends_early(text: str, error: Exception) -> bool:
    if isinstance(error, UnicodeDecodeError):
        return error.reason == "unexpected end of data"
    if not isinstance(error, json.JSONDecodeError) or error.msg == "Extra data":
        return False
    # The parser points at the start of the string, word or escape that was left unfinished.
    rest = error.doc[error.pos :].strip()
    return error.msg.startswith("Unterminated string") or not (rest and text.endswith("}"))


def _checked(data: object, subject: str) -> Report:
    # Imported here so that showing a report does not wait for pydantic.
    from pydantic import ValidationError

    from compile_magic.report.schema import validate

    _check_format(data, subject)
    try:
        data = unpacked(data, MAX_BYTES)
    except ValueError as error:
        raise ReportError(f"{subject} is damaged: {error}. {_SAVE_AGAIN}") from error
    try:
        report = validate(data)
    except ValidationError as error:
        first = error.errors()[0]
        where = "".join(f"[{p}]" if isinstance(p, int) else f".{p}" for p in first["loc"][1:])
        problem = f"{where[1:200]!r}: {first['msg']}" if where else first["msg"]
        raise ReportError(f"{subject} is damaged: {problem}. {_SAVE_AGAIN}") from None
    except (TypeError, ValueError, RecursionError) as error:
        raise ReportError(f"{subject} is not JSON data: {error}. Pass `to_dict()`.") from error
    _check_kernel_count(report, subject)
    for fault in _inconsistencies(report):
        raise ReportError(f"{subject} is damaged: {fault}. {_SAVE_AGAIN}")
    return upgraded(report)


def _check_format(data: object, subject: str) -> None:
    fields = data if isinstance(data, dict) else {}
    if "nbformat" in fields:
        raise ReportError(f"{subject} is a notebook, not a compile-magic report. {_SAVE_ONE}")
    if "schema_version" not in fields or not fields.keys() & {"environment", "variants"}:
        raise ReportError(f"{subject} is not a compile-magic report. {_SAVE_ONE}")
    version = fields["schema_version"]
    if isinstance(version, int) and version > SCHEMA_VERSION:
        raise ReportError(
            f"{subject} was made by a newer compile-magic: its format is version {version}, and "
            f"this one reads version {SCHEMA_VERSION}. Upgrade compile-magic to open it."
        )
    if version != SCHEMA_VERSION:
        raise ReportError(f"{subject} is damaged: no format has its schema_version. {_SAVE_AGAIN}")


def _check_size(size_bytes: int, subject: str) -> None:
    if size_bytes > MAX_BYTES:
        limit = f"{MAX_BYTES // 1_000_000} MB"
        raise ReportError(f"{subject} is over the limit of {limit} for a report. {_SAVE_FEWER}")


def _check_kernel_count(report: Report, subject: str) -> None:
    count = sum(len(variant.kernels) for variant in report.variants)
    count = max(count, len(report.diff.changes) if report.diff else 0)
    if count > MAX_KERNELS:
        raise ReportError(
            f"{subject} has {count:,} kernels, over the limit of {MAX_KERNELS:,}. {_SAVE_FEWER}"
        )


def _kernels(report: Report) -> Iterator[Kernel]:
    for variant in report.variants:
        yield from variant.kernels
    for change in report.diff.changes if report.diff else ():
        yield from filter(None, (change.before, change.after))


def _inconsistencies(report: Report) -> Iterator[str]:
    """Yield the faults that the schema cannot express."""
    holders: list[Kernel | Variant] = [*_kernels(report), *report.variants]
    source_ids = [kernel.source_id for kernel in _kernels(report)]
    source_ids += [stage.source_id for holder in holders for stage in holder.stages]
    for source_id in source_ids:
        if source_id is not None and source_id not in report.sources:
            yield f"it refers to the source {source_id!r}, which it does not hold"
    for variant in report.variants:
        if not all(0 <= index < len(variant.kernels) for index in variant.launch_order):
            yield f"the launch order of {variant.label!r} refers to a kernel that it does not hold"
    results: list[Variant | SweepResult] = [*report.variants]
    for point in report.sweep.points if report.sweep else ():
        results += point.results
    for result in results:
        if result.speedup_interval is not None and len(result.speedup_interval) != 2:
            yield f"the speed-up interval of {result.label!r} is not a pair of numbers"
    for change in report.diff.changes if report.diff else ():
        absent = (change.before is None, change.after is None)
        if absent != (change.change == "added", change.change == "gone"):
            yield f"a kernel marked {change.change!r} in its diff has the wrong sides"


def check_destination(path: str | os.PathLike[str]) -> Path:
    """Return the file that ``save`` would write, or refuse before any work is spent on it."""
    named = Path(os.path.expanduser(path))
    if named.suffix.lower() not in (".json", ".html"):
        raise ReportError(
            f"Cannot save as {str(named)!r}. End the name in .json (data) or .html (a page)."
        )
    return writable(path)


def writable(path: str | os.PathLike[str]) -> Path:
    """Return the file behind a path, or say why it cannot be written."""
    named = Path(os.path.expanduser(path))
    file = Path(os.path.realpath(named))  # Write through a link, and keep the link.
    if os.path.isdir(file):
        raise ReportError(f"Cannot save to {named}: it is a folder. Choose another name.")
    if not os.path.isdir(file.parent):
        raise ReportError(f"Cannot save to {named}: no folder {file.parent}. Create it first.")
    if os.path.exists(file) and not os.access(file, os.W_OK):
        raise ReportError(f"Cannot save to {named}: the file is read-only. Choose another name.")
    # Only a write tells: permission bits know nothing of read-only mounts and network shares.
    probe = draft_beside(file)
    try:
        probe.touch(exist_ok=False)
        probe.unlink()
    except OSError as error:
        raise ReportError(
            f"Cannot save to {named}: the folder is not writable ({error.strerror}). "
            "Choose another folder."
        ) from error
    return file


def save(report: Report, path: str | os.PathLike[str]) -> None:
    """Write ``.json`` data or an ``.html`` page. An old file is replaced whole or not at all."""
    file = check_destination(path)
    _check_kernel_count(report, "This run")
    if Path(path).suffix.lower() == ".html":
        from compile_magic.render.page import render_page

        content = render_page(report).encode(errors="replace")
    else:
        text = json.dumps(to_dict(report), indent=1, ensure_ascii=False, allow_nan=False)
        content = f"{text}\n".encode(errors="replace")
        _check_size(len(content), "This run")
    try:
        write_whole(file, content)
    except OSError as error:
        raise ReportError(
            f"Cannot save to {file}: {error.strerror}. Nothing was changed; try another place."
        ) from error
