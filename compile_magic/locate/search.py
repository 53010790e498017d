"""Find the stage and the place of a fault, a way round it, and a reproducer."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from compile_magic.accuracy.check import Extent
from compile_magic.accuracy.narrowing import narrowed
from compile_magic.accuracy.reproducer import Piece, reproducer
from compile_magic.backends.config import Config
from compile_magic.backends.keeping_eager import Place, text_of
from compile_magic.benchmark.experiment import Experiment, LiveVariant
from compile_magic.compiler.captured import Position, Statement
from compile_magic.compiler.dynamo.cutting import Cutter
from compile_magic.compiler.dynamo.switches import switches_named_in
from compile_magic.compiler.inductor.options import known_options
from compile_magic.compiler.positions import user_position_in
from compile_magic.measure.checked import Draws, Gap
from compile_magic.measure.located import Ending, Located, Way, WayRound
from compile_magic.measure.measurements import Failure, Stop, VariantMeasurements
from compile_magic.runtime.progress import RunStage, Update
from compile_magic.state.modes import Modes

_OPTIONS = {
    "pattern_matcher": False,
    "emulate_precision_casts": True,
    "inplace_buffers": False,
    "allow_buffer_reuse": False,
    "layout_optimization": False,
    "split_reductions": False,
    "epilogue_fusion": False,
    "max_fusion_size": 1,
}
"""Each switches off one of Inductor's optimizations. The cheapest to lose comes first."""


def _crashes(measured: VariantMeasurements) -> bool:
    fails_later = measured.check is not None and measured.check.gap is Gap.LATER_CALL_FAILED
    return fails_later or (
        measured.failure is not None and measured.failure.stop is not Stop.TOO_LONG
    )


def has_fault(measured: VariantMeasurements) -> bool:
    return measured.status == "mismatch" or _crashes(measured)


@dataclass(frozen=True)
class FaultyVariant:
    """A configuration that is wrong or fails, and what was measured of it."""

    config: Config
    measured: VariantMeasurements


class Searches:
    """The searches of one experiment. Their compiles are numbered from 1, the same each time."""

    def __init__(
        self,
        experiment: Experiment,
        crashed: Collection[int],
        tell: Callable[[int, Located, int], object],
    ) -> None:
        """``crashed`` are the compiles that have ended a process. ``tell`` is given a fault's
        index, what is known of it, and the number of the compile under way."""
        self.experiment, self.crashed, self.tell = experiment, crashed, tell
        self.compiles = 0

    def run(self, faults: Sequence[FaultyVariant]) -> None:
        for index, fault in enumerate(faults):
            _Search(self, index, fault).run()


