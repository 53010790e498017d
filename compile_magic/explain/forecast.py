"""Say early how long the run of a slow step will take."""

from __future__ import annotations

from compile_magic.measure.statistics import SLOW_STEP_S
from compile_magic.report.units import seconds
from compile_magic.settings import Settings

_ROUNDS, _WARM_UP, _PROFILE = 4, 3, 2
_CHECK = {False: 2, True: 12}
"""How many calls the accuracy check makes, keyed by whether the step changes its state."""


def forecast(step_s: float, settings: Settings, changes_state: bool) -> str | None:
    if step_s < SLOW_STEP_S or settings.tune:
        return None
    variants = len(settings.backend) + max(len(settings.mode) - 1, 0)
    each = (settings.repeat or _ROUNDS) + _PROFILE * settings.profile
    calls = each + variants * (each + _WARM_UP + _CHECK[changes_state])
    ways = ["time fewer batches or tokens"] + (["add --no-profile"] if settings.profile else [])
    ways += ["add --repeat 1, which gives times but no verdict"] if settings.repeat != 1 else []
    return (
        f"One step takes {seconds(step_s)}, and it will be called about {calls} more times: "
        f"{seconds(calls * step_s)}, and the compile. To shorten that, {', or '.join(ways)}. "
        "An interrupt is safe."
    )
