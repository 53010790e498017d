"""Find the setting that turns ``torch.compile`` off."""

from __future__ import annotations

import os

from compile_magic.compiler.captured import Disabled, Switch
from compile_magic.compiler.features import Unavailable, optional

_STANCE = "_stance"


def disabling_switch(unavailable: list[Unavailable]) -> Disabled | None:
    """One that cannot be read here still shows, as a run in which no graph compiles."""
    for variable in ("TORCHDYNAMO_DISABLE", "TORCH_COMPILE_DISABLE"):
        if os.environ.get(variable) == "1":
            return Disabled(Switch.VARIABLE, variable)
    with optional("The settings that turn torch.compile off", unavailable):
        from torch._dynamo import config, eval_frame

        if config.disable:
            return Disabled(Switch.CONFIG)
        stance = getattr(eval_frame, _STANCE)
        if stance.stance != "default":
            return Disabled(Switch.STANCE, stance.stance)
        if stance.backend is not None:
            return Disabled(Switch.FORCED_BACKEND)
    return None