class _Search:
    def __init__(self, searches: Searches, index: int, fault: FaultyVariant) -> None:
        self._searches, self._index = searches, index
        self._experiment, self._config = searches.experiment, fault.config
        self._first, check = fault.measured, fault.measured.check
        wrong = [value for value in (check.values if check else ()) if value.result.passed is False]
        self._steps = max([value.step for value in wrong] or [check.steps if check else 1])
        self._extent = Extent(
            most_steps=self._steps,
            spare_s=0.0,
            calls=frozenset(value.call for value in wrong),
            may_compile=bool(check and check.draws in (Draws.SECOND_COMPILE, Draws.DROPOUT_OFF)),
        )
        self._statements: dict[Statement, None] = {}
        self._pieces: list[Piece] = []
        self.found = Located(ending=Ending.OUT_OF_TIME)

    def _note(self, **found: Any) -> None:
        self.found = replace(self.found, **found)
        self._searches.tell(self._index, self.found, self._searches.compiles)

    def _compile(self, config: Config, doing: str) -> LiveVariant:
        self._searches.compiles += 1
        self._note(compiles=self.found.compiles + 1)
        if self._searches.compiles in self._searches.crashed:
            variant = self._experiment.variant(config)
            variant.note(status="failed", failure=Failure(Stop.ERROR, "It crashed.", ""))
            return variant
        update = Update(RunStage.LOCATING, f"{doing}, compile {self.found.compiles}")
        return self._experiment.compile(config, update)

    def _fails(self, config: Config, doing: str) -> bool:
        """In the way that the variant does."""
        trial = self._compile(config, doing)
        try:
            if self._first.check is not None:
                self._experiment.check([trial], self._extent)
            is_wrong = trial.measured.status == "mismatch"
            return is_wrong if self._first.status == "mismatch" else _crashes(trial.measured)
        finally:
            self._experiment.drop(trial)

    def _through(self, backend: Any) -> Config:
        return replace(self._config, backend=backend, mode=None, options={})

    def _region_fails(self, region: Sequence[Statement], doing: str, **options: Any) -> bool:
        arguments = replace(self._config, options={**self._config.options, **options}).arguments()
        arguments.pop("fullgraph", None)
        pieces: list[Piece] = []

        def compile_piece(graph: torch.fx.GraphModule) -> Callable[..., Any]:
            compiled, calls = torch.compile(graph, **arguments), list[None]()

            def run(*args: Any) -> Any:
                if not calls:
                    calls.append(None)
                    pieces.append(Piece(graph, list(map(_kept, args)), Modes.current()))
                return compiled(*args)

            return run

        fails = self._fails(self._through(Cutter(set(region).__contains__, compile_piece)), doing)
        if fails and not options:
            self._pieces = pieces
        return fails

    def _find_stage(self) -> None:
        def note(statement: Statement) -> bool:
            self._statements[statement] = None
            return False

        if self._fails(self._through(Cutter(note, torch.compile)), "trying Dynamo alone"):
            stage = "dynamo"
        elif self._config.backend == "aot_eager":
            stage = "aot_autograd"
        elif self._config.backend != "inductor":
            stage = "backend"
        else:
            stage = (
                "aot_autograd"
                if self._fails(self._through("aot_eager"), "trying AOTAutograd")
                else "inductor"
            )
        self._note(stage=stage)

    def _find_region(self) -> None:
        statements = list(self._statements)

        def fails(run: range) -> bool:
            return self._region_fails(statements[run.start : run.stop], "narrowing it down")

        for run in narrowed(len(statements), fails):
            self._note(region=statements[run.start : run.stop])
        self._note(is_narrowed=True)

    def _mends(self, way: Way, config: Config) -> bool:
        trial = self._compile(config, "trying a way round")
        self._experiment.check([trial], Extent(calls=self._extent.calls))
        if trial.measured.matches:
            self._time(way, trial)
            return True
        if (
            way is Way.EAGER_LINES
            and has_fault(trial.measured)
            and self.found.region[0] == next(iter(self._statements), None)
        ):
            self._note(is_everywhere=True)
        self._experiment.drop(trial)
        return False

    def _time(self, way: Way, trial: LiveVariant) -> None:
        experiment, settings = self._experiment, self._experiment.settings
        experiment.time([trial], repeat=settings.repeat, budget_s=settings.time)
        timed = trial.measured.against(experiment.baseline.measured)
        if timed.samples and timed.comparison:
            figures = timed.samples.median_s, timed.comparison
            self._note(way_round=WayRound(way, trial.runner.code, *figures))

    def _mending_option(self) -> dict[str, Any] | None:
        """Tried on the region alone, which compiles quickly: all at once, and then by halves."""
        names = [name for name in _OPTIONS if name in known_options()]

        def mends(count: int) -> bool:
            options = {name: _OPTIONS[name] for name in names[:count]}
            return not self._region_fails(self.found.region, "trying options", **options)

        if not mends(len(names)):
            return None
        too_few, enough = 0, len(names)
        while enough - too_few > 1:
            middle = (too_few + enough) // 2 if too_few else 1  # the first is the usual one
            too_few, enough = (too_few, middle) if mends(middle) else (middle, enough)
        return {names[enough - 1]: _OPTIONS[names[enough - 1]]}

    def _places(self) -> tuple[Place, ...]:
        prepared, places = self._experiment.prepared, list[Place]()
        modules = {id(m): m for m in prepared.guard.objects if isinstance(m, torch.nn.Module)}
        for statement in self.found.region:
            module, line = modules.get(statement.module_id or 0), text_of(statement)
            if module is None or id(module) not in prepared.names or module in prepared.models:
                places.append(line)
            elif type(module).__module__.startswith("torch."):  # its line is only its caller's
                places.append(module)
            else:
                places.append((module, line))
        return tuple(dict.fromkeys(places))

    def _find_way_round(self) -> None:
        config = self._config
        if self.found.stage == "inductor" and (option := self._mending_option()):
            if self._mends(Way.OPTION, replace(config, options={**config.options, **option})):
                return
        is_rewritten = any(target.definition for target in self._experiment.prepared.targets)
        if is_rewritten or len(self.found.region) == len(self._statements):
            return  # the pasted expression has other lines, or nothing would be left to compile
        self._mends(Way.EAGER_LINES, replace(config, fullgraph=False, eager_places=self._places()))

    def _try_named_switch(self) -> bool:
        message = self._first.failure.message if self._first.failure else ""
        return any(
            self._mends(Way.SWITCH, replace(self._config, switches={path: value}))
            for path, value in switches_named_in(message).items()
        )

    def _try_leaving_eager(self, position: Position) -> None:
        """Leave out of the trace each part of the model whose ``forward`` holds a line."""
        prepared = self._experiment.prepared
        parts = (
            m for model in prepared.models for m in model.modules() if m not in prepared.models
        )
        modules = tuple(m for m in parts if id(m) in prepared.names and _holds(m, position))
        if modules:
            config = replace(self._config, fullgraph=False, eager_modules=modules)
            self._mends(Way.EAGER_LINES, config)

    def _write_reproducer(self) -> None:
        self._experiment.progress(Update(RunStage.LOCATING, "trying the reproducer"))
        if self.found.is_everywhere or not self._pieces or self._experiment.prepared.is_random:
            return
        failure = self._first.failure
        said = (
            re.findall(r"^\w*(?:Error|Exception)\b.{0,60}", failure.message, re.M)
            if failure
            else []
        )
        error = (said[-1].rstrip(": ") if said else "Error") if _crashes(self._first) else None
        script = reproducer(self._pieces[-1], self._config.arguments(), self._steps, error)
        self._note(reproducer=script)

    def run(self) -> None:
        self._find_stage()
        is_mended = self._try_named_switch()
        if self.found.stage != "dynamo":
            self._find_region()
            if self.found.region:
                if not is_mended:
                    self._find_way_round()
                self._write_reproducer()
        elif failure := self._first.failure:
            position = user_position_in(failure.message)
            region = [Statement(position, None)] if position else []
            self._note(region=region, is_narrowed=True)
            if not is_mended and failure.stop is Stop.GRAPH_BREAK and self._config.fullgraph:
                is_mended = self._mends(Way.GRAPH_BREAKS, replace(self._config, fullgraph=False))
            if not is_mended and position is not None:
                self._try_leaving_eager(position)
        self._note(ending=Ending.DONE)


def _holds(module: torch.nn.Module, position: Position) -> bool:
    code = getattr(inspect.unwrap(module.forward), "__code__", None)
    lines = {line for *_, line in code.co_lines()} if code else set()
    return code is not None and code.co_filename == position[0] and position[1] in lines


def _kept(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    return value.detach().clone().requires_grad_(value.requires_grad)
