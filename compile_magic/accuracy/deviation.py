"""How far a rewritten step's answer is from that of the cell as typed.

The check holds compiled code against the same rewrites run eagerly. This measures what those
rewrites do, over a whole step in which errors compound as they would in use.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from compile_magic.accuracy.distance import HOST_PIECE, distance, is_inexact
from compile_magic.accuracy.effects import dense
from compile_magic.backends.protocol import Runner
from compile_magic.compiler.dynamo.frames import never_compile
from compile_magic.measure.checked import Agreement, Deviation, Terms
from compile_magic.runtime import interrupts
from compile_magic.runtime.devices import CPU
from compile_magic.runtime.patching import replaced
from compile_magic.state.nested import children
from compile_magic.step.hooks import around_optimizers, closure_in
from compile_magic.step.targets import Target

_MOST_CALLS = 64
_MOST_NUMBERS = 2**17
"""The most numbers that are kept of one tensor. A larger one is sampled."""
_GRADIENTS, _UPDATE, _WEIGHTS = "<gradients>", "<update>", "<weights>"


@dataclass(frozen=True)
class Sample:
    """Every ``stride``-th number of a tensor, on the host."""

    values: torch.Tensor
    shape: torch.Size
    stride: int

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Sample:
        stride = tensor.numel() // _MOST_NUMBERS | 1
        values = dense(tensor).reshape(-1)[::stride].to(CPU, copy=True)
        return cls(values, tensor.shape, stride)

    def minus(self, other: Sample) -> Sample:
        values = torch.empty_like(self.values)
        pieces = (own.split(HOST_PIECE) for own in (self.values, other.values, values))
        for left, right, difference in zip(*pieces, strict=True):
            torch.sub(left, right, out=difference)
        return Sample(values, self.shape, self.stride)


@dataclass
class Answer:
    """What one step gave. It lies on the host, so that it adds to no peak."""

    groups: dict[str, list[Sample]] = field(default_factory=lambda: collections.defaultdict(list))
    """The tensors whose errors are pooled: an output over its calls, or all gradients."""
    fed: list[list[int] | None] = field(default_factory=list)
    """In ``generate``, the tokens that each call got. A prompt, which may be padded, is None."""
    classes: list[torch.Tensor] = field(default_factory=list)
    tokens: list[torch.Tensor] = field(default_factory=list)

    def add(self, name: str, value: Any) -> None:
        for path, tensor in _tensors(value, name):
            if len(self.groups[path]) < _MOST_CALLS and tensor.numel():
                self.groups[path].append(Sample.of(tensor))


def _tensors(value: Any, name: str) -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(value, torch.Tensor):
        yield name, value
    else:
        for path, item in children(value, name, False):
            yield from _tensors(item, path)


def _scores(target: Target, result: Any) -> torch.Tensor | None:
    """A classifier's output: what is called logits, or the rows that a last linear layer gives."""
    scores = getattr(result, "logits", None)
    if scores is None and isinstance(target.callee, torch.nn.Module):
        layers = [m for m in target.callee.modules() if next(m.parameters(False), None) is not None]
        is_linear = bool(layers) and isinstance(layers[-1], torch.nn.Linear)
        scores = result if is_linear and getattr(result, "ndim", 0) == 2 else None
    has_classes = isinstance(scores, torch.Tensor) and scores.ndim > 1 and scores.shape[-1] > 1
    return scores if has_classes else None


def _watching(answer: Answer, runner: Runner, target: Target, own: Callable[..., Any]) -> Any:
    generates = runner.prepared.kind == "generation"

    def watched(*args: Any, **kwargs: Any) -> Any:
        with runner.unwrapped():
            result = own(*args, **kwargs)
        fed = kwargs.get("decoder_input_ids", kwargs.get("input_ids"))
        if generates and isinstance(fed, torch.Tensor) and hasattr(result, "logits"):
            answer.add(target.name, result.logits)
            answer.fed.append(fed[:, 0].tolist() if fed.shape[-1] == 1 else None)
            return result
        answer.add(target.name, result)
        if (scores := _scores(target, result)) is not None and len(answer.classes) < _MOST_CALLS:
            answer.classes.append(dense(scores).argmax(-1).to(CPU))
        return result

    never_compile(watched)
    return functools.update_wrapper(watched, own, updated=())


def _add_gradients(answer: Answer, weights: list[torch.Tensor]) -> None:
    for weight in weights:
        gradient = weight.new_zeros(()).expand_as(weight) if weight.grad is None else weight.grad
        answer.groups[_GRADIENTS].append(Sample.of(gradient))


