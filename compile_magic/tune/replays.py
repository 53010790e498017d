"""Check a step's CUDA graph: that it is replayed, and does what the checked code does."""

from __future__ import annotations

import contextlib
import math

from compile_magic.accuracy.deviation import Sample, error_beyond_rounding
from compile_magic.backends.coded import Coded
from compile_magic.backends.protocol import Runner
from compile_magic.fast.graphing import MOST_GRAPHS
from compile_magic.integrations import transformers
from compile_magic.measure.compiles import rehearse_steps
from compile_magic.report.units import percent
from compile_magic.runtime import interrupts
from compile_magic.state.nested import tensors_in

_SAME = 1e-3
_TIMES_THE_NOISE = 4
"""Some kernels add in no fixed order, so two plain steps differ as well."""
_STEPS_IN_A_ROW = 3
Effects = dict[str, list[Sample]]


def _replays(runner: Coded) -> int:
    return sum(own.replays for own in runner.graphed)


def _state(runner: Coded) -> list[Sample]:
    guard = runner.prepared.guard
    return [Sample.of(t) for t in guard.tensors if guard.changes(t) and t.is_floating_point()]


def _effects(runner: Coded, *, replayed: bool) -> Effects:
    guard = runner.prepared.guard
    with contextlib.ExitStack() as stack:
        if not replayed:
            stack.enter_context(runner.unreplayed())
            stack.enter_context(transformers.as_if_capturing())
        results = stack.enter_context(runner.noting_results())
        run = stack.enter_context(runner.active())
        guard.reset()
        before = _state(runner)
        interrupts.allowed(run)
    gradients = (t.grad for t in guard.tensors if t.is_leaf and t.grad is not None)
    after = _state(runner)
    return {
        "result": [Sample.of(tensor) for tensor in tensors_in(results)],
        "gradient": list(map(Sample.of, gradients)),
        "state": after,
        "update": [new.minus(old) for old, new in zip(before, after, strict=True)],
    }


def _errors(actual: Effects, expected: Effects) -> dict[str, float]:
    """Each is relative. That of the update is less what the state's last bit explains."""
    rounded: Effects = {"result": [], "gradient": [], "update": expected["state"]}
    return {
        name: error_beyond_rounding(actual[name], expected[name], state)
        if len(actual[name]) == len(expected[name])
        else math.inf
        for name, state in rounded.items()
    }


def _goes_on_replaying(runner: Coded) -> bool:
    """In use nothing resets the state between steps. A first step alone finds no gradients."""
    prepared, counts = runner.prepared, set[int]()
    rehearse_steps(prepared, _STEPS_IN_A_ROW)
    with runner.active() as run, prepared.safety.barrier.new_path():
        prepared.guard.reset()
        without = [own for own in prepared.guard.tensors if own.is_leaf and own.grad is None]
        for _ in range(_STEPS_IN_A_ROW):
            before = _replays(runner)
            interrupts.allowed(run)
            counts.add(_replays(runner) - before)
            prepared.guard.reset_inputs()
            for tensor in without:
                tensor.grad = None
    return len(counts) == 1


def unserved(runner: Runner) -> str | None:
    """Why a variant's decode loop left the step's ``generate`` as it is, if it did."""
    loops = runner.graphed if isinstance(runner, Coded) else ()
    reason = next((getattr(loop, "unserved", None) for loop in loops), None)
    return reason and f"It does not serve this call, since {reason}."


def fault_of(runner: Coded) -> str | None:
    """Why a warm variant's graph cannot be trusted, if it cannot."""
    guard = runner.prepared.guard
    try:
        expected, calls = _effects(runner, replayed=False), _replays(runner)
        actual = _effects(runner, replayed=True)
        refusal = next(filter(None, (own.refusal for own in runner.graphed)), None)
        if _replays(runner) == calls or (refusal and len(runner.graphed) == 1):
            return f"It is no graph: {refusal or 'none was replayed'}."
        noise = _errors(_effects(runner, replayed=False), expected)
        for name, error in _errors(actual, expected).items():
            if not error <= max(_SAME, _TIMES_THE_NOISE * noise[name]):
                return f"In a replay its {name} differs by {percent(min(error, 9.99))}."
        if not runner.config.rewrites.graph:
            return None
        if runner.graphed[0].has_too_many_shapes:
            return f"Its batches have over {MOST_GRAPHS} shapes. Pad them to a few."
        if _goes_on_replaying(runner):
            return None
        changed = runner.graphed[0].changed
        cause = f", since `{changed}` changes" if changed else ""
        return f"The next step needs another graph{cause}."
    finally:
        guard.restore()
