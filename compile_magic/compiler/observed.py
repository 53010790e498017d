"""What was seen of running code: ops, launches and device kernels. Plain data, with no torch."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from compile_magic.compiler.captured import Graph, OwnLaunch, Position, Span, Wrapper
from compile_magic.compiler.inductor.wrapper import Launch


@dataclass(frozen=True)
class DeviceKernel:
    name: str
    time_s: float
    mark: int | None
    in_cuda_graph: bool
    start_s: float = 0.0
    """When the kernel began, counted from the start of the step."""


@dataclass(frozen=True)
class CpuOp:
    """An op that Python or autograd called, or a wrapper's launch, with all that it called."""

    name: str
    start_s: float
    time_s: float


@dataclass(frozen=True)
class Trace:
    """What torch's profiler saw."""

    kernels: list[DeviceKernel]
    guards_s: float
    cpu_ops: Sequence[CpuOp] = ()
    """The ops that touch data, for a step on a CPU."""
    step_s: float | None = None
    """What the step took under the profiler."""


@dataclass(frozen=True)
class TracedOp:
    """One eager op that touched data."""

    name: str
    position: Position | None
    module_id: int | None
    in_target: bool
    """Whether it belongs to the code that is compiled, forward or backward."""
    is_backward: bool
    span: Span
    is_users: bool = False
    """Whether it is no op, but the launch of a hand-written Triton kernel."""
    in_optimizer: bool = False
    operations: int = 0
    weight_bytes: int = 0
    """For a product, a convolution or an attention: its arithmetic, and the weights it reads."""

    @property
    def label(self) -> str:
        return self.name if self.is_users else f"aten.{self.name}"


@dataclass(frozen=True)
class Argument:
    """A launch's tensor argument, without its data."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: str
    device: str


@dataclass(frozen=True)
class Launched:
    """One launch that ran."""

    graph: Graph
    wrapper: Wrapper
    launch: Launch
    arguments: tuple[Any, ...] = ()
    keywords: tuple[tuple[str, Any], ...] = ()
    span: Span | None = None


@dataclass(frozen=True)
class CompiledProfile:
    """One step of a variant."""

    launched: list[Launched]
    is_timed: bool = False
    trace: Trace | None = None
    """The profiler's trace of the step as it was timed, CUDA graphs and all."""
    others: list[DeviceKernel] = field(default_factory=list)
    """The GPU kernels in ``trace`` that no wrapper launched."""
    copied_bytes: int = 0
    own_launches: Sequence[OwnLaunch] = ()
