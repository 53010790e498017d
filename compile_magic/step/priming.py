"""Give each of ``--vs``'s implementations the first call that the step's own has had.

Without it, what one builds on first use, such as a table or Triton's binary, is in every sample.
"""

from __future__ import annotations

import contextlib
from dataclasses import replace

from compile_magic.compiler.dynamo.frames import original
from compile_magic.state.guard import StateGuard
from compile_magic.state.reach import reachable
from compile_magic.step import targets as targeting
from compile_magic.step.definition import Step
from compile_magic.step.names import names_of
from compile_magic.step.watch import watch_repeat, watch_with_room


def call_others_once(step: Step, guard: StateGuard) -> None:
    """Call each once, and restore what the step reaches without it. Failures are reported later."""
    others = [original(other.callee) for other in step.others]
    own = (root for root in step.state if not any(root is other for other in others))
    shared = reachable([*step.inputs, *own, *(original(call.callee) for call in step.calls)])
    _, activities = watch_repeat(step, [guard], [])
    guard.restore()
    targets = targeting.choose(step, activities, names_of(step, guard.objects))
    for other in others if len(targets) == 1 else ():
        (target,), calls = targets, list(step.calls)
        with contextlib.suppress(Exception), contextlib.ExitStack() as stack:
            if target.call is None:
                stack.enter_context(guard.holding(vars(target.callee), target.attribute, other))
            else:
                calls[target.call] = replace(calls[target.call], callee=other)
            watch_with_room(replace(step, calls=calls), [guard], [])
        guard.restore_only(shared)
