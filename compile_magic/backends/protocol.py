"""What timing, profiling and the check need of a way to run a step."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any, Protocol

from compile_magic.backends.code import Code
from compile_magic.backends.config import Config
from compile_magic.compiler.captured import Capture, Graph
from compile_magic.step.definition import RunStep
from compile_magic.step.prepare import PreparedStep
from compile_magic.step.targets import Target

Wrap = Callable[[Target, Callable[..., Any]], Callable[..., Any]]
"""Given a target and its function, returns what to call in its place."""


class Runner(Protocol):
    """One way to run a step."""

    prepared: PreparedStep

    @property
    def compiles(self) -> int:
        """A count that grows whenever it compiles."""

    def active(self, wrap: Wrap | None = None) -> AbstractContextManager[RunStep]:
        """Switch to it for a block, and give the function that runs one step."""

    def unwrapped(self) -> AbstractContextManager[None]:
        """Inside ``active``, take ``wrap`` off the modules: compiled code would see it."""


class CompiledRunner(Runner, Protocol):
    """A runner whose targets go through a compiler. Making one does no work and cannot fail."""

    config: Config
    capture: Capture
    functions: list[Callable[..., Any] | None]
    """The stand-in for each target; None leaves it as it is."""

    @property
    def installed(self) -> list[Any]:
        """For each target, what its code put in its place, or on it if that is a module."""

    def build(self) -> None:
        """Run its code. What that installs compiles when it is first called."""

    def graphs_run(self, run: Callable[[], object]) -> list[Graph]:
        """The compiled graphs that are seen to run in ``run``. Call this while it is active."""

    def unreplayed(self) -> AbstractContextManager[None]:
        """For a block, a step that is one CUDA graph launches its kernels from Python."""

    def pooled_bytes(self) -> int:
        """The memory that a peak would miss: a GPU's graph pools, or a CPU's weight copies."""

    @property
    def code(self) -> Code:
        """What it runs, which is what the user is handed."""

    def afresh(self, options: Mapping[str, Any]) -> CompiledRunner:
        """The same configuration, to be compiled again with some Inductor options changed."""

    def for_keeping(self) -> CompiledRunner:
        """The same configuration, to be compiled again so that it outlasts the run."""

    def close(self) -> None:
        """Let go of the compiled code and all that it holds."""
