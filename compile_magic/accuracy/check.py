"""Does the compiled code, given what eager was given, do what eager did?

The timed code is tried at the calls of several steps in a row. Where it draws other random numbers
than eager, its values are checked on one more compile, which draws eager's or none.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import gc
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from compile_magic.accuracy.sampling import SPARE_S, CallNumber, Sampler
from compile_magic.accuracy.stages import Judge
from compile_magic.accuracy.track import CheckFailed, CompiledCallFailed, Timed, Track
from compile_magic.accuracy.values import Tolerance
from compile_magic.backends.as_typed import AsTyped
from compile_magic.backends.config import Config
from compile_magic.backends.others import own_names
from compile_magic.backends.protocol import CompiledRunner, Runner
from compile_magic.compiler import backward
from compile_magic.compiler.captured import Capture, Graph
from compile_magic.compiler.dynamo.frames import never_compile
from compile_magic.compiler.eager_trace import in_backward
from compile_magic.compiler.uncharted import UnchartedRun
from compile_magic.errors import RankError, first_line
from compile_magic.measure.checked import Check, Draws, Gap, Judgement, Value
from compile_magic.runtime import devices, interrupts
from compile_magic.runtime.patching import replaced
from compile_magic.runtime.progress import Progress, RunStage, Update
from compile_magic.runtime.ranks import Ranks
from compile_magic.settings import Settings
from compile_magic.step.prepare import PreparedStep
from compile_magic.step.targets import Target

LEAST_STEPS, MOST_STEPS = 4, 20
"""How many steps a check runs. Past the least, it goes on only while the code recompiles."""
_QUIET_STEPS = 2
_LONG_LOOP = 64
"""With this many calls, one step moves its state on enough to stand for several."""


@dataclass(frozen=True)
class Extent:
    """How far a check goes."""

    most_steps: int = MOST_STEPS
    spare_s: float = SPARE_S
    """The time allowed for checking more of the first step's calls than a spread."""
    calls: frozenset[int] = frozenset()
    """The numbers of calls that are checked in any case."""
    only: CallNumber | None = None
    """The one call to check. Those before it then run compiled."""
    may_compile: bool = True
    """Whether code that draws other random numbers is compiled again."""


WHOLE_CHECK = Extent()


