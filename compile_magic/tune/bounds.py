"""The bounds that a trial must keep: its error against the cell as typed, and its peak memory."""

from __future__ import annotations

import contextlib
from dataclasses import replace
from typing import Any

import torch

from compile_magic.accuracy.check import held_in_eval
from compile_magic.accuracy.deviation import Answer, answer_of, deviation
from compile_magic.backends.coded import Coded
from compile_magic.backends.config import Config
from compile_magic.backends.protocol import Runner
from compile_magic.benchmark.experiment import Experiment, Live, LiveVariant
from compile_magic.compiler.features import WHILE_RUNNING, optional
from compile_magic.errors import SettingsError
from compile_magic.fast.layout import convolution_weights
from compile_magic.measure.checked import Deviation, Draws
from compile_magic.measure.measurements import Costs
from compile_magic.report.units import percent, size
from compile_magic.tune import replays

MARGIN = 0.8
"""The share of ``--max-error`` that may be spent. The rest is for inputs that were not seen."""
_SAME_UPDATE = 1e-3
_NOTHING_COMPARED = "Its error cannot be measured: the step gives no tensor to compare."


class Bounds:
    """Its methods give the reason why a trial is out, or None. A step's errors pass through."""

    def __init__(self, experiment: Experiment, eager_peak_bytes: int | None = None) -> None:
        """In a worker, ``eager_peak_bytes`` is from the notebook's process, which may hold more."""
        self._experiment, self._prepared = experiment, experiment.prepared
        self._max_error = experiment.settings.max_error or 0.0
        self._typed: dict[bool, Answer] = {}
        experiment.measure_peak(experiment.eager, self._prepared.unavailable)
        own_bytes = experiment.eager.measured.peak_memory_bytes or 0
        self._held_elsewhere_bytes = max((eager_peak_bytes or 0) - own_bytes, 0)
        self._add_the_rest(experiment.eager)
        limit, eager = experiment.settings.max_memory, experiment.eager.measured.peak_memory_bytes
        if limit is not None and eager is None:
            raise SettingsError(
                "This device does not tell its peak memory. Leave out --max-memory."
            )
        self.memory_bytes = limit.in_bytes(eager or 0) if limit else None

    def _add_the_rest(self, side: Live[Any, Any]) -> None:
        if (peak := side.measured.peak_memory_bytes) is not None:
            side.note(peak_memory_bytes=peak + self._held_elsewhere_bytes)

    def measure_peak(self, variant: LiveVariant) -> None:
        runner = variant.runner
        self._experiment.measure_peak(variant, runner.capture.unavailable, runner.pooled_bytes)
        self._add_the_rest(variant)

    def _deviation(self, runner: Runner, *, dropout: bool = True) -> Deviation | None:
        held = [] if dropout else self._prepared.guard.objects
        if dropout not in self._typed:
            self._typed[dropout] = answer_of(self._experiment.eager.runner, held_in_eval(held))
        return deviation(answer_of(runner, held_in_eval(held)), self._typed[dropout])

    def uncompiled(self, config: Config) -> Deviation | None:
        """That of its rewrites alone, with dropout off. It costs no compile."""
        with contextlib.closing(Coded(self._prepared, config.uncompiled())) as runner:
            runner.build()
            found = self._deviation(runner, dropout=not self._prepared.is_random)
        return found and replace(found, is_uncompiled=True)

    def beyond_max_error(self, found: Deviation | None, share: float = MARGIN) -> str | None:
        if found is None:
            return _NOTHING_COMPARED
        if found.error > self._max_error:
            return f"Its error is over the bound, {percent(self._max_error)}."
        if found.error > share * self._max_error:
            return f"Its error is so near {percent(self._max_error)} that other inputs may pass it."
        return None

    def _beyond_rounding(self, config: Config) -> str | None:
        eps = self._prepared.eps
        has_convolutions = any(map(convolution_weights, self._prepared.models))
        convolves_in_tf32 = has_convolutions and self._prepared.device.type == "cuda"
        if convolves_in_tf32 or self._prepared.step.modes.values["matmul_precision"] != "highest":
            eps = max(eps, torch.finfo(torch.float16).eps)
        if (found := self.uncompiled(config)) is None:
            return _NOTHING_COMPARED
        if found.error > max(1e-4, 4 * eps):
            return f"It changes the answer by {percent(found.error)}, which is more than rounding."
        return _other_update(found)

    def error(self, variant: LiveVariant) -> str | None:
        """For one that passed the check. It also notes the variant's deviation."""
        config, check = variant.runner.config, variant.measured.check
        rewrites, draws = config.rewrites, check is not None and check.draws is not Draws.NONE
        if not rewrites:
            with optional("A trial's error", self._prepared.unavailable, WHILE_RUNNING):
                variant.note(deviation=None if draws else self._deviation(variant.runner))
            return None
        if isinstance(runner := variant.runner, Coded) and runner.graphed and rewrites.is_graphed:
            if fault := replays.fault_of(runner):
                return fault
        # Another layout or dtype spreads the same random numbers otherwise.
        draws |= self._prepared.is_random and not config.is_compiled
        own = None
        if not draws or rewrites.compiles_optimizer:
            own = self._deviation(variant.runner)
        found = self.uncompiled(config) if draws else own
        variant.note(deviation=found)
        reason = (
            self.beyond_max_error(found) if rewrites.is_lossy else self._beyond_rounding(config)
        )
        return reason or _other_update(own or found)

    def memory(self, costs: Costs) -> str | None:
        peak, limit = costs.peak_memory_bytes, self.memory_bytes
        if limit is None or (peak is not None and peak <= limit):
            return None
        return f"Its peak memory is {'unknown' if peak is None else f'over {size(limit)}'}."


def _other_update(found: Deviation | None) -> str | None:
    if found is None or found.update_error <= _SAME_UPDATE:
        return None
    return f"Given the same gradients, its update differs by {percent(found.update_error)}."
