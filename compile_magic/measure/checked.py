"""What the check found, as plain data."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto

from compile_magic.compiler.features import Unavailable


class Kind(Enum):
    OUTPUT = auto()
    GRADIENT = auto()
    STATE = auto()
    """Something that the call changed or stored."""


class Judgement(Enum):
    """How a value compares with eager's. In order: passes, those that cannot be told, faults."""

    CLOSE = auto()
    WITHIN_ROUNDING = auto()
    WITHIN_BOUND = auto()
    AT_NEARBY_WEIGHTS = auto()
    ZEROS_FOR_NONE = auto()

    EMPTY = auto()
    NOT_FINITE = auto()
    ALL_ROUNDING = auto()
    OVERFLOWS = auto()
    VARIES = auto()
    UNWRITTEN = auto()
    RANDOM = auto()

    ONLY_EAGER = auto()
    ONLY_COMPILED = auto()
    BECAME = auto()
    """A Python value, a type, a dtype or a shape is not eager's."""
    DETACHED = auto()
    ALIASES = auto()
    NO_LONGER_ALIASES = auto()
    OVERWRITTEN = auto()
    CLOBBERED = auto()
    NAN_DIFFERS = auto()
    DIFFERS = auto()
    BEYOND_ROUNDING = auto()
    SCALED = auto()
    STALE = auto()
    NEVER_VARIES = auto()
    OTHER_DISTRIBUTION = auto()
    OTHER_MASK = auto()

    @property
    def passed(self) -> bool | None:
        if self.value <= Judgement.ZEROS_FOR_NONE.value:
            return True
        return None if self.value <= Judgement.RANDOM.value else False


@dataclass(frozen=True, kw_only=True)
class Value:
    """One output, gradient or piece of state, in the call where it came out worst."""

    name: str
    kind: Kind
    result: Judgement
    details: tuple[float | str, ...] = ()
    """The figures or names that go with the result."""
    dtype: str | None = None
    shape: tuple[int, ...] | None = None
    max_abs_error: float | None = None
    relative_error: float | None = None
    step: int = 1
    call: int = 1


class Draws(Enum):
    """How the random numbers inside the calls were dealt with."""

    NONE = auto()
    EAGERS = auto()
    """The timed code drew the same numbers as eager."""
    SECOND_COMPILE = auto()
    DROPOUT_OFF = auto()
    """The values were checked in a second compile, with dropout off."""
    SKIPPED = auto()


class Gap(Enum):
    """Why the check is not whole."""

    CHECK_FAILED = auto()
    SECOND_COMPILE_FAILED = auto()
    LATER_CALL_FAILED = auto()
    TIMED_CODE_NOT_REACHED = auto()
    GRAPH_NOT_REACHED = auto()


@dataclass(frozen=True, kw_only=True)
class Check:
    values: Sequence[Value] = ()
    steps: int = 1
    calls: int = 1
    sampled: tuple[int, int] | None = None
    """How many of one step's calls were checked, and out of how many, if not all were."""
    hits_recompile_limit: bool = False
    """Whether steps in a row recompile until torch gives up."""
    unavailable: Sequence[Unavailable] = ()
    draws: Draws = Draws.NONE
    gap: Gap | None = None
    error: str = ""
    """The error that caused ``gap``."""
    stopped_by: str | None = None
    """Eager's error, if that ended the steps in a row early."""
    ran_out_of_memory: bool = False
    fails_on_another_rank: bool = False
    drops_casts: bool = False
    """Whether the call rounds by a cast of its own, which Inductor may leave out."""
    shapes: Sequence[tuple[str, ...]] = ()
    """Each set of tensors that the first target was given in one step, as ``float32[8, 4]``."""

    def of_kind(self, kind: Kind) -> list[Value]:
        return [value for value in self.values if value.kind is kind]

    @property
    def evidence(self) -> list[list[Value]]:
        """The groups in each of which some tensor must match: the result, and any gradients."""
        tensors = {kind: [v for v in self.of_kind(kind) if v.dtype] for kind in Kind}
        gradients = [tensors[Kind.GRADIENT]] if tensors[Kind.GRADIENT] else []
        return [tensors[Kind.OUTPUT] or tensors[Kind.STATE], *gradients]

    @property
    def passed(self) -> bool | None:
        results = {value.result for value in self.values}
        if self.fails_on_another_rank or any(result.passed is False for result in results):
            return False
        if self.gap is not None or Judgement.RANDOM in results:
            return None
        return all(any(v.result.passed for v in group) for group in self.evidence) or None


class Terms(Enum):
    TOP_CLASS = auto()
    TOKENS = auto()


@dataclass(frozen=True)
class Agreement:
    """A deviation in the user's terms."""

    terms: Terms
    same: int
    total: int


@dataclass(frozen=True, kw_only=True)
class Deviation:
    """How far a configuration's answer is from that of the cell as typed."""

    error: float
    """The relative RMS error of the output that has most, or of all gradients together."""
    update_error: float = 0.0
    """The relative error of the optimizer's update to the weights, given the same gradients."""
    agreement: Agreement | None = None
    is_uncompiled: bool = False
    """Whether only the rewrites were measured, as where compiled code draws other numbers."""
