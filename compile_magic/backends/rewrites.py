"""What the tuner may change of a step beside the compiler's switches. Plain data, with no torch."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto


class AppliesTo(Enum):
    """What a function of ``fast`` is applied to."""

    OPTIMIZER = auto()
    TARGET = auto()
    MODEL = auto()
    """Each target that is a module, or a method of one."""
    LAYERS = auto()
    """Each model, also one that is called from a function which is compiled."""


class Decoding(Enum):
    """How ``generate`` is made to run. The value is its label."""

    STATIC_CACHE = "static cache"
    LOOP = "decode loop"
    GRAPHED_LOOP = "decode loop in CUDA graphs"


@dataclass(frozen=True, kw_only=True)
class Technique:
    """One line of a variant's code: a call of a function of ``fast``."""

    label: str
    function: str
    arguments: tuple[str, ...] = ()
    """Those after the subject, as code. ``{device}`` and ``{torch}`` are filled in."""
    subject: AppliesTo = AppliesTo.TARGET
    kind: str
    """A variant has at most one technique of a kind."""
    is_lossy: bool = False
    dtype: str | None = None
    """The one that it runs the step in."""
    compiles: bool = False
    """Whether it calls the compiler by itself."""
    takes_models: bool = False
    """Whether it is also given the models that are called from a function."""


GRAPHED = Technique(label="CUDA graphs", function="graphed", kind="graph")
FUSED = Technique(
    label="fused optimizer",
    function="fuse_optimizer",
    subject=AppliesTo.OPTIMIZER,
    kind="optimizer",
)


@dataclass(frozen=True, kw_only=True)
class Rewrites:
    techniques: tuple[Technique, ...] = ()
    decoding: Decoding | None = None
    loss: bool = False
    """Whether the loss is compiled with the model."""
    derivatives: bool = False
    """Whether ``autograd.grad`` is traced, with the loss wherever that can be cut out."""
    one_row: bool = False
    """Whether Inductor writes the matrix products of one row."""
    shared_blocks: bool = False
    """Whether the model is traced whole, and one of its like blocks is compiled for them all."""
    graph: bool = False
    """Whether the step, from the model's call to the optimizer, is one CUDA graph."""
    memory_budget: float | None = None
    """The share of the activations that are kept for the backward pass, and not worked out anew."""

    def __bool__(self) -> bool:
        return self != Rewrites()

    def on(self, *subjects: AppliesTo) -> list[Technique]:
        return [technique for technique in self.techniques if technique.subject in subjects]

    @property
    def lossy(self) -> list[Technique]:
        return [technique for technique in self.techniques if technique.is_lossy]

    @property
    def is_lossy(self) -> bool:
        return bool(self.lossy)

    @property
    def is_graphed(self) -> bool:
        """Whether ``fast`` makes CUDA graphs: of the step, of its targets or of each token."""
        return self.graph or GRAPHED in self.techniques or self.decoding is Decoding.GRAPHED_LOOP

    @property
    def has_decode_loop(self) -> bool:
        return self.decoding in (Decoding.LOOP, Decoding.GRAPHED_LOOP)

    def without(self, *subjects: AppliesTo) -> tuple[Technique, ...]:
        return tuple(
            technique for technique in self.techniques if technique.subject not in subjects
        )

    @property
    def takes_loss(self) -> bool:
        return self.loss or self.derivatives

    @property
    def compile_flags(self) -> list[str]:
        """The arguments of ``fast.compile`` that are to be true."""
        return [name for name in ("derivatives", "one_row", "shared_blocks") if getattr(self, name)]

    @property
    def changes_optimizer(self) -> bool:
        """A graph of the whole step fuses it by itself."""
        return self.graph or bool(self.on(AppliesTo.OPTIMIZER))

    @property
    def compiles_optimizer(self) -> bool:
        return any(technique.compiles for technique in self.on(AppliesTo.OPTIMIZER))

    @property
    def reach_outside(self) -> bool:
        """Whether they change the ops that run outside the compiled code."""
        return bool(self.takes_loss or self.changes_optimizer or self.decoding)

    @property
    def dtype(self) -> str | None:
        return next((technique.dtype for technique in self.techniques if technique.dtype), None)

    @property
    def labels(self) -> list[str]:
        flags = {
            "loss compiled": self.loss,
            "derivatives traced": self.derivatives,
            "one-row kernels": self.one_row,
            "blocks shared": self.shared_blocks,
            "one CUDA graph": self.graph,
            f"memory budget {self.memory_budget}": self.memory_budget is not None,
        }
        decoding = [self.decoding.value] if self.decoding else []
        flagged = [label for label, is_set in flags.items() if is_set]
        return [*decoding, *flagged, *(technique.label for technique in self.techniques)]
