"""Name what a run could not put back."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from compile_magic.report.model import Note
from compile_magic.state.differences import Cause, Difference

_MOST_NAMED = 20
_CAUSES = {
    Cause.NO_COPY: "The repeats overwrote {}, and there was no copy to put back. Load that again.",
    Cause.NO_WAY_BACK: "The repeats changed {}, which could not be put back. Move what changes "
    "that out of the step.",
    Cause.SHARED: "The step and another thread both write to {}, so it was not put back, and "
    "holds what the repeats wrote too.",
}


def notes_on(differences: Sequence[Difference]) -> Iterator[Note]:
    for cause, sentence in _CAUSES.items():
        paths = list(dict.fromkeys(f"`{d.path}`" for d in differences if d.cause is cause))
        if paths:
            more = f" and {len(paths) - _MOST_NAMED:,} more" if len(paths) > _MOST_NAMED else ""
            yield Note(level="warning", text=sentence.format(", ".join(paths[:_MOST_NAMED]) + more))
