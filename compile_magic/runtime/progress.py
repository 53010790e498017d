"""How a run tells its caller what it is doing."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum


class RunStage(Enum):
    """A stage of a run. Its value is the progress text, with the subject in the braces."""

    LOADING = "Loading PyTorch's compiler"
    BUILDING = "Building {}"
    FORECASTING = "{}"
    PREPARING = "Preparing"
    COMPILING = "Compiling with {}"
    CHECKING = "Checking the answer"
    CHECKING_FLOAT64 = "Checking against float64"
    CHECKING_NEARBY = "Checking at weights close by"
    CHECKING_DRAWS = "Checking its random numbers"
    COMPILING_FOR_CHECK = "Compiling again without its own random numbers, for the check"
    LOCATING = "Locating the fault: {}"
    TIMING = "Timing"
    PROFILING = "Profiling"
    STARTING_WORKERS = "Starting the trials"
    TRYING_EAGERLY = "Trying {} eagerly"
    EXPORTING = "Exporting {}"
    LOADING_EXPORT = "Trying {} in a fresh process"
    KEEPING = "Warming the module to keep"
    REPLAYING = "Replaying the requests"
    TRYING_LOADERS = "Trying the loader with workers"
    REPORTING = "Writing the report"


class Phase(Enum):
    """A part of a compile. The value is its name in a sentence."""

    TRACING = "Dynamo's tracing"
    BACKEND = "the backend"
    AOT_AUTOGRAD = "AOTAutograd"
    INDUCTOR = "Inductor's code generation"
    BUILDING = "building the kernels"
    AUTOTUNING = "autotuning"
    RECORDING = "recording CUDA graphs"
    RUNNING = "running the step"


@dataclass(frozen=True)
class Update:
    """What a run starts to do."""

    stage: RunStage
    subject: str = ""
    point: str | None = None
    """In a sweep, the variable and its value."""
    phase: Callable[[], Phase] | None = None
    """Tells, from any thread, how far a compile has come."""

    def __str__(self) -> str:
        text = self.stage.value.format(self.subject) + (
            f": {self.phase().value}" if self.phase else ""
        )
        return text if self.point is None else f"{self.point}: {text}"


Progress = Callable[[Update], None]


def silent(update: Update) -> None:
    """Report no progress."""
