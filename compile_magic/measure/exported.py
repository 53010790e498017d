"""What came of ``--export``, as plain data."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto
from typing import Literal

from compile_magic.compiler.captured import Position
from compile_magic.measure.checked import Check

Kind = Literal["module", "package", "caches", "onnx"]
MOST_ONNX_BYTES = 2 * 10**9
"""The weights that fit in one file, by the limit of its format."""


class Problem(Enum):
    """Why a file was not written, or not tried."""

    NO_RIGHT_VARIANT = auto()
    NOT_ONE_CALL = auto()
    CHANGES_STATE = auto()
    TOO_LARGE = auto()
    DEPENDS_ON_DATA = auto()
    FAILED = auto()
    TOO_LONG = auto()
    INTERRUPTED = auto()
    NO_CACHES = auto()
    FAILS_AFRESH = auto()
    WRONG_AFRESH = auto()
    CACHES_MISSED = auto()
    CANNOT_BE_SENT = auto()
    """The step does not pickle. With this or ``CACHES_MISSED``, the caches are still written."""


@dataclass(frozen=True, kw_only=True)
class Exported:
    path: str
    """The file's path, as the user typed it."""
    size_bytes: int | None = None
    """The file's size, or None if it was not written."""
    problem: Problem | None = None
    message: str = ""
    snippet: str = ""
    """The lines that load a package or import a module."""
    step: str | None = None
    position: Position | None = None
    first_answer_s: float | None = None
    median_s: float | None = None
    speedup: float | None = None
    check: Check | None = None
    is_dynamic: bool = False
    is_plainer: bool = False
    """Whether a package returns a dict or tuple, where the target returns an object."""
    runs_on_the_host: bool = False
    """Whether ONNX Runtime uses the CPU, although the step is on an accelerator."""

    @property
    def kind(self) -> Kind:
        return kind_of(self.path)


def kind_of(path: str) -> Kind:
    kinds: dict[str, Kind] = {"py": "module", "pt2": "package", "bin": "caches", "onnx": "onnx"}
    return kinds[path.lower().rpartition(".")[2]]
