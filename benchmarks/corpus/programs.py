"""Faults that show only in how a step uses its model, and right code that looks wrong."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F

from benchmarks.corpus.faults import of_op, of_result
from benchmarks.corpus.networks import DTYPES, Job

Make = Callable[[torch.dtype, int], tuple[Job, Any]]
"""From a dtype and a number from 0 to 2 that varies it, the job and its backend."""
PROGRAMS: dict[str, Program] = {}


@dataclass(frozen=True)
class Program:
    kind: str
    make: Make
    is_wrong: bool
    step: str
    dtypes: Sequence[str]


def _program(
    kind: str, *, is_wrong: bool, step: str = "inference", dtypes: Sequence[str] = (*DTYPES,)
) -> Callable[[Make], None]:
    def add(make: Make) -> None:
        PROGRAMS[make.__name__.replace("_", " ")] = Program(kind, make, is_wrong, step, dtypes)

    return add


class _Loop(nn.Module):
    """A method of a module is run as it is, and the modules that it calls are compiled."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.inner = _Switched().to(dtype)

    def run(self, batches: list[tuple[torch.Tensor, bool]]) -> list[torch.Tensor]:
        return [self.inner(*batch) for batch in batches]


class _Switched(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layer = nn.Linear(16, 16)

    def forward(self, x: torch.Tensor, is_last: bool) -> torch.Tensor:
        return F.silu(self.layer(x)) if is_last else F.gelu(self.layer(x))


@_program("loops", is_wrong=True)
def a_graph_that_one_late_call_runs(dtype: torch.dtype, n: int) -> tuple[Job, Any]:
    batches = [(torch.randn(4, 16).to(dtype), turn == 11 + 90 * n) for turn in range(20 + 100 * n)]
    return (_Loop(dtype).run, (batches,)), of_op(F.silu, F.relu)


@_program("loops", is_wrong=True)
def wrong_for_one_batch(dtype: torch.dtype, n: int) -> tuple[Job, Any]:
    sizes = (30 if turn == 6 + 15 * n else 1 for turn in range(40))
    batches = [(size * torch.randn(4, 16).to(dtype), False) for size in sizes]
    return (_Loop(dtype).run, (batches,)), of_result(lambda y: y.clamp(max=10))


class _Tanh(torch.autograd.Function):
    """Its derivative is right, but cannot itself be differentiated rightly."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(x)
        return x.tanh()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> torch.Tensor:
        return gradient * (1 - ctx.saved_tensors[0].detach().tanh().square())


def _tanh(x: torch.Tensor) -> torch.Tensor:
    return _Tanh.apply(x)


def _tanh_in_float32(x: torch.Tensor) -> torch.Tensor:
    return (2 * torch.sigmoid(2 * x.float()) - 1).to(x.dtype)


def _derivatives(dtype: torch.dtype, n: int) -> Job:
    """A gradient penalty; a second derivative in the loss; and a step of MAML."""
    model = nn.Sequential(nn.Linear(4, 32), _Applying(torch.tanh), nn.Linear(32, 1)).to(dtype)

    def step(x: torch.Tensor) -> None:
        model.zero_grad()
        found = model(x).square()
        by = [model[0].weight] if n == 2 else [x]
        for _ in range(1 + (n == 1)):
            (found,) = torch.autograd.grad(found.sum(), by, create_graph=True)
        (found.float().square().mean() + model(2 * x).float().mean()).backward()

    return step, (torch.randn(32, 4).to(dtype).requires_grad_(),)


class _Applying(nn.Module):
    def __init__(self, function: Callable[[torch.Tensor], torch.Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.function(x)


@_program("higher gradients", is_wrong=True, step="training")
def a_wrong_gradient_of_a_gradient(dtype: torch.dtype, n: int) -> tuple[Job, Any]:
    return _derivatives(dtype, n), of_op(torch.tanh, _tanh)


@_program("higher gradients", is_wrong=False, step="training")
def a_right_gradient_of_a_gradient(dtype: torch.dtype, n: int) -> tuple[Job, Any]:
    return _derivatives(dtype, n), of_op(torch.tanh, _tanh_in_float32)


class _WithFeatures(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.body, self.head = nn.Linear(16, 16), nn.Linear(16, 4)

    def forward(self, x: torch.Tensor) -> dict[str, torch.Tensor]:
        features = self.body(x).sin()
        return {"scores": self.head(features), "features": features}


@_program("higher gradients", is_wrong=True, step="training")
def no_gradient_by_an_output(dtype: torch.dtype, n: int) -> tuple[Job, Any]:
    """The compiled outputs all come from one node, so none depends on another."""
    model = _WithFeatures().to(dtype)

    def saliency(x: torch.Tensor) -> Any:
        out, seen = model(x), []
        if n == 0:
            return torch.autograd.grad(out["scores"].sum(), out["features"], allow_unused=True)
        out["features"].retain_grad() if n == 1 else out["features"].register_hook(
            lambda gradient: seen.append(gradient)
        )
        out["scores"].sum().backward()
        return seen

    return (saliency, (torch.randn(8, 16).to(dtype),)), "aot_eager"


@_program("16-bit gradients", is_wrong=True, step="training", dtypes=("bfloat16", "float16"))
def a_quarter_too_large_under_batch_norm(dtype: torch.dtype, n: int) -> tuple[Job, Any]:
    """Inductor does the rest, so that its own rounding is there to hide the fault."""
    widths = [3, *[12] * (3 + n)]
    layers = (
        (nn.Conv2d(before, after, 3, padding=1), nn.BatchNorm2d(after), nn.ReLU())
        for before, after in itertools.pairwise(widths)
    )
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(12, 10)
    model = nn.Sequential(*(part for layer in layers for part in layer), *head).to(dtype)
    labels = torch.randint(10, (16,))

    def backend(graph: torch.fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        compiled = torch._dynamo.lookup_backend("inductor")(graph, inputs)

        def hooked(value: Any) -> Any:
            if value is model[3 * n].weight:
                (value := value.view_as(value)).register_hook(lambda gradient: gradient * 1.25)
            return value

        return lambda *args: compiled(*map(hooked, args))

    def step(x: torch.Tensor) -> None:
        F.cross_entropy(model(x).float(), labels).backward()

    return (step, (torch.randn(16, 3, 8, 8).to(dtype),)), backend


class _Tagged(torch.Tensor):
    pass


@_program("classes and strides", is_wrong=True)
def a_lost_subclass(dtype: torch.dtype, n: int) -> tuple[Job, Any]:
    def tag(x: torch.Tensor) -> torch.Tensor:
        return x.as_subclass(torch.Tensor if torch.compiler.is_compiling() else _Tagged)

    shapes = [
        lambda x: tag(x.sin()),
        lambda x: {"y": tag(x.sin())},
        lambda x: (x * 2, [tag(x + 1)]),
    ]
    return (shapes[n], (torch.randn(8).to(dtype),)), "eager"


def _with_gaps(dtype: torch.dtype, n: int) -> torch.Tensor:
    whole = torch.randn(16, 16).to(dtype)
    return [whole[::2], whole[:, :8], whole[:, 1::3]][n]


@_program("classes and strides", is_wrong=True)
def gaps_that_are_read(dtype: torch.dtype, n: int) -> tuple[Job, Any]:
    def backend(graph: torch.fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        return lambda x: graph(x.as_strided(x.shape, (x.shape[1], 1)))

    return (lambda x: x.sin().sum(1), (_with_gaps(dtype, n),)), backend


@_program("classes and strides", is_wrong=True)
def gaps_that_are_written(dtype: torch.dtype, n: int) -> tuple[Job, Any]:
    def backend(graph: torch.fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        def run(x: torch.Tensor) -> Any:
            span = 1 + sum(
                (size - 1) * step for size, step in zip(x.shape, x.stride(), strict=True)
            )
            x.as_strided((span,), (1,)).mul_(2)
            return (x + 1,)

        return run

    return (lambda x: x.mul_(2) + 1, (_with_gaps(dtype, n),)), backend


@_program("classes and strides", is_wrong=False)
def gaps_that_are_skipped(dtype: torch.dtype, n: int) -> tuple[Job, Any]:
    return (lambda x: x.mul_(2).sin().sum(1), (_with_gaps(dtype, n),)), "inductor"


def _partly_filled(dtype: torch.dtype, n: int) -> Job:
    def fill(x: torch.Tensor, cache: dict[str, torch.Tensor]) -> torch.Tensor:
        made = x.new_empty([(64, 32), (24, 32), (16, 48)][n])
        made[:16, :32] = x.sin() * x
        cache["keys"] = made
        return made if n else made[:16].sum(0)

    return fill, (torch.randn(16, 32).to(dtype), {})


@_program("unwritten memory", is_wrong=False)
def a_buffer_that_is_partly_filled(dtype: torch.dtype, n: int) -> tuple[Job, Any]:
    return _partly_filled(dtype, n), "inductor"


@_program("unwritten memory", is_wrong=True)
def a_fault_in_the_part_that_is_filled(dtype: torch.dtype, n: int) -> tuple[Job, Any]:
    return _partly_filled(dtype, n), of_result(lambda y: y * 1.1)


@_program("heavy tails", is_wrong=False, dtypes=("float32", "bfloat16"))
def heavy_tailed_noise(dtype: torch.dtype, n: int) -> tuple[Job, Any]:
    noises = [
        lambda x: x + torch.randn_like(x) / torch.randn_like(x),
        lambda x: x * (4 * torch.randn_like(x)).exp(),
        lambda x: (x + torch.rand_like(x, dtype=torch.float32).clamp(min=1e-9) ** -2).mean(),
    ]
    return (noises[n], (torch.randn(48, 32).to(dtype),)), "inductor"


@_program("long sums", is_wrong=False, dtypes=("float32",))
def a_long_sum_of_like_terms(dtype: torch.dtype, n: int) -> tuple[Job, Any]:
    sums = [lambda x: (x * x + x).mean(), lambda x: (x * 3).sum(0), lambda x: x.cos().norm()]
    return (sums[n], (torch.full((65536, 16), 0.1 + n / 7, dtype=dtype),)), "inductor"


@_program("long sums", is_wrong=True, dtypes=("float32",))
def a_long_sum_that_drops_a_block(dtype: torch.dtype, n: int) -> tuple[Job, Any]:
    job = lambda x: (x * x + x).sum(), (torch.rand(4 ** (n + 7), dtype=dtype),)
    return job, of_result(lambda y: y * 0.995)
