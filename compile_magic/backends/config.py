"""A variant's configuration of the compiler."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from compile_magic.backends.rewrites import Rewrites
from compile_magic.compiler.inductor.edits import Edit
from compile_magic.compiler.inductor.options import mode_options
from compile_magic.report.labels import NO_BACKEND
from compile_magic.settings.values import Backend
from compile_magic.step.definition import Call


@dataclass(frozen=True, kw_only=True)
class Config:
    """One way to compile the targets."""

    backend: Backend = "inductor"
    backend_name: str = "inductor"
    mode: str | None = None
    options: Mapping[str, Any] = field(default_factory=dict)
    dynamic: bool | None = None
    fullgraph: bool = False
    channels_last: bool = False
    blocks: bool = False
    """Whether only the model's repeated blocks are compiled."""
    edits: tuple[Edit, ...] = ()
    rewrites: Rewrites = field(default_factory=Rewrites)
    subject: str | None = None
    """Under ``--vs``, the name of the implementation."""
    other: Call | None = None
    """And that implementation, unless it is the step's own."""

    @property
    def is_compiled(self) -> bool:
        return self.backend != NO_BACKEND

    def rewritten(self, **rewrites: Any) -> Config:
        return replace(self, rewrites=replace(self.rewrites, **rewrites))

    def uncompiled(self) -> Config:
        return Config(backend=NO_BACKEND, backend_name=NO_BACKEND, rewrites=self.rewrites)

    @property
    def label(self) -> str:
        parts = [self.subject] if self.subject else []
        parts.append(self.backend_name if self.is_compiled else "uncompiled")
        if self.mode not in (None, "default"):
            parts.append(str(self.mode))
        parts += [key if value is True else f"{key}={value}" for key, value in self.options.items()]
        parts += ["channels-last"] * self.channels_last + ["blocks only"] * self.blocks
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
        return self.backend == "cudagraphs" or bool(self.all_options.get("triton.cudagraphs"))

    @property
    def freezes(self) -> bool:
        """Dynamo must know of freezing but sees no options, so it is also set globally."""
        return self.backend == "inductor" and bool(self.options.get("freezing"))

    def arguments(self) -> dict[str, Any]:
        """The keywords of ``torch.compile`` that differ from its defaults."""
        arguments: dict[str, Any] = {}
        if self.backend != "inductor":
            arguments["backend"] = self.backend
        if self.options:  # torch.compile refuses a mode together with options
            arguments["options"] = self.all_options
        elif self.mode not in (None, "default"):
            arguments["mode"] = self.mode
        if self.dynamic is not None:
            arguments["dynamic"] = self.dynamic
        if self.fullgraph:
            arguments["fullgraph"] = True
        return arguments

    def typed_arguments(self) -> tuple[str, ...]:
        """The same, as code."""
        return tuple(
            f"{key}={self.backend_name if callable(value) else _as_typed(value)}"
            for key, value in self.arguments().items()
        )


def _as_typed(value: object) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_as_typed(k)}: {_as_typed(v)}" for k, v in value.items()) + "}"
    return f'"{value}"' if isinstance(value, str) and repr(value) == f"'{value}'" else repr(value)
