"""All that has to be in place before a step may be repeated, and the proof that it was enough."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field

from compile_magic.barrier import standing
from compile_magic.barrier.attempt import Barrier
from compile_magic.barrier.left_out import Effect, Outcome
from compile_magic.barrier.mapped import copy_on_write
from compile_magic.barrier.native import Watches
from compile_magic.barrier.threads import Started
from compile_magic.compiler.dynamo.frames import original
from compile_magic.compiler.dynamo.switches import eagerly
from compile_magic.compiler.uncharted import UnchartedRun
from compile_magic.runtime.ranks import Ranks
from compile_magic.state import threads, writers
from compile_magic.state.audit import Audit
from compile_magic.state.differences import Cause, Difference
from compile_magic.state.guard import StateGuard
from compile_magic.state.reach import reachable
from compile_magic.step.definition import Step


@dataclass
class Safety:
    step: Step
    audit: Audit
    sharing: threads.Sharing
    barrier: Barrier
    native: Watches
    storages: set[int] = field(default_factory=set)

    @contextlib.contextmanager
    def guarded(self, step: Step) -> Iterator[StateGuard]:
        guard = StateGuard(step.inputs, step.state, [standing.record_of(self.barrier)])
        try:
            with guard, contextlib.ExitStack() as stack:
                stack.callback(self.barrier.tool(Started).end)
                yield guard
        finally:
            self.storages |= guard.storages
            for tensor in guard.beyond_repair():
                self.audit.name(tensor, Cause.NO_COPY)

    @contextlib.contextmanager
    def new_path(self) -> Iterator[None]:
        """Guard a block of eager steps that may do what none before them did."""
        before = self.barrier.changes.moment()
        with self.barrier.new_path(), self.native.unplaced() as wrote:
            yield
        if wrote and self.barrier.changes.moment() is before and self.step.lines:
            line = self.step.lines[-1]
            self.barrier.met[Effect.NATIVE, (line.filename, line.number)] = Outcome.HAPPENED

    def settle_threads(self, ranks: Ranks) -> bool:
        """Settle what the step shares with other threads, and say whether it shares any state."""
        objects = reachable([*self.step.inputs, *self.step.state])
        if (position := self.sharing.first_line_to_feed_a_thread(objects)) is not None:
            self.barrier.refuse(Effect.MESSAGE, position)
        if not ranks.any(writers.shares_any(self.sharing, objects)):
            return False
        with (
            self.guarded(self.step) as guard,
            self.step.modes.applied(),
            eagerly(),
            self.new_path(),
        ):
            run = self.step.bind([original(call.callee) for call in self.step.calls])
            watcher = UnchartedRun(guard.save_before_write)
            for holder, key in writers.settle(self.sharing, objects, lambda: watcher.run(run)):
                self.audit.name(holder, Cause.SHARED, key)
        return True


@contextlib.contextmanager
def audited(step: Step, barrier: Barrier, differences: list[Difference]) -> Iterator[Safety]:
    """Give a step's ``Safety``. Afterwards, ``differences`` gains whatever is not as it was."""
    objects = reachable([*step.inputs, *step.state])
    with threads.settled() as sharing, standing.around(barrier, objects) as native:
        safety = Safety(step, Audit(step.names, step.roots), sharing, barrier, native)
        try:
            with copy_on_write(objects):
                yield safety
        finally:
            differences += safety.audit.differences(safety.storages)
