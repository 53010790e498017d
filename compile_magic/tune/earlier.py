"""Remember a search's trials, so that tuning the same step again goes on from them."""

from __future__ import annotations

import hashlib
import types
from collections.abc import Sequence
from dataclasses import replace

from compile_magic.benchmark.experiment import Experiment
from compile_magic.compiler.settings import changed_settings
from compile_magic.runtime.user_code import is_users
from compile_magic.tune.attempts import TrialRecord, TrialState
from compile_magic.tune.policy import Situation

_MOST_STEPS = 8
SEARCHES: dict[str, list[TrialRecord]] = {}
"""By the key of their step, the latest last."""


def key_of(experiment: Experiment, situation: Situation) -> str:
    """All that a trial's speed depends on. The weights' values do not count: they move on."""
    prepared, settings = experiment.prepared, experiment.settings
    functions = (f.__code__ for f in prepared.guard.objects if isinstance(f, types.FunctionType))
    inputs = (t for t in prepared.guard.tensors if not t.is_nested)
    parts = (
        (prepared.step.code, prepared.step.modes, prepared.eager_run.whole.ops),
        [target.name for target in prepared.targets],
        [op.name for op in experiment.eager.measured.ops or ()],
        sorted({(tuple(t.shape), str(t.dtype), str(t.device)) for t in inputs}),
        sorted((c.co_code, c.co_names) for c in functions if is_users(c.co_filename)),
        [config.label for config in situation.plain],
        [move.name for move in (*situation.moves, *situation.uncompiled_moves)],
        (settings.max_error, settings.max_memory, settings.rtol, settings.atol, settings.fullgraph),
        changed_settings(),
    )
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def recalled(key: str) -> list[TrialRecord]:
    return [
        replace(attempt, is_earlier=True, took_over=False, over_best=None, shares=None)
        for attempt in SEARCHES.get(key, ())
    ]


def remember(key: str, attempts: Sequence[TrialRecord]) -> None:
    """Only a search in which something was right: else the user has likely mended the cause."""
    SEARCHES.pop(key, None)
    if any(a.outcome.ending is TrialState.TIMED and a.config.is_compiled for a in attempts):
        ended = TrialState.TIMED, TrialState.REJECTED, TrialState.SLOW_UNCOMPILED
        SEARCHES[key] = [attempt for attempt in attempts if attempt.outcome.ending in ended]
    for old in list(SEARCHES)[:-_MOST_STEPS]:
        del SEARCHES[old]