def _stepping(
    answer: Answer, weights: list[torch.Tensor], step: Callable[..., Any], args: Any, kwargs: Any
) -> Any:
    """Step an optimizer on fixed gradients: Adam turns a gradient's last bit into a whole step."""
    if closure_in(args, kwargs) is not None:
        return step(*args, **kwargs)
    is_first = _UPDATE not in answer.groups
    if is_first:
        _add_gradients(answer, weights)
    for seed, weight in enumerate(weights):
        if weight.grad is not None and weight.grad.layout == torch.strided:
            generator = torch.Generator(weight.device).manual_seed(seed)
            weight.grad.detach().normal_(0, 0.01, generator=generator)
    before = list(map(Sample.of, weights)) if is_first else []
    result = step(*args, **kwargs)
    for old, new in zip(before, map(Sample.of, weights), strict=False):
        answer.groups[_WEIGHTS].append(new)
        answer.groups[_UPDATE].append(new.minus(old))
    return result


def _generating(answer: Answer, generate: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    first = len(answer.fed)
    result = generate(*args, **kwargs)
    tokens = getattr(result, "sequences", result)
    if isinstance(tokens, torch.Tensor) and tokens.ndim == 2:
        answer.tokens.append(tokens[:, first - len(answer.fed) :].to(CPU))
    return result


def answer_of(
    runner: Runner,
    within: contextlib.AbstractContextManager[Any],
    leaves: Sequence[torch.Tensor] | None = None,
) -> Answer:
    """Run one step, ``within`` a context, and put the state back."""
    prepared, answer = runner.prepared, Answer()
    generator: Any = prepared.eager_run.whole.generator
    trains = prepared.kind == "training"
    weights = [
        t for t in leaves or prepared.guard.tensors if trains and t.is_leaf and t.requires_grad
    ]
    with contextlib.ExitStack() as stack:
        stack.callback(prepared.guard.restore)
        run = stack.enter_context(runner.active(functools.partial(_watching, answer, runner)))
        prepared.guard.reset()
        stack.enter_context(within)
        stepping = functools.partial(_stepping, answer, weights)
        stack.enter_context(around_optimizers(prepared.guard.objects, stepping))
        if generator is not None:
            generate = functools.partial(_generating, answer, generator.generate)
            stack.enter_context(replaced(generator, "generate", generate))
        result = interrupts.allowed(run)
        if generator is None:
            answer.add("<result>", result)
        if _GRADIENTS not in answer.groups:
            _add_gradients(answer, weights)
    return answer


def _sums(actual: list[Sample], expected: list[Sample]) -> tuple[float, float]:
    """The sums of squared errors and squared expected values. Integers count mismatches."""
    errors = squares = 0.0
    for own, typed in zip(actual, expected, strict=False):
        if own.shape != typed.shape:
            return math.inf, 1.0
        apart = distance(own.values, typed.values)
        if apart.not_finite or apart.misplaced:
            return math.inf, 1.0
        count = apart.finite * typed.stride
        errors += count * apart.rms**2 if is_inexact(typed.values) else apart.beyond * typed.stride
        squares += count * apart.size**2 if is_inexact(typed.values) else count
    return errors, squares


def _error(actual: list[Sample], expected: list[Sample]) -> float:
    errors, squares = _sums(actual, expected)
    share = errors / squares if squares else math.inf if errors else 0.0
    return math.sqrt(share) if all(is_inexact(sample.values) for sample in expected) else share


def error_beyond_rounding(
    actual: list[Sample], expected: list[Sample], weights: list[Sample]
) -> float:
    """The relative error of an update to some ``weights``, less what their last bit explains."""
    errors, squares = _sums(actual, expected)
    eps = max((torch.finfo(sample.values.dtype).eps for sample in weights), default=0.0)
    excess = math.sqrt(errors) - eps * math.sqrt(_sums(weights, weights)[1])
    return max(excess, 0.0) / (math.sqrt(squares) or math.ulp(1))


def _update_error(actual: Answer, typed: Answer) -> float:
    if not (weights := typed.groups.get(_WEIGHTS)):
        return 0.0
    return error_beyond_rounding(actual.groups[_UPDATE], typed.groups[_UPDATE], weights)


def _agreement(actual: Answer, typed: Answer) -> Agreement | None:
    for terms, own, expected in (
        (Terms.TOKENS, actual.tokens, typed.tokens),
        (Terms.TOP_CLASS, actual.classes, typed.classes),
    ):
        pairs = [
            (a, b) for a, b in zip(own, expected, strict=False) if a.shape[:-1] == b.shape[:-1]
        ]
        if pairs:
            same = (a[..., : b.shape[-1]] == b[..., : a.shape[-1]] for a, b in pairs)
            return Agreement(
                terms, sum(int(s.sum()) for s in same), sum(b.numel() for _, b in pairs)
            )
    return None


def deviation(actual: Answer, typed: Answer) -> Deviation | None:
    """Compare two answers up to the first token that differs. None if they share no tensor."""
    fed = enumerate(zip(actual.fed, typed.fed, strict=False))
    calls = next((index for index, pair in fed if pair[0] != pair[1]), None)
    errors = [
        _error(actual.groups[name][:calls], samples[:calls])
        for name, samples in typed.groups.items()
        if samples and actual.groups.get(name) and name not in (_UPDATE, _WEIGHTS)
    ]
    if not errors:
        return None
    return Deviation(
        error=max(errors),
        update_error=_update_error(actual, typed),
        agreement=_agreement(actual, typed),
    )
