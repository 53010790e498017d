"""A variant's configuration of the compiler."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from compile_magic.backends.keeping_eager import Place
from compile_magic.backends.rewrites import GRAPHED, Rewrites, Technique
from compile_magic.compiler.inductor.edits import Edit
from compile_magic.compiler.inductor.options import mode_options
from compile_magic.report.labels import NO_BACKEND
from compile_magic.settings.values import Backend
from compile_magic.step.definition import Call

RECORDING_CALLS = 3
"""Inductor's CUDA graphs are recorded on the second call, and then replayed."""


@dataclass(frozen=True, kw_only=True)
class Config:
    """One way to compile the targets."""

    backend: Backend = "inductor"
    backend_name: str = "inductor"
    mode: str | None = None
    options: Mapping[str, Any] = field(default_factory=dict)
    dynamic: bool | None = None
    fullgraph: bool = False
    blocks: bool = False
    """Whether only the model's repeated blocks are compiled."""
    edits: tuple[Edit, ...] = ()
    rewrites: Rewrites = field(default_factory=Rewrites)
    subject: str | None = None
    """Under ``--vs``, the name of the implementation."""
    other: Call | None = None
    """And that implementation, unless it is the step's own."""
    eager_places: tuple[Place, ...] = ()
    """What ``keeping_eager`` leaves uncompiled."""
    eager_modules: tuple[Any, ...] = ()
    """The modules that Dynamo is not to trace."""
    switches: Mapping[str, Any] = field(default_factory=dict)
    """Settings of torch's, each by its whole path."""
    library: str | None = None
    """The module name of ``fast`` or a copy, if the code must use it even where torch would do."""

    @property
    def is_compiled(self) -> bool:
        return self.backend != NO_BACKEND

    def rewritten(self, **rewrites: Any) -> Config:
        return replace(self, rewrites=replace(self.rewrites, **rewrites))

    def with_technique(self, technique: Technique) -> Config | None:
        """None if it has one of that kind already."""
        own = self.rewrites.techniques
        if any(other.kind == technique.kind for other in own):
            return None
        in_order = sorted([*own, technique], key=lambda t: (t.is_lossy, t.subject.value, t.kind))
        return self.rewritten(techniques=tuple(in_order))

    def uncompiled(self) -> Config:
        """The same rewrites, with no compiler and no CUDA graph."""
        others = tuple(technique for technique in self.rewrites.techniques if technique != GRAPHED)
        return replace(UNCOMPILED, rewrites=replace(self.rewrites, graph=False, techniques=others))

    @property
    def label(self) -> str:
        parts = [self.subject] if self.subject else []
        parts.append(self.backend_name if self.is_compiled else "uncompiled")
        if self.mode not in (None, "default"):
            parts.append(str(self.mode))
        parts += [key if value is True else f"{key}={value}" for key, value in self.options.items()]
        if self.blocks:
            parts.append("blocks only")
        parts += self.rewrites.labels
        if self.dynamic is not None:
            parts.append("dynamic" if self.dynamic else "static")
        parts += [f"with {edit.name}" for edit in self.edits]
        return ", ".join(parts)

    @property
    def all_options(self) -> dict[str, Any]:
        """The mode's options, overridden by the explicit ones."""
        return {**mode_options(self.mode, self.dynamic), **self.options}

    @property
    def wants_cuda_graphs(self) -> bool:
        has_own = self.backend == "cudagraphs" or self.rewrites.is_graphed
        return has_own or bool(self.all_options.get("triton.cudagraphs"))

    @property
    def warm_up_calls(self) -> int:
        """How many calls after its last compile it may take to reach its speed."""
        if self.rewrites.is_graphed:
            return 10  # watched, warmed up and captured, perhaps at a second try
        return RECORDING_CALLS if self.wants_cuda_graphs else 1

    @property
    def freezes(self) -> bool:
        is_whole = self.backend == "inductor" and not self.eager_places
        return is_whole and bool(self.options.get("freezing"))

    def arguments(self, *, with_freezing: bool = True) -> dict[str, Any]:
        """The keywords of ``torch.compile`` that differ from its defaults."""
        arguments: dict[str, Any] = {}
        if self.backend != "inductor":
            arguments["backend"] = self.backend
        options = dict(self.options)
        if self.freezes and not with_freezing:
            del options["freezing"]
        if options:  # torch.compile refuses a mode together with options
            arguments["options"] = {**mode_options(self.mode, self.dynamic), **options}
        elif self.mode not in (None, "default"):
            arguments["mode"] = self.mode
        if self.dynamic is not None:
            arguments["dynamic"] = self.dynamic
        if self.fullgraph:
            arguments["fullgraph"] = True
        return arguments


UNCOMPILED = Config(backend=NO_BACKEND, backend_name=NO_BACKEND)
