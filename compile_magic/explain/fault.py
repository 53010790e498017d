"""Word what ``--locate`` found."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from compile_magic.compiler.captured import Statement
from compile_magic.explain.places import Places
from compile_magic.explain.summary import verdict_text
from compile_magic.measure.located import Ending, Located, Way, WayRound
from compile_magic.measure.measurements import Measurements
from compile_magic.report.model import Fault, Origin
from compile_magic.report.units import count, place, seconds

_MOST_PLACES = 3
_STAGES = {
    "dynamo": "The fault is in Dynamo's tracing: it shows with no compiler behind it.",
    "aot_autograd": "The fault is in AOTAutograd: Dynamo alone does not have it.",
    "inductor": "The fault is in Inductor: Dynamo and AOTAutograd do not have it.",
    "backend": "The fault is in the backend: Dynamo alone does not have it.",
    None: "The stage that has the fault is not known.",
}
_WAYS = {
    Way.OPTION: "With one option changed",
    Way.SWITCH: "With the switch that the error names",
    Way.EAGER_LINES: "With that kept eager",
    Way.GRAPH_BREAKS: "Without `--fullgraph`",
}
_ENDINGS = {
    Ending.OUT_OF_TIME: "The search ran out of time: raise `--budget`.",
    Ending.INTERRUPTED: "The search was interrupted.",
}


def _origins(region: Sequence[Statement], run: Measurements, places: Places) -> list[Origin]:
    """The source lines of a faulty region. A long one gives only its ends: the fault needs both."""
    known = list(dict.fromkeys((s.position, s.module_id) for s in region if s.position))
    shown = known if len(known) <= _MOST_PLACES else [known[0], *known[1 - _MOST_PLACES :]]
    return [places.origin(position, run.step.names.get(module or 0)) for position, module in shown]


def _where(origin: Origin) -> str:
    module = f", in `{origin.module}`" if origin.module else ""
    return f"`{origin.code[:80]}` ({place(origin.file, origin.line)}{module})"


def gain_of(way_round: WayRound, run: Measurements) -> str:
    result = way_round.comparison
    as_typed = run.baseline is not run.eager
    return verdict_text(result.verdict, result.speedup, result.interval, as_typed=as_typed)


def _sentences(found: Located, origins: list[Origin], run: Measurements) -> Iterator[str]:
    yield _STAGES[found.stage]
    if found.is_everywhere:
        yield "It has no one place: it shows in the first line compiled alone, and in the rest."
    elif len(found.region) > len(origins) > 1 or (origins and not found.is_narrowed):
        span = f"from {_where(origins[0])} to {_where(origins[-1])}"
        yield f"It shows with only {count(len(found.region), 'line')} compiled, {span}."
    elif origins:
        lead = "It is at" if found.stage == "dynamo" else "It shows with only this compiled:"
        yield f"{lead} {' and '.join(map(_where, origins))}."
    elif found.is_narrowed and found.stage != "dynamo":
        yield "It does not show once the graph is cut, so it has no line."
    if way := found.way_round:
        yield f"{_WAYS[way.way]} the answer is right, in {seconds(way.median_s)}."
        yield f"{gain_of(way, run)}."
    elif found.ending is Ending.DONE:
        yield "No way round was found."
    if found.ending is not Ending.DONE:
        yield _ENDINGS[found.ending]


def fault_of(found: Located | None, run: Measurements, places: Places) -> Fault | None:
    if found is None:
        return None
    origins = [] if found.is_everywhere else _origins(found.region, run, places)
    way = found.way_round
    workaround = "\n\n".join(filter(None, [way.code.snippet, way.code.step])) if way else None
    return Fault(
        stage=found.stage,
        origins=origins,
        summary=" ".join(_sentences(found, origins, run)),
        workaround=workaround,
        speedup=way.comparison.speedup if way else None,
        reproducer=found.reproducer,
        compiles=found.compiles,
    )
