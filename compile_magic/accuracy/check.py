"""Whether a compiled step gives eager's answer.

Values that differ are judged against a float64 run, and gradients then at weights close by. A step
that draws random numbers, as dropout does, is compiled again for the check alone: with eager's own
draws, and failing that, without dropout.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import torch

from compile_magic.accuracy import nearby_weights
from compile_magic.accuracy.answers import GRADIENT, Answer, Recorder
from compile_magic.accuracy.values import Basis, Judged, Tolerance, against_float64, judge
from compile_magic.backends.eager import Eager
from compile_magic.backends.protocol import CompiledRunner, Runner
from compile_magic.compiler import tensors
from compile_magic.compiler.reference import in_float64
from compile_magic.errors import first_line
from compile_magic.report.model import Accuracy
from compile_magic.report.units import count
from compile_magic.runtime import interrupts
from compile_magic.runtime.patching import replaced
from compile_magic.runtime.progress import Doing, Progress, Update
from compile_magic.settings import Settings
from compile_magic.step.prepare import PreparedStep

_MOST_LISTED = 400
_SECOND_COMPILE = "compile for the check alone (`--no-random-check` skips it)"


class Checker:
    """Holds eager's answer, and judges runners by it."""

    def __init__(self, prepared: PreparedStep, settings: Settings, progress: Progress) -> None:
        self._prepared, self._settings, self._progress = prepared, settings, progress
        # A float64 run takes twice the memory, which inference under TF32 should not need.
        coarse = prepared.kind != "training" and self._uses_tf32()
        self._tolerance = Tolerance(settings.rtol, settings.atol, coarse)
        self._ranks = prepared.ranks
        self._eager = Eager(prepared)
        self._expected: Answer | None = None
        self._references: list[Answer] = []
        self._references_drew = prepared.is_random
        self._eagers_draws = torch.get_rng_state()
        self._drew_as_eager = False
        self._calm: Answer = {}
        """Eager's answer with dropout off."""
        self._dropout_off = False
        self.cut_short = False
        """Whether the step gave more values than can be kept."""
        self._drew = prepared.is_random
        guard, names = prepared.guard, prepared.names
        plain = [tensor for tensor in guard.tensors if tensors.is_plain(tensor)]
        learnt = [t for t in guard.tensors if t.requires_grad and t.is_leaf]
        self._weights = {
            names.get(id(tensor), f"tensor {index}"): tensor
            for index, tensor in enumerate(learnt if prepared.kind == "training" else ())
        }
        buffers = {
            id(buffer)
            for module in guard.objects
            if isinstance(module, torch.nn.Module)
            for buffer in module.buffers(recurse=False)
        }
        self._changed = {
            names.get(id(tensor), f"input {index}"): tensor
            for index, tensor in enumerate(plain)
            if guard.changes(tensor) and (prepared.kind == "inference" or id(tensor) in buffers)
        }

    def _answer(self, runner: Runner, mode: Any = None, seed: int | None = None) -> Answer:
        prepared = self._prepared
        recorder = Recorder(
            prepared.guard.objects,
            self._weights,
            self._changed,
            named_outputs=len(prepared.targets) > 1,
            is_generation=prepared.kind == "generation",
            is_training=prepared.kind == "training",
            follow=self._expected if prepared.kind == "generation" else None,
        )
        with runner.active(recorder.wrap) as run:
            prepared.guard.reset()
            if seed is not None:
                torch.manual_seed(seed)
            held = _held_in_eval(prepared.guard.objects if self._dropout_off else [])
            with held, mode or contextlib.nullcontext():
                answer = interrupts.allowed(lambda: recorder.run(run))
        self._drew = prepared.guard.drew_random_numbers()
        self.cut_short |= not recorder.is_whole
        return answer

    def _compare(self, actual: Answer) -> list[Judged]:
        if self._expected is None:
            raise ValueError("eager's answer comes first")
        names = {**self._expected, **actual}
        expected, tolerance = self._expected, self._tolerance
        return [
            _excuse(
                judge(n, actual.get(n), expected.get(n), _scaled(tolerance, n, expected)), expected
            )
            for n in names
        ]

    def _failed(self, checks: list[Judged]) -> bool:
        return self._ranks.any(any(check.passed is False for check in checks))

    def _uses_tf32(self) -> bool:
        """On a GPU, convolutions use it by default, and matrix products when they are told to."""
        prepared = self._prepared
        names = prepared.eager_run.op_names
        lowered = prepared.step.modes.values["matmul_precision"] != "highest"
        products = lowered and any(name.endswith(("mm", "linear", "matmul")) for name in names)
        return prepared.device.type == "cuda" and (products or any("conv" in n for n in names))

    def _rounding(self) -> float:
        """The relative error of one op, in the least precise format that the step uses."""
        survey, errors = self._prepared.eager_run, [1e-6]
        errors += [torch.finfo(dtype).eps / 5 for dtype in survey.float_dtypes]
        errors += [1e-4] * self._uses_tf32()
        return max(errors) if survey.float_dtypes != {torch.float64} else 1e-15

    def _reference(self) -> Answer:
        """The next float64 answer: the first is exact, and the others are shaken."""
        jitter = self._rounding() if self._references else 0.0
        mode = in_float64(jitter, len(self._references))
        if not self._prepared.is_random or self._dropout_off:
            return self._answer(self._eager, mode)
        # Float64 kernels draw other masks. So eager's rounding is measured with dropout off.
        with self._without_dropout():
            self._calm = self._calm or self._answer(self._eager)
            wide = self._answer(self._eager, mode)
        self._references_drew = self._ranks.any(self._drew)
        expected = self._expected or {}
        return {n: _moved(expected.get(n), self._calm.get(n), value) for n, value in wide.items()}

    def _against_float64(self, checks: list[Judged], actual: Answer) -> list[Judged]:
        """Try one exact reference, then add two that are shaken as rounding would shake them."""
        expected = self._expected or {}
        for needed in (1, 3):
            if self._tolerance.is_given or not self._failed(checks):
                break
            self._progress(Update(Doing.CHECKING_FLOAT64))
            try:
                while len(self._references) < needed:
                    self._references.append(self._reference())
            except Exception as error:
                return [_unreferenced(check, error, self._rounding()) for check in checks]
            checks = [
                check
                if check.passed is not False
                else against_float64(
                    check,
                    actual.get(check.name),
                    expected.get(check.name),
                    [reference.get(check.name) for reference in self._references[:needed]],
                )
                for check in checks
            ]
        return checks

    def _retry_nearby(self, runner: Runner, checks: list[Judged], actual: Answer) -> list[Judged]:
        """Pass a gradient that is a little off at these very weights alone."""
        failed = [check for check in checks if check.passed is False]
        if self._tolerance.is_given or not self._failed(checks):
            return checks
        if self._ranks.any(not nearby_weights.could_explain(failed)):
            return checks
        self._progress(Update(Doing.CHECKING_NEARBY))
        again = self._answer(runner)  # an error that comes and goes must not pass by luck
        repeats = [judge(c.name, again.get(c.name), actual[c.name], Tolerance()) for c in failed]
        del again
        if self._failed(repeats):
            return checks
        for seed in range(nearby_weights.TRIALS):
            eager, own = (
                self._answer(side, nearby_weights.nudged(self._prepared.guard.tensors, seed))
                for side in (self._eager, runner)
            )
            checks = [
                dataclasses.replace(
                    check, passed=True, basis=Basis.NEARBY_WEIGHTS, reason=nearby_weights.REASON
                )
                if check.passed is False and self._agrees(check.name, own, eager)
                else check
                for check in checks
            ]
            if not self._failed(checks):
                break
        return checks

    def _agrees(self, name: str, actual: Answer, expected: Answer) -> bool:
        """At other weights, with the rounding that the references showed at the step's own."""
        own, eager, first = actual.get(name), expected.get(name), (self._expected or {}).get(name)
        check = judge(name, own, eager, self._tolerance)
        if check.passed is False and self._references:
            moved = [_moved(eager, first, reference.get(name)) for reference in self._references]
            check = against_float64(check, own, eager, moved)
        return bool(check.passed)

    def _judged(self, runner: Runner, *, trust_draws: bool = True) -> list[Judged]:
        if self._expected is None:
            self._expected = self._answer(self._eager)
            self._eagers_draws = torch.get_rng_state()
        actual = self._answer(runner)
        # On a GPU, the same draws can give other masks, when dropout is split into simpler ops.
        on_cpu = self._prepared.device.type == "cpu"
        self._drew_as_eager = on_cpu and torch.get_rng_state().equal(self._eagers_draws)
        checks = self._compare(actual)
        if not trust_draws:
            return checks
        rejudged = self._against_float64(checks, actual)
        if self._references_drew:  # a float64 run that draws other numbers says nothing of rounding
            pairs = zip(checks, rejudged, strict=True)
            rejudged = [old if new.passed is None else new for old, new in pairs]
        return self._retry_nearby(runner, rejudged, actual)

    def check(self, runner: CompiledRunner) -> Accuracy:
        """Judge a runner that is warm."""
        redraws = any(graph.wrappers for graph in runner.capture.graphs)
        is_random = self._ranks.any(self._prepared.is_random and self._compiled_draws(runner))
        checks = self._judged(runner, trust_draws=not (is_random and redraws))
        if not self._failed(checks) or not is_random:
            return _summed_up(checks, self._ranks.any(_any_failed(checks)))
        if not redraws and self._same_draws(checks):
            return _summed_up(checks, True)
        if not self._settings.random_check:
            reason = "The step draws random numbers, and `--no-random-check` skips the check."
            return Accuracy(passed=None, reason=reason)
        try:
            return self._check_random(runner, redraws)
        except Exception as error:
            reason = f"The {_SECOND_COMPILE} failed: {first_line(error)}"
            return Accuracy(passed=None, reason=reason)

    def _same_draws(self, checks: list[Judged]) -> bool:
        """Whether a failed answer had eager's masks: it is far nearer than another seed's is."""
        if self._ranks.first(self._drew_as_eager):
            return True
        reseeded = {c.name: c for c in self._compare(self._answer(self._eager, seed=1))}
        pairs = [
            (check.relative_error, reseeded[check.name].relative_error)
            for check in checks
            if check.passed is False and check.name in reseeded
        ]
        near = [own is not None and 20 * own < other for own, other in pairs if other]
        return not self._ranks.any(not (near and all(near)))

    def _compiled_draws(self, runner: CompiledRunner) -> bool:
        """Sampling in ``generate`` is outside the compiled code, and follows eager's logits."""
        modules = (v for v in self._prepared.guard.objects if isinstance(v, torch.nn.Module))
        return self._prepared.kind != "generation" or any(module.training for module in modules)

    @contextlib.contextmanager
    def _twin(self, runner: CompiledRunner, options: dict[str, Any]) -> Iterator[CompiledRunner]:
        twin = runner.afresh(options)
        try:
            twin.build()
            yield twin
        finally:
            twin.close()

    def _attends_otherwise(self, runner: CompiledRunner) -> bool:
        """A fused attention kernel draws its masks inside, so no other code can draw the same."""
        code = "".join(w.code for graph in runner.capture.graphs for w in graph.wrappers)
        return any(
            name.startswith("_scaled_dot_product") and name not in code
            for name in self._prepared.eager_run.op_names
            if not name.endswith(("_backward", "_math", "_for_cpu"))  # the CPU's has no dropout
        )

    def _check_random(self, runner: CompiledRunner, redraws: bool) -> Accuracy:
        if redraws and not self._ranks.any(self._attends_otherwise(runner)):
            self._progress(Update(Doing.COMPILING_FOR_CHECK, "with eager's random numbers"))
            with self._twin(runner, {"fallback_random": True}) as twin:
                checks = self._judged(twin)
            if not self._failed(checks):
                how = "Inductor draws its own random numbers, so this is from a second"
                return _summed_up(checks, False, f"{how} {_SECOND_COMPILE}, with eager's draws.")

        self._progress(Update(Doing.COMPILING_FOR_CHECK, "without dropout"))
        steady = Checker(self._prepared, self._settings, self._progress)
        with steady._without_dropout(), self._twin(runner, {}) as twin:
            steady._expected = steady._answer(self._eager)
            still_random = self._ranks.any(steady._drew)
            steady._references_drew = still_random
            checks = steady._judged(twin)
            if still_random:  # only the values that no seed changes can be judged
                moved = steady._compare(steady._answer(self._eager, seed=1))
                checks = list(map(_unless_random, checks, moved))
        how = f"Its random draws differ from eager's, so this is from another {_SECOND_COMPILE}"
        return _summed_up(checks, self._failed(checks), f"{how}, with dropout off.")

    @contextlib.contextmanager
    def _without_dropout(self) -> Iterator[None]:
        self._dropout_off = True
        try:
            yield
        finally:
            self._dropout_off = False


