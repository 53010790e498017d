"""Whether a variant's compiled code really runs, and whether it would go on doing so."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

import torch

from compile_magic.backends.config import Config
from compile_magic.backends.eager import Eager
from compile_magic.backends.protocol import CompiledRunner
from compile_magic.compiler.captured import Break, Capture, Graph, Recompiled
from compile_magic.compiler.dynamo.errors import full_text, is_graph_break, refused_recompile
from compile_magic.compiler.dynamo.switches import tracing_as_for_fullgraph
from compile_magic.compiler.phase import phase_of
from compile_magic.compiler.uncharted import UnchartedRun
from compile_magic.errors import CompileMagicError
from compile_magic.measure.clock import clock_for
from compile_magic.measure.measurements import Failure, Stop
from compile_magic.measure.timing import KeepsCompiling
from compile_magic.report.model import Status
from compile_magic.runtime import interrupts
from compile_magic.step.prepare import PreparedStep


class CompileTooLong(BaseException):
    """Stops a slow compile. Not an Exception, so that torch and user code do not catch it."""


Confirmed = tuple[Status, list[Graph], Failure | None]


def confirmed(runner: CompiledRunner) -> Confirmed:
    """Run a variant once, and give its status from the compiled graphs that are seen to run."""
    capture, ranks = runner.capture, runner.prepared.ranks
    with runner.active() as run:
        graphs = runner.graphs_run(lambda: clock_for(runner.prepared).sample(run))
    for rank, text in enumerate(ranks.gather(next(iter(capture.failures), None))):
        if text:
            return (
                "failed",
                graphs,
                Failure(Stop.ERROR, text, text, rank if ranks.size > 1 else None),
            )
    if ranks.any(not graphs) and runner.config.is_compiled:
        return "not_compiled", graphs, None
    is_partial = ranks.any(bool(capture.breaks) or capture.hit_limit)
    return "partial" if is_partial else "ok", graphs, None


def failure_of(error: BaseException) -> Failure:
    if isinstance(error, CompileTooLong):
        return Failure(Stop.TOO_LONG, "", full_text(error), phase=phase_of(error))
    if isinstance(error, KeepsCompiling):
        return Failure(Stop.KEEPS_COMPILING, "", full_text(error))
    if is_graph_break(error):
        return Failure(Stop.GRAPH_BREAK, str(error), full_text(error))
    return Failure(Stop.ERROR, f"{type(error).__name__}: {error}", full_text(error))


def rehearse_steps(prepared: PreparedStep, count: int) -> None:
    """Run watched eager steps, to see what the later ones write and catch a bad index safely."""
    watcher = UnchartedRun(prepared.guard.save_before_write)
    with Eager(prepared).active() as run, prepared.safety.new_path():
        prepared.guard.reset()
        for _ in range(count):
            interrupts.allowed(lambda: watcher.run(run))
            prepared.guard.reset_inputs()
    prepared.guard.restore()


def steps_in_a_row(prepared: PreparedStep, wanted: int) -> int:
    """How many of the ``wanted`` steps may be timed with no reset, though they change state."""
    if prepared.guard.step_changes_inputs or prepared.shares_state or prepared.step.taken:
        return 1
    try:
        rehearse_steps(prepared, wanted)
    except CompileMagicError:
        raise
    except Exception:  # the user's step may raise anything, as a schedule does that is used up
        prepared.guard.restore()
        return 1
    return wanted


def recompile_in_use(runner: CompiledRunner) -> Recompiled | None:
    """Call again with only the inputs reset, and see whether a guard fails."""
    guard = runner.prepared.guard
    try:
        rehearse_steps(runner.prepared, 2)
        with (
            runner.active() as run,
            torch.compiler.set_stance("fail_on_recompile"),
            runner.prepared.safety.barrier.new_path(),
        ):
            guard.reset()
            for _ in range(2):
                interrupts.allowed(run)
                guard.reset_inputs()
    except Exception as error:
        return refused_recompile(error)
    finally:
        guard.restore()
    return None


def same_code(
    own: Capture | None, graphs: Sequence[Graph], *, wholly: bool = False
) -> Capture | None:
    """The cost of ``own``'s compiles, if they made some of the graphs' code (``wholly``: all)."""
    made = {wrapper.key for graph in own.graphs for wrapper in graph.wrappers} if own else set()
    used = {wrapper.key for graph in graphs for wrapper in graph.wrappers}
    if own is None or used.isdisjoint(made) or (wholly and not used <= made):
        return None
    return Capture(
        phases_s=dict(own.phases_s),
        cache_hits=own.cache_hits,
        cache_misses=own.cache_misses,
        saved_s=own.saved_s,
    )


def tracing_only(config: Config) -> Config:
    return Config(backend="eager", backend_name="eager", dynamic=config.dynamic)


def later_breaks(runner: CompiledRunner) -> list[Break]:
    """Every graph break that ``fullgraph`` would refuse. By itself it shows only the first."""
    try:
        with contextlib.suppress(Exception), tracing_as_for_fullgraph():
            runner.build()
            with runner.active() as run:
                clock_for(runner.prepared).sample(run)
        return runner.capture.breaks
    finally:
        runner.close()
        runner.prepared.guard.restore()
