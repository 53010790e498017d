"""What the capture hook keeps of a compile: text and numbers, never a tensor or a module."""

from __future__ import annotations

import contextlib
import copy
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

from compile_magic.compiler.features import Unavailable
from compile_magic.report.model import LaunchInfo, Scalar

Position = tuple[str, int]
"""A file, as Python knows it, and a line."""
USERS_KERNEL_OP = "triton_kernel_wrapper"
"""The prefix of the name of the op that launches a hand-written Triton kernel."""
OUTSIDE_CALL = "compile-magic: it reaches outside the process"
"""What Dynamo quotes when it breaks a graph at one of the barrier's stand-ins."""


@dataclass(frozen=True)
class SourceOp:
    """One op of the user's code."""

    name: str
    """The node's name in Dynamo's graph."""
    op: str
    position: Position | None
    module_id: int | None
    module_path: str | None
    subgraph: str | None = None
    """For an op inside ``torch.cond`` or a nested region, the name of that graph."""


@dataclass(frozen=True)
class Statement:
    """Neighbouring ops of one line and one module."""

    position: Position | None
    module_id: int | None
    turn: int = 1
    """Which visit of its graph to this line and module it is, counting from 1."""


@dataclass(frozen=True)
class EagerOp:
    """An op that a generated kernel replaced, and the memory that it would have moved alone."""

    op: str
    passes: int
    bytes_read: int
    bytes_written: int


@dataclass
class Provenance:
    """Where one launch in a wrapper came from."""

    sources: list[int] = field(default_factory=list)
    """Indexes into the graph's ``ops``."""
    aten_ops: list[str] = field(default_factory=list)
    shares: list[float] = field(default_factory=list)
    """For each source, its part of the memory that the launch moves; empty if not known."""
    replaced: list[EagerOp] = field(default_factory=list)
    passes: int = 0
    bytes_read: int = 0
    bytes_written: int = 0


@dataclass
class Wrapper:
    """A Python file that Inductor wrote: kernels, and the code that launches them."""

    path: str
    code: str
    post_grad: str
    ahead_of_use: bool
    """Whether it was loaded together with the forward pass, and has not been seen to run since."""
    provenance: dict[int, Provenance] | None = None
    """Each launch's origin, by line; None if cached by a process that did not record it."""

    @property
    def key(self) -> str:
        """What torch's caches call it."""
        return os.path.splitext(os.path.basename(self.path))[0]

    @property
    def is_backward(self) -> bool:
        return "_backward'" in self.code.partition("\n")[0]


@dataclass
class Graph:
    """A graph that Dynamo captured, and what the backend made of it."""

    compile_id: tuple[Any, Any]
    text: str
    ops: list[SourceOp] = field(default_factory=list)
    function_name: str | None = None
    """The global under which Dynamo installed the compiled graph."""
    settings: dict[str, Any] = field(default_factory=dict)
    wrappers: list[Wrapper] = field(default_factory=list)
    finished: bool = False
    buckets: int = 0
    """How many graphs DDP cut it into."""
    repeats: dict[int, list[int]] = field(default_factory=dict)
    """For an op of a shared block: it and the others that its kernels compute, each in its turn.

    All are indexes into ``ops``."""


@dataclass(frozen=True)
class Break:
    """A graph break, in Dynamo's own words."""

    text: str
    caller: Position | None = None
    """The line that called the compiled code, to show for a break inside torch's own code."""


@dataclass(frozen=True)
class Recompiled:
    """A guard failed, and a function was compiled again."""

    guard: str
    function: str | None = None
    position: Position | None = None


class Switch(Enum):
    """A setting that keeps ``torch.compile`` from doing what it is asked."""

    VARIABLE = auto()
    CONFIG = auto()
    STANCE = auto()
    FORCED_BACKEND = auto()


@dataclass(frozen=True)
class Disabled:
    switch: Switch
    name: str = ""
    """The name of the environment variable or of the stance."""


@dataclass
class Span:
    """The work that one op or launch did."""

    time_s: float = 0.0
    device_kernels: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Binary:
    """A built kernel: how it is launched, and where torch's cache holds it."""

    launch: LaunchInfo
    path: str | None
    """Triton's folder for it, or the shared library."""


@dataclass(frozen=True)
class OwnLaunch:
    """One launch of a hand-written Triton kernel, straight from Python."""

    name: str
    source: str
    position: Position | None
    arguments: tuple[Any, ...]
    binary: Binary
    is_backward: bool = False
    is_from_graph: bool = False
    """Whether a captured graph launched it. ``position`` is then the call of the compiled code."""
    span: Span | None = None


@dataclass
class Capture:
    """All that a stretch of work compiled."""

    scopes: dict[str, dict[str, Any]] | None = None
    """The globals that hold each graph, by ``function_name``. Set only while a benchmark runs."""
    graphs: list[Graph] = field(default_factory=list)
    breaks: list[Break] = field(default_factory=list)
    recompiles: list[Recompiled] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)
    """Backend errors, also those that ``suppress_errors`` hid."""
    cuda_graph_skips: list[str] = field(default_factory=list)
    """Inductor's reasons for doing without CUDA graphs."""
    own_launches: list[OwnLaunch] = field(default_factory=list)
    """Launches of hand-written Triton kernels outside any wrapper, under ``%%show_kernels``."""
    hit_limit: bool = False
    compiles: int = 0
    cache_hits: int = 0
    cache_misses: int = 0
    saved_s: float = 0.0
    """How long the compiles that the cache spared had taken."""
    phases_s: dict[str, float] = field(default_factory=dict)
    unavailable: list[Unavailable] = field(default_factory=list)

    @property
    def is_empty(self) -> bool:
        return not (self.graphs or self.breaks or self.failures or self.own_launches)

    def snapshot(self) -> Capture:
        """A copy that later compiles do not add to, and that holds no globals."""
        copies = {key: copy.copy(value) for key, value in vars(self).items() if key != "scopes"}
        return Capture(**copies)

    @contextlib.contextmanager
    def unchanged(self) -> Iterator[None]:
        """Forget what a block compiles, but for its graphs, which have yet to be dropped."""
        before = self.snapshot()
        try:
            yield
        finally:
            kept = {"graphs": self.graphs, "scopes": self.scopes, "compiles": self.compiles}
            vars(self).update(vars(before) | kept)

    @property
    def settings(self) -> dict[str, Any]:
        """The settings of the latest compile that has any."""
        return next((graph.settings for graph in reversed(self.graphs) if graph.settings), {})


def scalars(options: Mapping[str, Any]) -> dict[str, Scalar]:
    """Options as JSON can hold them."""
    return {
        k: v if isinstance(v, str | int | float | None) else repr(v) for k, v in options.items()
    }
