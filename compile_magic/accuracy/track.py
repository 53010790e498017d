"""Run steps on eager's track, and at a spread of their calls try the compiled code as well.

The step always goes on from eager's result, so errors do not compound, and whatever happens
between the calls, such as sampling or a scheduler, is outside the comparison.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

from compile_magic.accuracy.call import CheckedCall, Function
from compile_magic.accuracy.draws import Redo
from compile_magic.accuracy.effects import GRADIENT, IN_PLACE, Effects, Memory
from compile_magic.accuracy.nearby_weights import is_movable
from compile_magic.accuracy.passes import Passes
from compile_magic.accuracy.sampling import Sampler
from compile_magic.accuracy.stages import Judge, overflows
from compile_magic.backends.as_typed import AsTyped, Stance
from compile_magic.backends.protocol import Runner
from compile_magic.compiler import backward, tensors
from compile_magic.compiler.dynamo.frames import never_compile
from compile_magic.compiler.dynamo.switches import eagerly
from compile_magic.compiler.eager_mode import unwatched
from compile_magic.compiler.eager_trace import in_backward
from compile_magic.compiler.features import Unavailable, optional
from compile_magic.errors import CompileMagicError
from compile_magic.measure.checked import Judgement, Kind, Value
from compile_magic.runtime import interrupts
from compile_magic.state.contents import Contents
from compile_magic.state.nested import tensors_in
from compile_magic.step.definition import RunStep
from compile_magic.step.hooks import around_backward
from compile_magic.step.targets import Target

Timed = Callable[[Callable[[], object]], bool]
"""Runs some work, and says whether that ran the timed code and no other compiled code."""

_OVERFLOW_RETRIES = 2
_MOST_WAITING, _MOST_WAITING_BYTES = 256, 2**26


class CompiledCallFailed(Exception):
    """The compiled code raised where eager did not. Its error is the cause."""


class CheckFailed(BaseException):
    """Carries an error out of the step. Not an Exception, so that the step cannot swallow it."""


def _described(tensor: torch.Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"


@dataclass(eq=False)
class _Waiting:
    """A call that has been made, and the two ways to make it again."""

    call: CheckedCall
    target: Target
    tested: Function
    eager: Function
    step: int
    number: int


class Track:
    """Checks calls as steps run. Give ``wrap`` to ``runner.active``, and its result to ``step``."""

    def __init__(
        self,
        runner: Runner,
        judge: Judge,
        timed: Timed,
        sampler: Sampler,
        *,
        cuda_graphs: bool,
        ignored: Collection[str] = (),
    ) -> None:
        """``ignored`` names the modules and weights that only eager has."""
        self._ignored = set(ignored)
        self.shapes: dict[tuple[str, ...], None] = {}
        """The dtypes and shapes that the first target was given in the first step."""
        self._runner, self._prepared = runner, runner.prepared
        self._judge, self._timed, self._cuda_graphs = judge, timed, cuda_graphs
        self._as_typed = isinstance(runner, AsTyped)
        self._stance: Stance = runner.stance if isinstance(runner, AsTyped) else "default"
        self.values: dict[str, Value] = {}
        """Each value's worst judgement so far, by name."""
        self.unavailable: list[Unavailable] = []
        self.steps = self.calls = self.timed_calls = 0
        self.sampler, self._passes = sampler, Passes()
        self._calls_with_gradients = 0
        self._waiting: list[_Waiting] = []
        self._last_outputs: dict[str, dict[str, torch.Tensor]] = {}

    @property
    def has_fault(self) -> bool:
        return any(value.result.passed is False for value in self.values.values())

    def step(self, run: RunStep) -> None:
        """Run one step and check its chosen calls. Eager's own errors pass through."""
        self.steps += 1
        self.sampler.next_step()
        try:
            with eagerly():
                with self._following_passes():
                    interrupts.allowed(run)
                with self._apart():
                    self._flush(self._waiting)
        finally:
            for waiting in self._waiting:
                self._passes.forget(waiting.call)
            self._waiting = []

    def _following_passes(self) -> contextlib.ExitStack:
        stack = contextlib.ExitStack()
        with optional("The check of a gradient's gradient", self.unavailable):
            stack.enter_context(around_backward(self._passes.around))
        return stack

    @contextlib.contextmanager
    def _apart(self) -> Iterator[None]:
        """Do our own work inside the step, unwatched and safe from the step's error handlers."""
        try:
            with unwatched(), self._runner.unwrapped(), self.sampler.checking():
                yield
        except CompileMagicError:
            raise
        except Exception as error:
            raise CheckFailed from error

    def wrap(self, target: Target, tested: Function) -> Function:
        own = target.eager

        def tracked(*args: Any, **kwargs: Any) -> Any:
            is_inner = backward.is_traced() or in_backward()
            if is_inner or not self._is_chosen(target, args, kwargs):
                with self._runner.unwrapped():
                    if is_inner or not self.sampler.is_leading_up:
                        return own(*args, **kwargs)
                    with torch.compiler.set_stance(self._stance):
                        return tested(*args, **kwargs)
            with self._apart():
                self._flush([w for w in self._waiting if self._passes.is_done(w.call)])
                label = f"{target.name} output" if len(self._prepared.targets) > 1 else "output"
                call = CheckedCall(self._prepared, target, label, args, kwargs)
            waiting = _Waiting(
                call,
                target,
                tested,
                tested if self._as_typed else own,
                self.steps,
                self.sampler.numbers[target.name],
            )
            with self._runner.unwrapped():
                result = own(*args, **kwargs)
            with self._apart():
                self._returned(waiting, result)
            return result

        never_compile(tracked)
        return functools.update_wrapper(tracked, own, updated=())

    def _is_chosen(self, target: Target, args: Any, kwargs: dict[str, Any]) -> bool:
        if self.steps == 1 and target is self._prepared.targets[0] and len(self.shapes) < 64:
            given = tensors_in([*args, *kwargs.values()])
            self.shapes[tuple(_described(t) for t in given if not t.is_nested)] = None
        if self._judge.ranks.any(self.has_fault):
            return False
        # Calls that wait for one backward pass hold their copies until then.
        is_crowded = (
            sum(waiting.call.copied_bytes for waiting in self._waiting) > _MOST_WAITING_BYTES
        )
        is_crowded |= len(self._waiting) >= _MOST_WAITING
        return self.sampler.chooses(target.name, args, kwargs, is_crowded=is_crowded)

    def _returned(self, waiting: _Waiting, result: Any) -> None:
        """Check a call now or, if the backward pass may reach it, once its gradients come."""
        call = waiting.call
        for name, _, value, _ in call.results(result) if self._prepared.kind == "training" else ():
            if isinstance(value, torch.Tensor) and value.grad_fn is not None:
                self._passes.follow(call, name, value)
        if self._passes.follows(call):
            self._waiting.append(waiting)
        else:
            self._check(waiting, None if self._as_typed else call.effects_of(result))

    def _flush(self, ready: list[_Waiting]) -> None:
        for waiting in list(ready):
            self._waiting.remove(waiting)
            self._passes.forget(waiting.call)
            if not self._judge.ranks.any(self.has_fault):
                self._check(waiting, None)

    def _check(self, waiting: _Waiting, expected: Effects | None) -> None:
        call, ran_timed = waiting.call, []

        def run_compiled(*args: Any, **kwargs: Any) -> Any:
            results = []
            with torch.compiler.set_stance(self._stance):
                try:
                    ran_timed.append(
                        self._timed(lambda: results.append(waiting.tested(*args, **kwargs)))
                    )
                except (CompileMagicError, torch.OutOfMemoryError):
                    raise
                except Exception as error:
                    raise CompiledCallFailed from error
            return results[0]

        compiled = functools.partial(call.again, run_compiled)
        eager = functools.partial(call.again, waiting.eager)
        with interrupts.held(), call.rewound():
            expected = expected or self._without_overflow(call, eager)
            actual = compiled()
            values = self._judge.of_call(call, compiled, eager, actual, expected)
            values += self._overwritten(waiting.target.name, actual, compiled)
            self._calls_with_gradients += bool(call.incoming)
            is_due = bool(call.incoming) and self._calls_with_gradients == 2
            if self._judge.is_coarse and not self._judge.ranks.any(expected.drew or not is_due):
                values += self._judge.of_moved_weights(call, compiled, eager)
        self.calls += 1
        self.sampler.start_counting()
        self.timed_calls += ran_timed[0]
        for value in filter(self._counts, values):
            value = replace(value, step=waiting.step, call=waiting.number)
            self.values[value.name] = max(self.values.get(value.name, value), value, key=_weight)

    def _counts(self, value: Value) -> bool:
        name = value.name.removesuffix(IN_PLACE).removesuffix(GRADIENT)
        is_attribute = value.kind is Kind.STATE and name.rpartition(".")[0] in self._ignored
        return not (name in self._ignored or (is_attribute and name == value.name))

    def _without_overflow(self, call: CheckedCall, eager: Redo) -> Effects:
        """Run eager, scaling down gradients that overflow, as a scaler's first do on purpose."""
        expected = eager()
        for _ in range(
            _OVERFLOW_RETRIES * (torch.float16 in self._prepared.eager_run.float_dtypes)
        ):
            if not self._judge.ranks.any(overflows(expected, self._judge.eps)):
                break
            call.incoming = {name: g.nan_to_num(0.0) / 256 for name, g in call.incoming.items()}
            expected = eager()
        return expected

    def _overwritten(self, target: str, actual: Effects, compiled: Redo) -> list[Value]:
        """Find outputs that the next call overwrites. CUDA graphs may, as they refuse a read."""
        if self._cuda_graphs:
            return []
        fresh = {
            n: t for n, t in actual.live.items() if n in actual.aliases and not actual.aliases[n]
        }
        earlier = Memory(self._last_outputs.get(target, {}).items())
        self._last_outputs[target] = fresh
        shared = {n: t for n, t in fresh.items() if earlier.sharing(t) and is_movable(t)}
        if not self._judge.ranks.any(bool(shared)):
            return []
        # A constant is shared too, but no call writes to it.
        (saved := Contents()).save(shared.values())
        try:
            for window in (w for tensor in shared.values() for w in tensors.byte_windows(tensor)):
                window.bitwise_not_()
            spoilt = saved.renewed()
            compiled(backward=False)
            written = spoilt.changed()
        finally:
            saved.restore()
        return [
            Value(name=name, kind=Kind.OUTPUT, result=Judgement.OVERWRITTEN)
            for name, tensor in shared.items()
            if written.covers(tensor)
        ]


def _weight(value: Value) -> tuple[int, bool, float]:
    """A sort key for how bad a value is: a fault, then a doubt, a match, and nothing shown."""
    passed = value.result.passed
    rank = 3 if passed is False else 2 if value.result is Judgement.RANDOM else 1 if passed else 0
    is_own_state = value.result is not Judgement.STALE
    return rank, is_own_state, value.relative_error or 0.0