@contextlib.contextmanager
def _held_in_eval(objects: list[Any]) -> Iterator[None]:
    """All but batch norm and RNNs, whose kernels differ in eval, even if the step calls train()."""
    with contextlib.ExitStack() as stack:
        for module in objects:
            if not isinstance(module, torch.nn.Module) or isinstance(module, torch.nn.RNNBase):
                continue
            if "training" in vars(module) and not hasattr(module, "running_mean"):
                stack.enter_context(replaced(module, "training", False))
                stack.enter_context(replaced(module, "train", lambda mode=True, own=module: own))
        yield


def _moved(value: Any, start: Any, end: Any) -> Any:
    """``value``, moved as far as ``end`` is from ``start``; None if they are not alike."""
    value, start, end = (
        torch.tensor(v) if isinstance(v, float) else v for v in (value, start, end)
    )
    if not all(isinstance(v, torch.Tensor) and v.shape == value.shape for v in (value, start, end)):
        return None
    if not value.is_floating_point():
        return value
    return value.double() + (end.double() - start.double()).nan_to_num(0.0, 0.0, 0.0)


def _any_failed(checks: list[Judged]) -> bool:
    return any(check.passed is False for check in checks)


def _scaled(tolerance: Tolerance, name: str, expected: Answer) -> Tolerance:
    """A running mean is often zero but for rounding. Its scale is the deviation beside it."""
    variance = expected.get(name.replace(".running_mean ", ".running_var "))
    if tolerance.is_given or ".running_mean " not in name or variance is None:
        return tolerance
    return dataclasses.replace(tolerance, floor=1e-6 * float(variance.double().median().sqrt()))