class Checker:
    """Checks the runners of one prepared step. Each check leaves the step's state as it was."""

    def __init__(self, prepared: PreparedStep, settings: Settings, progress: Progress) -> None:
        self._prepared, self._settings, self._progress = prepared, settings, progress

    def _track(
        self,
        runner: Runner,
        timed: Timed,
        extent: Extent,
        *,
        cuda_graphs: bool,
        config: Config | None = None,
    ) -> tuple[Track, Judge]:
        prepared, settings = runner.prepared, self._settings
        is_lossy = config is not None and config.rewrites.is_lossy
        ignored = own_names(prepared, config.other) if config and config.other else ()
        judge = Judge(
            Tolerance(settings.rtol, settings.atol, (settings.max_error or 0.0) * is_lossy),
            prepared.ranks if prepared.eager_run.has_collective else Ranks(),
            prepared.eps,
            self._progress,
            may_leave_unwritten=prepared.eager_run.makes_empty,
        )
        sampler = Sampler(judge.ranks, extent.spare_s, extent.calls, extent.only)
        return Track(runner, judge, timed, sampler, cuda_graphs=cuda_graphs, ignored=ignored), judge

    def _walk(
        self, runner: Runner, track: Track, most_steps: int, *, dropout: bool = True
    ) -> Check:
        """Check steps in a row, with the state moving on, until a few pass with no compile."""
        prepared, guard, ranks = self._prepared, self._prepared.guard, self._prepared.ranks
        watcher = UnchartedRun(guard.save_before_write)
        ended: dict[str, Any] = {}
        quiet_steps, capture = 0, getattr(runner, "capture", Capture())
        with contextlib.ExitStack() as stack:
            stack.callback(guard.restore)
            run = stack.enter_context(runner.active(track.wrap))
            guard.reset()
            stack.enter_context(prepared.safety.barrier.new_path())
            stack.enter_context(held_in_eval([] if dropout else guard.objects))
            while True:
                compiles, is_later = runner.compiles, track.steps > 0
                is_uncharted = prepared.changes_state if is_later else False
                is_uncharted |= not dropout and prepared.eager_run.has_indexes
                try:
                    track.step(functools.partial(watcher.run, run) if is_uncharted else run)
                except RankError:
                    raise
                except (Exception, CheckFailed) as error:
                    cause = _root(error) if isinstance(error, CheckFailed) else error
                    ranks.leave_unless_all_fail(cause)
                    if not is_later:
                        ended = {"gap": Gap.CHECK_FAILED, "error": first_line(cause)}
                    elif isinstance(error.__cause__, CompiledCallFailed):
                        ended = {"gap": Gap.LATER_CALL_FAILED, "error": first_line(cause)}
                    else:
                        ended = {"stopped_by": first_line(cause)}
                    track.steps -= "stopped_by" in ended
                    ended["ran_out_of_memory"] = isinstance(cause, torch.OutOfMemoryError)
                    break
                repeats_itself = not prepared.changes_state and track.calls >= LEAST_STEPS
                quiet_steps = quiet_steps + 1 if runner.compiles == compiles else 0
                is_enough = track.steps >= LEAST_STEPS or track.sampler.made >= _LONG_LOOP
                is_settled = is_enough and quiet_steps >= min(_QUIET_STEPS, track.steps)
                done = (
                    track.steps >= most_steps or is_settled or repeats_itself or capture.hit_limit
                )
                if ranks.any(track.has_fault) or not ranks.any(not done):
                    break
        chosen, made = track.sampler.chosen, track.sampler.made
        goes_on = track.steps >= MOST_STEPS and quiet_steps < _QUIET_STEPS
        return Check(
            sampled=(chosen, made) if chosen < made else None,
            hits_recompile_limit=ranks.any(capture.hit_limit or goes_on),
            values=tuple(track.values.values()),
            steps=track.steps,
            calls=track.calls,
            shapes=tuple(track.shapes),
            unavailable=tuple(track.unavailable),
            fails_on_another_rank=ranks.any(track.has_fault) and not track.has_fault,
            **ended,
        )

    def of_variant(
        self, runner: CompiledRunner, timed_graphs: Sequence[Graph], extent: Extent
    ) -> Check:
        """Check a compiled variant. ``timed_graphs`` are those that ran when it was timed."""
        check = self._of_variant(runner, timed_graphs, extent)
        if not self._prepared.ranks.any(check.ran_out_of_memory):
            return check
        for guard in filter(None, (self._prepared.guard, self._prepared.outer_guard)):
            guard.move_to_host()
        gc.collect()  # the failed attempt's frames hold its copies
        with devices.short_of_memory():
            return self._of_variant(runner, timed_graphs, extent)

    def _of_variant(
        self, runner: CompiledRunner, timed_graphs: Sequence[Graph], extent: Extent
    ) -> Check:
        known, ranks = set(map(id, timed_graphs)), self._prepared.ranks
        first_calls = _first_calls(runner) if ranks.any(len(known) > 1) else {}
        extent = replace(extent, calls=extent.calls | {n for _, n in first_calls.values()})
        unchecked = known & first_calls.keys()

        def timed(work: Callable[[], object]) -> bool:
            ran = set(map(id, runner.graphs_run(work)))
            unchecked.difference_update(ran)
            return (bool(ran) or not runner.config.is_compiled) and ran <= known

        def tracking(extent: Extent) -> tuple[Track, Judge]:
            config = runner.config
            return self._track(
                runner, timed, extent, cuda_graphs=config.wants_cuda_graphs, config=config
            )

        track, judge = tracking(extent)
        check = self._walk(runner, track, extent.most_steps)
        check = replace(check, draws=judge.draws, drops_casts=judge.saw_cast)
        # Compiled code may lay its outputs out otherwise, and a graph may serve those alone.
        for graph in sorted(unchecked, key=list(first_calls).index) if ranks.size == 1 else ():
            if graph in unchecked and check.passed is not False and check.gap is None:
                more = self._walk(runner, tracking(replace(extent, only=first_calls[graph]))[0], 1)
                check = replace(check, values=_with_faults(check.values, more.values))
                unchecked.update([graph] if more.gap else [])
        if check.passed is not False and check.gap is None:
            if not track.timed_calls:
                check = replace(check, gap=Gap.TIMED_CODE_NOT_REACHED)
            elif unchecked:
                check = replace(check, gap=Gap.GRAPH_NOT_REACHED)
        if not ranks.any(judge.draws is Draws.SKIPPED) or not (
            self._settings.random_check and extent.may_compile
        ):
            return check
        if ranks.any(check.passed is False or check.gap is not None):
            return check
        return self._on_second_compile(runner, check, extent)

    def compile_ahead(self, runner: CompiledRunner) -> None:
        """Leave a variant's second compile in torch's cache, for another process to find."""
        self._on_second_compile(runner, Check(steps=1), Extent(most_steps=1))

    def _on_second_compile(self, runner: CompiledRunner, first: Check, extent: Extent) -> Check:
        """Check the values on a second compile, which draws eager's random numbers.

        Dropout is off, since kernels lay its masks out in many ways.
        """
        self._progress(Update(RunStage.COMPILING_FOR_CHECK))
        second = runner.afresh({"fallback_random": True})
        with contextlib.closing(second):
            second.build()
            config = runner.config
            track, judge = self._track(
                second, _any_code, extent, cuda_graphs=config.wants_cuda_graphs, config=config
            )
            judge.tests_draws = False
            check = self._walk(second, track, min(extent.most_steps, first.steps), dropout=False)
        if check.gap is Gap.CHECK_FAILED:
            return replace(first, gap=Gap.SECOND_COMPILE_FAILED, error=check.error)
        # What the timed code showed by itself stands, unless the second compile finds a fault.
        shown = [value for value in first.values if value.result is not Judgement.RANDOM]
        has_dropout = self._prepared.layers_in_training or judge.draws is Draws.NONE
        draws = Draws.DROPOUT_OFF if has_dropout else Draws.SECOND_COMPILE
        return replace(
            check,
            values=_with_faults(shown, check.values),
            draws=draws,
            drops_casts=judge.saw_cast,
            hits_recompile_limit=first.hits_recompile_limit,
        )

    def of_as_typed(self, runner: AsTyped) -> Check:
        """Check the user's own compiled code, for one step only so that it never recompiles."""
        track, judge = self._track(
            runner, _any_code, Extent(spare_s=SPARE_S / 5), cuda_graphs=runner.is_isolated
        )
        return replace(self._walk(runner, track, 1), draws=judge.draws)


