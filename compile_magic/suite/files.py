"""A suite's folder: ``suite.json``, from which it resumes, ``suite.csv`` and ``suite.html``."""

from __future__ import annotations

import csv
import io
import json
from dataclasses import asdict
from importlib import resources
from pathlib import Path
from typing import Any

import jinja2
from pydantic import TypeAdapter, ValidationError

from compile_magic.errors import ReportError
from compile_magic.runtime.files import write_whole
from compile_magic.suite.results import Results, Row, groups
from compile_magic.suite.tables import sentences, tables

_COLUMNS = (
    *("row", "model", "family", "step", "configuration", "input", "weights", "status", "checked"),
    *("verdict", "speedup", "speedup_low", "speedup_high", "eager_s", "compiled_s", "compile_s"),
    *("cache_hit", "passed", "total", "pass_rate", "detail", "inconclusive"),
)


def _as_text(value: Any) -> Any:
    """Put a quote before text that starts like a formula, so that a spreadsheet does not run it."""
    is_formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if is_formula else value


def _model_line(row: Row) -> dict[str, Any]:
    low, high = row.speedup_interval or (None, None)
    own = {"row": "model", "model": str(row.model), "family": row.family}
    return asdict(row) | own | {"speedup_low": low, "speedup_high": high, "passed": int(row.passed)}


def as_csv(results: Results) -> str:
    lines = list(map(_model_line, results.rows))
    lines += [
        asdict(g) | {"row": "family", "speedup": g.geometric_mean} for g in groups(results.rows)
    ]
    stream = io.StringIO()
    writer = csv.writer(stream)
    writer.writerow(_COLUMNS)
    writer.writerows([_as_text(line.get(column)) for column in _COLUMNS] for line in lines)
    return stream.getvalue()


def as_page(results: Results) -> str:
    source = resources.files(__package__).joinpath("page.html.jinja").read_text("utf-8")
    drawn = list(tables(results))
    environment = jinja2.Environment(autoescape=True, trim_blocks=True)
    return environment.from_string(source).render(
        tables=drawn[-1:] + drawn[:-1],  # the summary first
        sentences=list(sentences(results)),
        longest=max([1.25, *(row.speedup or 0 for row in results.rows)]),
    )


def write(results: Results, folder: Path) -> None:
    """Write the suite's JSON, page and CSV. Each file is replaced whole or not at all."""
    data = asdict(results) | {"summary": [asdict(group) for group in groups(results.rows)]}
    contents = {
        "suite.json": json.dumps(data, indent=1).encode(),
        "suite.html": as_page(results).encode(errors="replace"),
        "suite.csv": as_csv(results).encode("utf-8-sig", errors="replace"),  # for Excel
    }
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name, content in contents.items():
            write_whole(folder / name, content)
    except OSError as error:
        raise ReportError(
            f"Cannot write {error.filename2 or error.filename}: {error.strerror}. Close any "
            "program that holds it and run the command again, or choose another --out."
        ) from error


def read(folder: Path) -> Results | None:
    """Read the results that an earlier run left in a folder; None if there are none."""
    file = folder / "suite.json"
    try:
        return TypeAdapter(Results).validate_json(file.read_text("utf-8-sig"))
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, UnicodeError, ValidationError) as error:
        raise ReportError(
            f"{file} cannot be read as a suite's results, so the run cannot resume. Choose "
            "another --out, or add --restart to replace it."
        ) from error
