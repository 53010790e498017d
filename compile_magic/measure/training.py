"""A training step's time in its forward pass, backward pass and optimizer."""

from __future__ import annotations

import collections
import functools
import time
from collections.abc import Callable, Iterable
from typing import Any

from compile_magic.report.model import TrainingSplit
from compile_magic.step.definition import RunStep
from compile_magic.step.hooks import around_backward, around_optimizers, closure_in


def split_once(
    run: RunStep, objects: Iterable[Any], synchronize: Callable[[], None]
) -> TrainingSplit:
    """Run a training step, waiting for the device between its parts."""
    spent_s: dict[str, float] = collections.defaultdict(float)
    parts: list[str] = []

    def timed(part: str, function: Callable[..., Any], args: Any = (), kwargs: Any = None) -> Any:
        synchronize()
        start = time.perf_counter()
        parts.append(part)
        try:
            return function(*args, **(kwargs or {}))
        finally:
            synchronize()
            elapsed_s = time.perf_counter() - start
            spent_s[parts.pop()] += elapsed_s
            if parts:
                spent_s[parts[-1]] -= elapsed_s

    def stepping(step: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if (closure := closure_in(args, kwargs)) is not None:
            forward = functools.partial(timed, "forward", closure)
            if args:
                args = (forward, *args[1:])
            else:
                kwargs = {**kwargs, "closure": forward}
        return timed("optimizer", step, args, kwargs)

    backward_passes = around_backward(functools.partial(timed, "backward"))
    with backward_passes, around_optimizers(objects, stepping):
        timed("forward", run)
    return TrainingSplit(
        forward_s=spent_s["forward"],
        backward_s=spent_s["backward"],
        optimizer_s=spent_s.get("optimizer"),
    )
