"""Say which side effects, such as writes to files, were left out of the timed repeats."""

from __future__ import annotations

from collections.abc import Iterator

from compile_magic.barrier.left_out import Effect, Outcome
from compile_magic.compiler.captured import Position
from compile_magic.explain.places import Places
from compile_magic.measure.measurements import StepFacts
from compile_magic.report.model import Note
from compile_magic.report.units import place

_MOST_LINES = 8
_EFFECTS = {
    Effect.FILE: "changes to files",
    Effect.ROW: "changes to a database",
    Effect.REQUEST: "requests",
    Effect.PROCESS: "child processes",
    Effect.MESSAGE: "what goes to other threads or processes",
    Effect.TRACKER: "what goes to a tracker",
    Effect.NATIVE: "native code that writes",
}
_OUTCOMES = {
    Outcome.LEFT_OUT: "Left out of the repeats, and so of the time: {}. What those lines compute "
    "is timed.",
    Outcome.SCRATCH_COPY: "The step looks at what it has written, so the repeats made {} to a "
    "scratch copy. That is in the time.",
    Outcome.REFUSED: "A repeat was stopped before {}, which it could not do without.",
    Outcome.HAPPENED: "A repeat ran {}. The cell's own run did not, and we do not know that code, "
    "so it was not stopped in time. Check what it wrote.",
}


def notes_on(step: StepFacts, places: Places) -> Iterator[Note]:
    """Yield notes on side effects. Lines are named, not quoted, as a request may hold a key."""

    def where(positions: list[Position]) -> str:
        named = [place(*places.name_of(position)) for position in sorted(positions)]
        more = f" and {len(named) - _MOST_LINES} more" if len(named) > _MOST_LINES else ""
        return "; ".join(named[:_MOST_LINES]) + more

    if step.narrowed_for is not None:
        yield Note(
            level="warning",
            text=f"Only `{step.code}` is timed, on the inputs that it first had. The whole step "
            "cannot be repeated without what it does outside the process "
            f"({where([step.narrowed_for])}). Move that out of the step to time the rest.",
        )
    for outcome, sentence in _OUTCOMES.items():
        lines: dict[Effect, list[Position]] = {}
        for item in step.left_out:
            if item.outcome is outcome:
                lines.setdefault(item.effect, []).append(item.position)
        if lines:
            listed = ", ".join(
                f"{_EFFECTS[effect]} ({where(own)})" for effect, own in lines.items()
            )
            level = "warning" if outcome is Outcome.HAPPENED else "info"
            yield Note(level=level, text=sentence.format(listed))  # type: ignore[arg-type]
