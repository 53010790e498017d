"""The sections on the loop around the step."""

from __future__ import annotations

from compile_magic.render.blocks import Block, Column, Paragraph, fold, table
from compile_magic.render.budget import Budget
from compile_magic.render.results import duration, listed
from compile_magic.report import labels
from compile_magic.report.model import Latencies, Loop, Report, Stream
from compile_magic.report.units import count, place


def _stream(stream: Stream) -> list[Block]:
    def row(name: str, times: Latencies) -> list[str]:
        return [name, *map(duration, (times.median_s, times.p99_s, times.worst_s))]

    columns = [Column(count(stream.requests, "request"))]
    columns += [Column(title, "number") for title in ("Median", "99th percentile", "Worst")]
    rows = [row(labels.BASELINE["eager"], stream.eager)]
    if stream.compiled is None:
        said = f"Over all of the requests, compiled: {labels.STATUS[stream.status]}."
        return [*table(columns, rows), Paragraph(said, "warning", "Warning:")]
    blocks = table(columns, [*rows, row("compiled", stream.compiled)])
    if stream.restart_s is not None:
        text = f"A restart takes {duration(stream.restart_s)} to be warm, from the disk's caches."
        blocks.append(Paragraph(text, "muted"))
    return blocks


def _details(loop: Loop) -> list[Block]:
    text = f"The mean of {count(loop.passes, 'pass', 'passes')}, as the program ran them."
    if loop.recompiles:
        causes = listed(*(labels.RECOMPILE[cause] for cause in loop.recompiles), separator=" and ")
        text += f" The run will compile again for {causes}."
    if loop.cold_compile_s is not None:
        text += f" The pay-back counts {duration(loop.cold_compile_s)} of compiling, from cold."
    columns = [Column("Workers", "number"), Column("Pinned"), Column("A batch every", "number")]
    rows = [
        [str(t.num_workers), "yes" if t.pin_memory else "", duration(t.batch_s)]
        for t in loop.loaders
    ]
    return [Paragraph(text), *table(columns, rows)]


def loop(report: Report, budget: Budget) -> list[Block]:
    """Where the time of a pass goes, each part with its line."""
    if (result := report.loop) is None:
        return []
    parts, more = budget.first(result.parts, "part")
    columns = [Column("A pass"), Column("Time", "number"), Column("Share", "number")]
    columns += [Column("Line"), Column("Code", "code")]
    rows = [
        [
            labels.PART[part.kind],
            duration(part.seconds),
            f"{part.seconds / result.seconds:.0%}",
            place(part.origin.file, part.origin.line),
            part.origin.code[:50],
        ]
        for part in parts
    ]
    blocks = table(columns, rows) + more + (_stream(result.stream) if result.stream else [])
    return blocks + fold("The loop", f"{duration(result.seconds)} a pass", _details(result))


def patch(report: Report) -> list[Block]:
    if report.patch is None:
        return []
    return [Paragraph(report.patch.summary, "plain" if report.patch.written else "warning")]