def _excuse(check: Judged, expected: Answer) -> Judged:
    """A loss scaler makes gradients overflow on purpose, and just where is up to rounding."""
    gradient = expected.get(check.name) if check.name.endswith(GRADIENT) else None
    if check.passed is False and gradient is not None and not gradient.isfinite().all():
        return dataclasses.replace(check, passed=None, reason="It overflows in eager.")
    return check


def _unreferenced(check: Judged, error: Exception, rounding: float) -> Judged:
    """With no reference, an error that rounding could explain is neither right nor wrong."""
    small = check.relative_error is not None and check.relative_error < min(100 * rounding, 0.05)
    if check.passed is not False or not small:
        return check
    reason = f"It differs a little, and a float64 run failed ({first_line(error)})."
    return dataclasses.replace(check, passed=None, basis=Basis.DOUBT, reason=reason)


def _unless_random(check: Judged, reseeded: Judged) -> Judged:
    if reseeded.passed is False and check.passed is False:
        return dataclasses.replace(
            check, passed=None, basis=Basis.DOUBT, reason="It depends on random draws."
        )
    return check


def _summed_up(checks: list[Judged], failed: bool, how: str = "") -> Accuracy:
    wrong = [check for check in checks if check.passed is False]
    right = [check for check in checks if check.passed and check.dtype]
    unknown = [check for check in checks if check.passed is None]
    doubtful = [check for check in unknown if check.basis is Basis.DOUBT]
    passed: bool | None = True
    if wrong:
        passed = False
        reason = f"{len(wrong):,} of {count(len(checks), 'value')} differ from eager's. "
        reason += f"{wrong[0].name}: {wrong[0].reason}"
    elif failed:
        passed, reason = False, "The values on another rank differ from eager's."
    elif doubtful or not right:
        passed, reason = None, "The compiled code returns no tensor to compare."
        if first := next(iter(doubtful or unknown), None):
            reason = f"{first.name}: {first.reason}"
    else:
        reason = f"{count(len(right), 'value matches', 'values match')} eager's"
        if rejudged := sum(check.basis is Basis.FLOAT64 for check in right):
            reason += f", {rejudged:,} of them as judged against a float64 run"
        if nearby := sum(check.basis is Basis.NEARBY_WEIGHTS for check in right):
            reason += f", {nearby:,} at weights 0.1% away"
        reason += f"; {len(unknown):,} cannot be told." if unknown else "."
    errors = [check.max_abs_error for check in checks if check.max_abs_error is not None]
    listed = (
        checks
        if len(checks) <= _MOST_LISTED
        else sorted(checks, key=lambda c: c.passed is not False)
    )
    return Accuracy(
        passed=passed,
        max_abs_error=max(errors, default=None),
        outputs=[check.plain() for check in listed[:_MOST_LISTED]],
        reason=f"{reason} {how}".strip(),
    )


def check_failed(error: Exception) -> Accuracy:
    reason = f"The check itself failed, though the compiled step runs ({first_line(error)})."
    return Accuracy(passed=None, reason=reason)
