"""Judge one call, by stages: each sees only what the one before could not pass.

1. Structure: what is there, its type, shape and dtype, and what shares memory.
2. The numbers, against eager's.
3. The numbers, against a float64 run and runs with other rounding errors.
4. Gradients, at weights close by.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Collection
from dataclasses import dataclass, field, replace

import torch

from compile_magic.accuracy import draws, nearby_weights
from compile_magic.accuracy.call import CheckedCall
from compile_magic.accuracy.distance import distance, flat, is_inexact
from compile_magic.accuracy.draws import Redo
from compile_magic.accuracy.effects import IN_PLACE, Effects
from compile_magic.accuracy.structure import Pair, paired, value_in
from compile_magic.accuracy.values import Bounds, Tolerance, Yardstick, against_eager
from compile_magic.compiler.indexes import on_a_gpu_checking_indexes
from compile_magic.compiler.jitter import Jitter
from compile_magic.compiler.reference import Widening, in_float64
from compile_magic.compiler.unwritten import Filling
from compile_magic.errors import CompileMagicError
from compile_magic.measure.checked import Draws, Judgement, Kind, Value
from compile_magic.runtime.devices import CPU, as_float64
from compile_magic.runtime.progress import Progress, RunStage, Update
from compile_magic.runtime.ranks import Ranks

_JITTERS = ((0, 1), (2, 3, 4, 5))
"""The seeds of the runs with other rounding, in two rounds."""
_MARGINAL = 4
_LARGE_MOVE = 0.25
_ENOUGH_NUMBERS = 16
_NEARER, _FAR_NEARER = 8, 10**4  # a few numbers come near by chance
_BY_NUMBERS = (Judgement.DIFFERS, Judgement.NAN_DIFFERS)


@dataclass
class Judge:
    """Judges the calls of one runner, and keeps what they show of its rounding."""

    tolerance: Tolerance
    ranks: Ranks
    """The ranks that must make the same calls, because a call holds a collective."""
    eps: float
    """The machine epsilon of the coarsest dtype in the step."""
    progress: Progress
    bounds: dict[tuple[str, torch.Size], Bounds] = field(default_factory=dict)
    draws: Draws = Draws.NONE
    tests_draws: bool = True
    saw_cast: bool = False
    may_leave_unwritten: bool = False
    """Whether the calls may give tensors that they have filled only in part."""

    def of_call(
        self, call: CheckedCall, compiled: Redo, eager: Redo, actual: Effects, expected: Effects
    ) -> list[Value]:
        """Judge a call from a first run of each side. Use this inside ``call.rewound``."""
        values, open_pairs = self._against_eager(call, actual, expected)
        if self.may_leave_unwritten and self.ranks.any(bool(open_pairs)):
            self.may_leave_unwritten = self.ranks.any(_find_unwritten(call, eager))
            for effects in (actual, expected):
                call.blank(effects)
            values, open_pairs = self._against_eager(call, actual, expected)
        for name, places in call.unwritten.items():
            if name in values and values[name].result.passed and places.all():
                values[name] = replace(values[name], result=Judgement.UNWRITTEN)
        if self.ranks.any(
            any(v.result.passed is False and v.kind is not Kind.GRADIENT for v in values.values())
        ):
            values |= self._unless_eager_varies(call, values, expected, eager)
        if self.ranks.any(expected.drew):
            self.draws = Draws.EAGERS if self.draws is Draws.NONE else self.draws
            if self.ranks.any(bool(open_pairs)):
                values |= self._random(
                    call, open_pairs, values, (compiled, actual), (eager, expected)
                )
        open_pairs = [pair for pair in open_pairs if values[pair.name].result in _BY_NUMBERS]
        if self.tolerance.is_given or not self.ranks.any(bool(open_pairs)):
            return list(values.values())
        values |= self._against_rounding(
            call, open_pairs, values, eager, expected, wide=not expected.drew
        )
        failed = [value for value in values.values() if value.result.passed is False]
        if self.ranks.any(bool(failed)) and not self.ranks.any(
            not nearby_weights.could_explain(failed)
        ):
            values |= self._nearby(call, failed, compiled, eager, actual)
        return list(values.values())

    def _against_eager(
        self,
        call: CheckedCall,
        actual: Effects,
        expected: Effects,
        names: Collection[str] | None = None,
    ) -> tuple[dict[str, Value], list[Pair]]:
        """Compare with eager: each value's judgement so far, and the tensors that differ."""
        values, open_pairs = {}, []
        for item in paired(actual, expected, call.unchanged):
            if names is not None and item.name not in names:
                continue
            if isinstance(item, Value):
                values[item.name] = item
                continue
            value, apart = against_eager(item, self.tolerance, _floor(item.name, expected))
            known = self.bounds.get((item.name, item.expected.shape[-1:]))
            if value.result is Judgement.DIFFERS and known and apart and known.hold_for(apart):
                result = (
                    Judgement.ALL_ROUNDING if known.is_all_rounding else Judgement.WITHIN_ROUNDING
                )
                value = replace(value, result=result, details=())
            values[item.name] = value
            open_pairs += [item] if value.result in _BY_NUMBERS else []
        return values, open_pairs

    def _unless_eager_varies(
        self, call: CheckedCall, values: dict[str, Value], expected: Effects, eager: Redo
    ) -> dict[str, Value]:
        """Excuse plain values that also differ between eager calls, such as a time or an id."""
        plain = [
            value
            for value in values.values()
            if value.result.passed is False
            and not isinstance(expected.values.get(value.name), torch.Tensor)
        ]
        if not self.ranks.any(bool(plain)):
            return {}
        again = eager(backward=False).values
        return {
            value.name: replace(value, result=Judgement.VARIES, details=())
            for value in plain
            if not isinstance(other := again.get(value.name), torch.Tensor)
            if other != expected.values.get(value.name)
        }

    def _random(
        self,
        call: CheckedCall,
        pairs: list[Pair],
        values: dict[str, Value],
        compiled: tuple[Redo, Effects],
        eager: tuple[Redo, Effects],
    ) -> dict[str, Value]:
        """Set aside what depends on the draws, unless the compiled code had eager's."""
        other = eager[0](within=draws.seeded(1))
        spreads = {
            pair.name: distance(tensor, pair.expected)
            for pair in pairs
            if isinstance(tensor := other.values.get(pair.name), torch.Tensor)
            if tensor.shape == pair.expected.shape
        }
        varying = [pair for pair in pairs if pair.name in spreads and spreads[pair.name].rms]
        if not self.ranks.any(
            bool(varying) and not _had_eagers_draws(compiled[1], eager[1], other)
        ):
            return {}
        self.draws = Draws.SKIPPED
        found = {
            p.name: p.judged(Judgement.RANDOM)
            for p in pairs
            if p.name not in spreads or spreads[p.name].rms
        }
        if self.tests_draws:
            self.tests_draws = False  # once is enough, and it takes many calls
            self.progress(Update(RunStage.CHECKING_DRAWS))
            faults = list(
                draws.faults_of_distribution(varying, other, compiled[0], eager[0], self.ranks)
            )
            if not self.ranks.any(bool(faults)):
                faults += draws.faults_of_masks(
                    call, varying, (compiled, eager), self.eps, self.ranks
                )
            found |= {value.name: value for value in faults}
        return found

    def _in_float64(self, eager: Redo) -> tuple[Effects, Widening] | None:
        """Run eager in float64, or give None. If memory is short, saved tensors go to the host."""
        self.progress(Update(RunStage.CHECKING_FLOAT64))
        for place in (contextlib.nullcontext, torch.autograd.graph.save_on_cpu):
            widening = Widening()
            try:
                with place(), on_a_gpu_checking_indexes():
                    return eager(within=in_float64(widening)), widening
            except torch.OutOfMemoryError:
                continue
            except CompileMagicError:
                raise
            except Exception:  # the runs with other rounding still give a yardstick
                break
        return None

    def _against_rounding(
        self,
        call: CheckedCall,
        pairs: list[Pair],
        values: dict[str, Value],
        eager: Redo,
        expected: Effects,
        *,
        wide: bool,
    ) -> dict[str, Value]:
        """Judge differing tensors by what rounding explains. ``wide`` adds a float64 run.

        Float64 kernels draw other masks, so a call that draws has no such run.
        """
        exact, widening = (self._in_float64(eager) if wide else None) or (None, Widening())
        self.saw_cast |= widening.rounded_by_cast
        sticks = [
            Yardstick(
                pair,
                values[pair.name],
                exact and value_in(exact, pair.name, call.unchanged),
                is_truly_wide=not widening.fell_back,
            )
            for pair in pairs
        ]
        del exact
        judged = functools.partial(Yardstick.judged, overflows=overflows(expected, self.eps))
        has_jumps = False
        for seeds in _JITTERS:
            failing = [
                s for s in sticks if judged(s).result.passed is False and not s.eager_is_exact
            ]
            is_hopeful = any(not seeds[0] or has_jumps or s.excess < _MARGINAL for s in failing)
            if not self.ranks.any(is_hopeful):
                break
            for seed in seeds:
                jitter = Jitter(seed, strength=2 if has_jumps and seeds[0] else 1)
                try:
                    with on_a_gpu_checking_indexes():
                        honest = eager(within=jitter)
                except IndexError:  # the shaking has moved one out of range
                    continue
                has_jumps |= jitter.has_jumps
                for stick in sticks:
                    stick.add(
                        value_in(honest, stick.pair.name, call.unchanged), jitter.coarsest_eps
                    )
        for stick in sticks:
            if judged(stick).result in (Judgement.WITHIN_ROUNDING, Judgement.ALL_ROUNDING):
                if is_inexact(stick.pair.expected):
                    self.bounds[stick.pair.name, stick.pair.expected.shape[-1:]] = stick.bounds
        return {stick.pair.name: judged(stick) for stick in sticks}

    def _nearby(
        self, call: CheckedCall, failed: list[Value], compiled: Redo, eager: Redo, actual: Effects
    ) -> dict[str, Value]:
        """Pass a gradient that is a little off at these very weights alone."""
        self.progress(Update(RunStage.CHECKING_NEARBY))
        waiting, passed = {value.name: value for value in failed}, {}
        again = compiled().values  # an error that comes and goes must not pass by luck
        repeats = (distance(again[name], actual.values[name]) for name in waiting)
        if self.ranks.any(any(r.rms > max(1e-4, self.eps) * r.size for r in repeats)):
            return {}
        del again
        for seed in range(nearby_weights.TRIALS):
            with call.moved(functools.partial(nearby_weights.nudge, call, seed), eager) as is_safe:
                if self.ranks.any(not is_safe):
                    continue
                expected = eager()
                values, pairs = self._against_eager(call, compiled(), expected, waiting)
                values |= self._against_rounding(call, pairs, values, eager, expected, wide=False)
            for name in [
                name for name, value in values.items() if value.result.passed is not False
            ]:
                passed[name] = replace(
                    waiting.pop(name), result=Judgement.AT_NEARBY_WEIGHTS, details=()
                )
            if not self.ranks.any(bool(waiting)):
                break
        return passed

    def of_moved_weights(self, call: CheckedCall, compiled: Redo, eager: Redo) -> list[Value]:
        """Find stale weights by moving them far: in 16 bits, a few updates are rounded away."""
        compiled, eager = (functools.partial(redo, backward=False) for redo in (compiled, eager))
        move = functools.partial(nearby_weights.nudge, call, 0, _LARGE_MOVE)
        with call.moved(move, eager) as is_safe:
            if self.ranks.any(not is_safe):
                return []
            try:
                expected = eager()
            except (ValueError, RuntimeError):  # as when a scale turns negative
                return []
            values = replace(self, bounds={}).of_call(call, compiled, eager, compiled(), expected)
        return [
            replace(value, result=Judgement.STALE, details=())
            for value in values
            if value.result in (Judgement.BEYOND_ROUNDING, Judgement.SCALED)
        ]

    @property
    def is_coarse(self) -> bool:
        return self.eps > 1e-4


