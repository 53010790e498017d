"""Compare what two runs of a call did, in all but their numbers."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from compile_magic.accuracy.effects import IN_PLACE, Effects, Shown, dense
from compile_magic.measure.checked import Judgement, Kind, Value
from compile_magic.runtime.devices import CPU
from compile_magic.runtime.patching import ABSENT


@dataclass(frozen=True)
class Pair:
    """Two tensors of one shape and dtype, whose numbers are yet to be compared."""

    name: str
    kind: Kind
    actual: torch.Tensor
    expected: torch.Tensor

    def judged(self, result: Judgement, *details: float | str, **errors: Any) -> Value:
        dtype = str(self.expected.dtype).removeprefix("torch.")
        return Value(
            name=self.name,
            kind=self.kind,
            result=result,
            details=details,
            dtype=dtype,
            shape=tuple(self.expected.shape),
            **errors,
        )


def value_in(effects: Effects, name: str, unchanged: Mapping[str, Any]) -> Any:
    """A run's value of that name, with a float as a tensor. ``ABSENT`` if it has none."""
    value = effects.values.get(name, unchanged.get(name, ABSENT))
    if isinstance(value, float):  # such a number was a tensor's, and has a tensor's rounding
        return torch.tensor(value, dtype=torch.float32, device=CPU)
    return dense(value) if isinstance(value, torch.Tensor) else value


def _described(value: Any) -> str:
    return "a tensor" if isinstance(value, torch.Tensor) else f"{value!r:.60}"


def _of_presence(name: str, kind: Kind, actual: Any, expected: Any) -> Value:
    given = expected if actual is ABSENT else actual
    result = Judgement.ONLY_EAGER if actual is ABSENT else Judgement.ONLY_COMPILED
    if kind is Kind.GRADIENT and not given.any():
        result = Judgement.CLOSE if actual is ABSENT else Judgement.ZEROS_FOR_NONE
    return Value(name=name, kind=kind, result=result)


def _of_tensors(pair: Pair, actual: Effects, expected: Effects) -> Value | Pair:
    name = pair.name
    if pair.actual.shape != pair.expected.shape:
        shapes = (f"the shape {list(side.shape)}" for side in (pair.expected, pair.actual))
        return pair.judged(Judgement.BECAME, *shapes)
    if pair.actual.dtype != pair.expected.dtype:
        return pair.judged(Judgement.BECAME, str(pair.expected.dtype), str(pair.actual.dtype))
    classes = [side.classes.get(name, "Tensor") for side in (expected, actual)]
    if classes[0] != classes[1] and name in actual.live and name in expected.live:
        return pair.judged(Judgement.BECAME, *(f"a `{kind}`" for kind in classes))
    if name.endswith(IN_PLACE) and name not in expected.values:
        if not torch.equal(
            pair.actual.nan_to_num(), pair.expected.to(pair.actual.device).nan_to_num()
        ):
            return pair.judged(Judgement.CLOBBERED)
    if pair.kind is Kind.OUTPUT and name in expected.differentiable - actual.differentiable:
        return pair.judged(Judgement.DETACHED)
    own, eagers = (side.aliases.get(name, frozenset()) for side in (actual, expected))
    if own - eagers:
        return pair.judged(Judgement.ALIASES, min(own - eagers))
    if eagers - own:
        return pair.judged(Judgement.NO_LONGER_ALIASES, min(eagers - own))
    return pair


def paired(
    actual: Effects, expected: Effects, unchanged: Mapping[str, Any]
) -> Iterator[Value | Pair]:
    """For each thing that either run did, a judgement, or the pair of tensors left to compare."""
    private = actual.private | expected.private
    for name, kind in (expected.kinds | actual.kinds).items():
        own, eagers = value_in(actual, name, unchanged), value_in(expected, name, unchanged)
        are_tensors = isinstance(own, torch.Tensor) and isinstance(eagers, torch.Tensor)
        is_number = any(isinstance(side.values.get(name), float) for side in (actual, expected))
        if name in private and (is_number or not are_tensors):
            continue
        if are_tensors:
            yield _of_tensors(Pair(name, kind, own, eagers), actual, expected)
        elif (own is ABSENT) != (eagers is ABSENT):
            yield _of_presence(name, kind, own, eagers)
        elif type(own) is not type(eagers) or own != eagers:
            details = _described(eagers), _described(own)
            yield Value(name=name, kind=kind, result=Judgement.BECAME, details=details)
        elif kind is Kind.OUTPUT and not isinstance(own, Shown | None):
            yield Value(name=name, kind=kind, result=Judgement.CLOSE)
