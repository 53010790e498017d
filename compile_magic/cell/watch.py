"""See what one call of the cell leads to, through Python's profile callback.

Nothing here touches a module: hooks on it would change what the user's own ``torch.compile``
traces. The callback turns itself off once it knows, so that the model runs at full speed.
"""

from __future__ import annotations

import ast
import sys
import traceback
import types
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

import torch

from compile_magic.compiler.captured import Position
from compile_magic.compiler.dynamo.frames import is_compiled_entry, original
from compile_magic.integrations import trainers
from compile_magic.integrations.losses import is_auxiliary
from compile_magic.integrations.trainers import Library, SeenStep
from compile_magic.runtime.user_code import is_users
from compile_magic.state.modes import Modes
from compile_magic.state.reach import reachable
from compile_magic.state.snapshot import Snapshot


class Sight(Enum):
    MODULE = auto()
    BACKWARD = auto()
    COMPILED_CODE = auto()


@dataclass(frozen=True)
class ModuleCall:
    """A model's call inside a function, as the own run made it."""

    module: torch.nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    modes: Modes
    position: Position | None


@dataclass
class Training:
    """A trainer's loop, and a step that it made."""

    trainer: Any
    call: ast.Call | ast.stmt
    modes: Modes = field(default_factory=Modes.current)
    step: SeenStep | None = None
    moment: Snapshot | None = None
    """Lightning as it was at that step: afterwards it moves the model, and refuses to log."""


class Watch:
    """Watches what one call runs. Call ``start`` just before it, and ``stop`` after it."""

    def __init__(self, call: ast.Call | ast.stmt) -> None:
        self.call, self._outer, self._is_on = call, sys.getprofile(), False
        self.sight: Sight | None = None
        self.module: torch.nn.Module | None = None
        self.first_call: ModuleCall | None = None
        self.optimizes = False
        self.training: Training | None = None

    def start(self) -> None:
        self._is_on = True
        sys.setprofile(self._on_event)

    def stop(self) -> None:
        if not self._is_on:
            return
        self._is_on, outer = False, self._outer
        sys.setprofile(outer if callable(outer) else None)
        if outer is not None and not callable(outer) and hasattr(outer, "enable"):
            outer.enable()  # cProfile, as under %prun

    def _on_event(self, frame: types.FrameType, event: str, _: Any) -> None:
        if event != "call":
            return
        if self.training is not None:
            self._in_a_trainer(self.training, frame)
            return
        name = frame.f_code.co_name
        if name in ("forward", "_call_impl"):
            module = frame.f_locals.get("self")
            if isinstance(module, torch.nn.Module) and not is_auxiliary(module):
                self.sight, self.module = Sight.MODULE, original(module)
                self.first_call = _call_in(frame, module) if name == "_call_impl" else None
        elif name == "backward" and frame.f_globals.get("__name__") == "torch.autograd":
            self.sight = Sight.BACKWARD
        elif name == "step":
            self.optimizes |= isinstance(frame.f_locals.get("self"), torch.optim.Optimizer)
        elif name in trainers.TRAINING_LOOPS and trainers.is_trainer(frame.f_locals.get("self")):
            self.training = Training(frame.f_locals["self"], self.call)
        elif is_compiled_entry(frame.f_code):
            self.sight = Sight.COMPILED_CODE
        if self.sight is not None:
            self.stop()

    def _in_a_trainer(self, training: Training, frame: types.FrameType) -> None:
        """Note a trainer's step. Lightning's second is taken: the optimizer has state by then."""
        if (seen := trainers.step_starting_in(frame, training.trainer)) is None:
            return
        if seen.library is Library.TRANSFORMERS or training.step is not None:
            self.stop()
        training.step, training.modes = seen, Modes.current()
        if seen.library is Library.LIGHTNING:
            training.moment = Snapshot.of(reachable([seen.method]))


def _call_in(frame: types.FrameType, module: torch.nn.Module) -> ModuleCall:
    places = ((outer.f_code.co_filename, line) for outer, line in traceback.walk_stack(frame))
    position = next((place for place in places if is_users(place[0])), None)
    args, kwargs = frame.f_locals["args"], dict(frame.f_locals["kwargs"])
    return ModuleCall(module, args, kwargs, Modes.current(), position)