def overflows(effects: Effects, eps: float) -> bool:
    """Whether a gradient is not finite, in a step whose dtypes are narrow enough for that."""
    gradients = effects.tensors_of(Kind.GRADIENT).values()
    return eps > 1e-4 and not all(gradient.isfinite().all() for gradient in gradients)


def _find_unwritten(call: CheckedCall, eager: Redo) -> bool:
    """Note the places that hold whatever ``torch.empty`` gave. Says whether there are any."""
    zeros, ones = (eager(within=Filling(value), backward=False).values for value in (0, 1))
    for name, zero in zeros.items():
        if isinstance(zero, torch.Tensor) and getattr(ones.get(name), "shape", None) == zero.shape:
            if (places := (zero == 0) & (ones[name].to(zero.device) == 1)).any():
                call.unwritten[name] = places
    return bool(call.unwritten)


def _floor(name: str, expected: Effects) -> float:
    """The least absolute tolerance: a running mean, often near zero, scales by its deviation."""
    mean, variance = f".running_mean{IN_PLACE}", f".running_var{IN_PLACE}"
    beside = expected.values.get(name.removesuffix(mean) + variance)
    return 0.0 if beside is None else 1e-6 * float(as_float64(beside).median().sqrt())


def _had_eagers_draws(actual: Effects, expected: Effects, other: Effects) -> bool:
    """Whether what the call made is far nearer to eager's than another seed's is.

    Gradients count only where the forward pass gives too few numbers to tell by, as a loss does.
    """
    numbers, nearness = 0, math.inf
    for kind in (Kind.OUTPUT, Kind.STATE, Kind.GRADIENT):
        if kind is Kind.GRADIENT and numbers >= _ENOUGH_NUMBERS:
            break
        owns, others = actual.tensors_of(kind), other.tensors_of(kind)
        for name, tensor in expected.tensors_of(kind).items():
            if not (
                name in owns
                and name in others
                and owns[name].shape == others[name].shape == tensor.shape
            ):
                continue
            own, spread = distance(owns[name], tensor), distance(others[name], tensor)
            if not spread.rms:
                continue
            if own.finite < spread.finite or _strays(owns[name], others[name], tensor):
                return False
            numbers += tensor.numel()
            nearness = min(nearness, spread.rms / own.rms if own.rms else math.inf)
            if kind is Kind.GRADIENT and numbers >= _ENOUGH_NUMBERS:
                break
    return nearness > (_NEARER if numbers >= _ENOUGH_NUMBERS else _FAR_NEARER)


def _strays(own: torch.Tensor, other: torch.Tensor, expected: torch.Tensor) -> bool:
    """Whether many elements stray from eager's. A mean would be decided by one huge draw."""
    stride = max(expected.numel() // 2**16, 1) | 1
    own, other, expected = (as_float64(flat(t)[::stride], CPU) for t in (own, other, expected))
    spread = (other - expected).abs()
    strays = (_NEARER * (own - expected).abs() >= spread)[spread > 0]
    return len(strays) >= _ENOUGH_NUMBERS and float(strays.double().mean()) > 0.4