def _with_faults(known: Sequence[Value], more: Sequence[Value]) -> tuple[Value, ...]:
    """The ``known`` values, updated with those in ``more`` that are new or wrong."""
    values = {value.name: value for value in known}
    values |= {v.name: v for v in more if v.name not in values or v.result.passed is False}
    return tuple(values.values())


def _first_calls(runner: CompiledRunner) -> dict[int, CallNumber]:
    """Run the compiled step. By each graph's id, the first call that runs it."""
    numbers: collections.Counter[str] = collections.Counter()
    found: dict[int, CallNumber] = {}

    def wrap(target: Target, compiled: Callable[..., Any]) -> Callable[..., Any]:
        def counted(*args: Any, **kwargs: Any) -> Any:
            results = []
            with runner.unwrapped():
                graphs = runner.graphs_run(lambda: results.append(compiled(*args, **kwargs)))
            if not (backward.is_traced() or in_backward()):
                numbers[target.name] += 1
                for graph in graphs:
                    found.setdefault(id(graph), (target.name, numbers[target.name]))
            return results[0]

        never_compile(counted)
        return functools.update_wrapper(counted, target.eager, updated=())

    try:
        with runner.active(wrap) as run:
            runner.prepared.guard.reset()
            interrupts.allowed(run)
    finally:
        runner.prepared.guard.restore()
    return found


def _any_code(work: Callable[[], object]) -> bool:
    work()
    return True


def _root(error: BaseException) -> BaseException:
    while isinstance(error, CheckFailed | CompiledCallFailed) and error.__cause__:
        error = error.__cause__
    return error


@contextlib.contextmanager
def held_in_eval(objects: list[Any]) -> Iterator[None]:
    """Hold modules in eval despite train(), except batch norm and RNNs, whose kernels differ."""
    with contextlib.ExitStack() as stack:
        for module in objects:
            if not isinstance(module, torch.nn.Module) or isinstance(module, torch.nn.RNNBase):
                continue
            if "training" in vars(module) and not hasattr(module, "running_mean"):
                stack.enter_context(replaced(module, "training", False))
                stack.enter_context(replaced(module, "train", lambda mode=True, own=module: own))
        yield
