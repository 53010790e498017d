"""Does the compiled code, given what eager was given, do what eager did?

The timed code is tried at the calls of several steps in a row. Where it draws other random numbers
than eager, its values are checked on one more compile, which draws eager's or none.
"""

from __future__ import annotations

import contextlib
import functools
import gc
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from compile_magic.accuracy.stages import Judge
from compile_magic.accuracy.track import CheckFailed, CompiledCallFailed, Timed, Track
from compile_magic.accuracy.values import Tolerance
from compile_magic.backends.as_typed import AsTyped
from compile_magic.backends.config import Config
from compile_magic.backends.others import own_names
from compile_magic.backends.protocol import CompiledRunner, Runner
from compile_magic.compiler.captured import Graph
from compile_magic.compiler.uncharted import UnchartedRun
from compile_magic.errors import RankError, first_line
from compile_magic.measure.checked import Check, Draws, Gap, Judgement
from compile_magic.runtime import devices
from compile_magic.runtime.patching import replaced
from compile_magic.runtime.progress import Doing, Progress, Update
from compile_magic.runtime.ranks import Ranks
from compile_magic.settings import Settings
from compile_magic.step.prepare import PreparedStep

LEAST_STEPS, MOST_STEPS = 4, 8


class Checker:
    """Checks the runners of one prepared step. Each check leaves the step's state as it was."""

    def __init__(self, prepared: PreparedStep, settings: Settings, progress: Progress) -> None:
        self._prepared, self._settings, self._progress = prepared, settings, progress

    def _track(
        self, runner: Runner, timed: Timed, *, cuda_graphs: bool, config: Config | None = None
    ) -> tuple[Track, Judge]:
        prepared, settings = runner.prepared, self._settings
        is_lossy = config is not None and config.rewrites.is_lossy
        ignored = own_names(prepared, config.other) if config and config.other else ()
        judge = Judge(
            Tolerance(settings.rtol, settings.atol, (settings.max_error or 0.0) * is_lossy),
            prepared.ranks if prepared.eager_run.has_collective else Ranks(),
            prepared.eps,
            self._progress,
        )
        return Track(runner, judge, timed, cuda_graphs=cuda_graphs, ignored=ignored), judge

    def _walk(
        self, runner: Runner, track: Track, most_steps: int, *, dropout: bool = True
    ) -> Check:
        """Steps in a row, with the state moving on, until a few have passed since any compile."""
        prepared, guard, ranks = self._prepared, self._prepared.guard, self._prepared.ranks
        watcher = UnchartedRun(guard.save_before_write)
        ended: dict[str, Any] = {}
        with contextlib.ExitStack() as stack:
            stack.callback(guard.restore)
            run = stack.enter_context(runner.active(track.wrap))
            guard.reset()
            stack.enter_context(held_in_eval([] if dropout else guard.objects))
            while True:
                compiles, is_later = runner.compiles, track.steps > 0
                try:
                    track.step(
                        functools.partial(watcher.run, run)
                        if is_later and prepared.changes_state
                        else run
                    )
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
                is_settled = track.steps >= LEAST_STEPS and runner.compiles == compiles
                done = track.steps >= most_steps or is_settled or repeats_itself
                if ranks.any(track.has_fault) or not ranks.any(not done):
                    break
        return Check(
            values=tuple(track.values.values()),
            steps=track.steps,
            calls=track.calls,
            shapes=tuple(track.shapes),
            fails_on_another_rank=ranks.any(track.has_fault) and not track.has_fault,
            **ended,
        )

    def of_variant(
        self,
        runner: CompiledRunner,
        timed_graphs: Sequence[Graph],
        most_steps: int = MOST_STEPS,
        *,
        may_compile: bool = True,
    ) -> Check:
        """``timed_graphs`` are those that ran when it was timed."""
        check = self._of_variant(runner, timed_graphs, most_steps, may_compile)
        if not self._prepared.ranks.any(check.ran_out_of_memory):
            return check
        for guard in filter(None, (self._prepared.guard, self._prepared.outer_guard)):
            guard.move_to_host()
        gc.collect()  # the failed attempt's frames hold its copies
        with devices.short_of_memory():
            return self._of_variant(runner, timed_graphs, most_steps, may_compile)

    def _of_variant(
        self,
        runner: CompiledRunner,
        timed_graphs: Sequence[Graph],
        most_steps: int,
        may_compile: bool,
    ) -> Check:
        known = set(map(id, timed_graphs))

        def timed(work: Callable[[], object]) -> bool:
            ran = set(map(id, runner.graphs_run(work)))
            return (bool(ran) or not runner.config.is_compiled) and ran <= known

        track, judge = self._track(
            runner, timed, cuda_graphs=runner.config.wants_cuda_graphs, config=runner.config
        )
        check = replace(
            self._walk(runner, track, most_steps), draws=judge.draws, drops_casts=judge.saw_cast
        )
        if check.passed is not False and check.gap is None and not track.timed_calls:
            check = replace(check, gap=Gap.TIMED_CODE_NOT_REACHED)
        ranks = self._prepared.ranks
        if not ranks.any(judge.draws is Draws.SKIPPED) or not (
            self._settings.random_check and may_compile
        ):
            return check
        if ranks.any(check.passed is False or check.gap is not None):
            return check
        return self._on_second_compile(runner, check, most_steps)

    def _on_second_compile(self, runner: CompiledRunner, first: Check, most_steps: int) -> Check:
        """Dropout is off, since kernels lay its masks out in many ways. Other draws are eager's."""
        self._progress(Update(Doing.COMPILING_FOR_CHECK))
        second = runner.afresh({"fallback_random": True})
        track, judge = self._track(
            second, _any_code, cuda_graphs=runner.config.wants_cuda_graphs, config=runner.config
        )
        judge.tests_draws = False
        with contextlib.closing(second):
            second.build()
            check = self._walk(second, track, most_steps, dropout=False)
        if check.gap is Gap.CHECK_FAILED:
            return replace(first, gap=Gap.SECOND_COMPILE_FAILED, error=check.error)
        # What the timed code showed by itself stands, unless the second compile finds a fault.
        values = {v.name: v for v in first.values if v.result is not Judgement.RANDOM}
        values |= {
            v.name: v for v in check.values if v.name not in values or v.result.passed is False
        }
        has_dropout = self._prepared.layers_in_training or judge.draws is Draws.NONE
        draws = Draws.DROPOUT_OFF if has_dropout else Draws.SECOND_COMPILE
        return replace(
            check, values=tuple(values.values()), draws=draws, drops_casts=judge.saw_cast
        )

    def of_as_typed(self, runner: AsTyped) -> Check:
        """On the first state alone, so that the user's own function never recompiles."""
        track, judge = self._track(runner, _any_code, cuda_graphs=runner.is_isolated)
        return replace(self._walk(runner, track, 1), draws=judge.draws)


def _any_code(work: Callable[[], object]) -> bool:
    work()
    return True


def _root(error: BaseException) -> BaseException:
    while isinstance(error, CheckFailed | CompiledCallFailed) and error.__cause__:
        error = error.__cause__
    return error


@contextlib.contextmanager
def held_in_eval(objects: list[Any]) -> Iterator[None]:
    """All but batch norm and RNNs, whose kernels differ in eval, even if the step calls train()."""
    with contextlib.ExitStack() as stack:
        for module in objects:
            if not isinstance(module, torch.nn.Module) or isinstance(module, torch.nn.RNNBase):
                continue
            if "training" in vars(module) and not hasattr(module, "running_mean"):
                stack.enter_context(replaced(module, "training", False))
                stack.enter_context(replaced(module, "train", lambda mode=True, own=module: own))
        yield
