"""How a variant was compiled, in the user's names: what the code to paste is made from."""

from __future__ import annotations

from dataclasses import dataclass, field

from compile_magic.backends.rewrites import Rewrites


@dataclass(frozen=True, kw_only=True)
class CompileCall:
    """The call that compiles one target."""

    target: str
    in_place: bool = False
    """Whether it is the module's ``forward`` that is replaced."""
    compiler: str | None = "torch.compile"
    """None where the target is only wrapped."""
    arguments: tuple[str, ...] = ()
    """Those after the first, as they are typed."""
    needs_frame: bool = False
    eager_prefill: bool = False
    is_method: bool = False
    """Whether that ``forward`` is a bound method, which a copy of the module binds anew."""
    definition: str | None = None
    usage: str | None = None
    is_loss: bool = False
    """Whether ``usage`` is a line that the user puts in their step."""
    traced_after: str | None = None
    """The error of ``torch.jit.script``, where it was traced instead."""


@dataclass(frozen=True, kw_only=True)
class Recipe:
    calls: tuple[CompileCall, ...] = ()
    stacks: tuple[CompileCall, ...] = ()
    """Each names a list of blocks, whose ``forward`` methods are compiled one by one."""
    channels_last: tuple[str, ...] = ()
    """The models whose weights are converted."""
    freezes: bool = False
    wrappers: tuple[str, ...] = ()
    """The variables that hold a ``torch.compile``d module, which must first be taken out."""
    rewrites: Rewrites = field(default_factory=Rewrites)
    models: tuple[str, ...] = ()
    """What the rewrites apply to."""
    generator: str | None = None
    """The one of them whose ``generate`` is called."""
    optimizers: tuple[str, ...] = ()
    edits: tuple[str, ...] = ()
