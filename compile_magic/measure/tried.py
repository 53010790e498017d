"""What ``%%try_kernel`` found, as plain data."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto

from compile_magic.compiler.inductor.editable import Original
from compile_magic.compiler.observed import Launched
from compile_magic.measure.checked import Value
from compile_magic.measure.timing import Samples
from compile_magic.report.model import Environment, Kernel, LaunchInfo, SourceFile


@dataclass(frozen=True, kw_only=True)
class Subject:
    """The kernel that is edited, as one run saw it."""

    original: Original
    launched: Launched
    kernel: Kernel
    share: float | None = None
    """Its share of the step, with all kernels of the same code: ``--use`` replaces them all."""
    run: int | None
    environment: Environment
    files: Mapping[str, SourceFile]

    def is_same_as(self, other: Subject) -> bool:
        is_same_wrapper = self.launched.wrapper is other.launched.wrapper
        return is_same_wrapper and self.original == other.original


@dataclass(frozen=True, kw_only=True)
class Given:
    """The arguments on which an edit was tried."""

    is_recorded: bool = False
    sampled: Sequence[str] = ()
    """The buffers of which only the start was kept."""
    has_integers: bool = False


class Inputs(Enum):
    """What a kernel's buffers hold in one round of the check."""

    GIVEN = auto()
    """What the model gave it, or stand-ins where that was not kept."""
    FRESH = auto()
    """Random floats of the same size, positive where the model's were never negative."""
    SHUFFLED = auto()
    """The given values in another order, so that indexes stay in their range."""
    LARGE = auto()
    """Large floats of both signs."""


class Harm(Enum):
    """What an edit did wrong, beyond its numbers."""

    DOES_NOT_BUILD = auto()
    RAISES = auto()
    CRASHES = auto()
    NEVER_ENDS = auto()
    WRITES_OUTSIDE = auto()
    CHANGES_INPUT = auto()
    WRITES_LATE = auto()


@dataclass(frozen=True, kw_only=True)
class Fault:
    harm: Harm
    message: str = ""
    """The compiler's or the system's own words."""
    detail: str = ""
    line: int | None = None
    """The error's line, counted from the first line under the magic."""
    buffer: str = ""
    inputs: Inputs | None = None
    offset_bytes: int = 0
    """Where a stray write landed: negative before the buffer's start, or else past its end."""
    limit_s: float = 0.0


@dataclass(frozen=True, kw_only=True)
class Compared:
    """One buffer that either kernel wrote, in the round where it came out worst."""

    value: Value
    inputs: Inputs
    after_timing: bool = False
    written: int = 0
    """How many elements either kernel changed."""
    skipped: int = 0
    """How many elements only the original changed."""
    extra: int = 0
    """How many elements only the edit changed."""


@dataclass(frozen=True, kw_only=True)
class Side:
    """The launch configuration and times of one kernel: the original, or the edit."""

    launch: LaunchInfo | None = None
    samples: Samples | None = None


@dataclass(frozen=True, kw_only=True)
class Tried:
    given: Given = Given()
    fault: Fault | None = None
    compared: Sequence[Compared] = ()
    rounds: Sequence[Inputs] = ()
    """The inputs on which the two were compared."""
    refused: Sequence[Inputs] = ()
    """The inputs that the original itself cannot take."""
    original: Side = Side()
    edit: Side = Side()
    build_s: float | None = None
    printed: str = ""
    ceiling_bytes_per_s: float | None = None
    left_threads: bool = False
    """Whether a thread that the edit started was alive after its launch."""
    earlier_run: int | None = None
    """The run of its last try, if the kernel's name has since come to mean other code."""

    @property
    def passed(self) -> bool | None:
        results = [item.value.result.passed for item in self.compared]
        if self.fault is not None or False in results:
            return False
        return True if results and all(results) else None

    @property
    def may_do_harm(self) -> bool:
        """Whether it must not run in the notebook's process. A wrong integer may be an index."""
        wrong = [item.value for item in self.compared if item.value.result.passed is False]
        indexes = any("int" in (value.dtype or "") for value in wrong)
        return self.fault is not None or indexes or (bool(wrong) and self.left_threads)
