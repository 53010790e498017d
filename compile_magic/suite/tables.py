"""A suite's results as the tables and sentences that the terminal and the page both show."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from compile_magic.render.budget import printable
from compile_magic.render.results import duration
from compile_magic.report.labels import CHECK, NOT_LASTING, STATUS
from compile_magic.report.units import count
from compile_magic.suite.results import STEPS, Results, Row, groups


@dataclass(frozen=True)
class Cell:
    text: str
    speedup: float | None = None
    """The speed-up that the page draws as a bar."""
    tone: str = ""


@dataclass(frozen=True)
class Table:
    title: str
    columns: list[str]
    rows: list[list[Cell]]


def result_cell(row: Row | None) -> Cell:
    """A row's result as a cell, with no ratio for code that did not compile or was wrong."""
    if row is None:
        return Cell("")
    if row.speedup is None:
        why = NOT_LASTING if row.hits_recompile_limit else STATUS.get(row.status, row.status)
        return Cell(why, tone="bad")
    parts = [f"{row.speedup:.2f}×"]
    if row.speedup_interval:
        parts[0] += f" ({row.speedup_interval[0]:.2f}–{row.speedup_interval[-1]:.2f})"
    parts += ["inconclusive"] if row.verdict == "inconclusive" else []
    parts += ([STATUS["partial"]] if row.status == "partial" else []) + (
        [CHECK[None]] if not row.checked else []
    )
    return Cell(", ".join(parts), row.speedup, (row.verdict or "") if row.checked else "")


def _by_family(rows: Sequence[Row], labels: list[str]) -> Table:
    lines: dict[tuple[str, str], dict[str, Cell]] = {}
    for group in groups(rows):
        mean = f"{group.geometric_mean:.2f}×, " if group.geometric_mean else ""
        doubts = f", {group.inconclusive} inconclusive" if group.inconclusive else ""
        cell = Cell(f"{mean}{group.passed} of {group.total} pass{doubts}", group.geometric_mean)
        lines.setdefault((group.step, group.family), {})[group.configuration] = cell
    body = [
        [*map(Cell, key), *(cells.get(label, Cell("")) for label in labels)]
        for key, cells in lines.items()
    ]
    return Table("Geometric mean and pass rate", ["Step", "Family", *labels], body)


def tables(results: Results) -> Iterator[Table]:
    labels = list(dict.fromkeys(row.configuration for row in results.rows))
    for step in STEPS:
        rows, body = [row for row in results.rows if row.step == step], []
        for model in dict.fromkeys(row.model for row in rows):
            own = {row.configuration: row for row in rows if row.model == model}
            first = next(iter(own.values()))
            facts = str(model), first.input, duration(first.eager_s)
            body.append([*map(Cell, facts), *(result_cell(own.get(label)) for label in labels)])
        if body:
            yield Table(step.capitalize(), ["Model", "Input", "Eager", *labels], body)
    if results.rows:
        yield _by_family(results.rows, labels)


def sentences(results: Results) -> Iterator[str]:
    """The sentences beside the tables: how the suite was measured, and what went wrong."""
    if results.missing:
        yield f"Unfinished: {count(results.missing, 'step')} to go. Run it again to resume."
    if place := results.environment:
        threads = f", {count(place.threads, 'thread')}" if place.device == "cpu" else ""
        weights = " and ".join(sorted({row.weights for row in results.rows} - {""}))
        lower = f" run in {name}" if (name := results.settings.get("precision")) else ""
        dtype = results.settings.get("dtype")
        machine = f"{place.device_name}{threads}; torch {place.torch}"
        yield f"{machine}; {weights} {dtype} weights{lower}."
    yield (
        "A speed-up is eager's median time over the compiled one's, with its 95% interval. "
        "Training is a forward and a backward pass, with no optimizer. A model passes if it "
        "compiles and its answer is shown to match; the means are of those that pass."
    )
    if results.jobs > 1:
        yield (
            f"Up to {results.jobs} processes compiled at once, so compile times are inflated. "
            "Each was timed while all the others were paused."
        )
    details = (f"{r.model}, {r.step}: {r.detail}" for r in results.rows if r.detail)
    yield from dict.fromkeys(details)


def _line(text: str) -> str:
    return printable(" ".join(text.split()), 600)


def markdown(columns: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """A table that also lines up in a terminal."""
    grid = [[_line(cell).replace("|", "\\|") for cell in row] for row in (columns, *rows)]
    widths = [max(3, *map(len, column)) for column in zip(*grid, strict=True)]
    grid.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in grid)


def as_text(results: Results) -> str:
    drawn = (
        f"{table.title}\n\n{markdown(table.columns, [[c.text for c in r] for r in table.rows])}"
        for table in tables(results)
    )
    return "\n\n".join([*drawn, "\n".join(map(_line, sentences(results)))])
