"""Why a variant has no time."""

from __future__ import annotations

from compile_magic.compiler.captured import Break, Switch
from compile_magic.explain.compiler_messages import explain_break, explain_failure, has_known_fix
from compile_magic.measure.measurements import Failure, Stop, VariantMeasurements
from compile_magic.settings.backends import traits_of

_NO_GRAPH = "Dynamo found no tensor ops that it can compile in this code, so it all ran eagerly."
_UNDO_STANCE = 'Call torch.compiler.set_stance("default").'
_SWITCHES = {
    Switch.VARIABLE: "{}=1 turns torch.compile off. Unset it.",
    Switch.CONFIG: "torch._dynamo.config.disable turns torch.compile off. Set it to False.",
    Switch.STANCE: 'torch.compiler.set_stance("{}") keeps it from compiling. ' + _UNDO_STANCE,
    Switch.FORCED_BACKEND: "set_stance(force_backend=...) replaces the backend that was asked for. "
    + _UNDO_STANCE,
}


def _of_failure(failure: Failure) -> str:
    if failure.stop is Stop.KEEPS_COMPILING:
        return "It compiles again on every call, so it has no steady time."
    if failure.stop is Stop.TOO_LONG and failure.phase is not None:
        return (
            f"The compile was stopped at its time limit, in {failure.phase.value}. Raise "
            "--compile-timeout, or compile a part with --module."
        )
    if failure.stop is Stop.GRAPH_BREAK:
        return explain_break(Break(failure.message)).reason
    where = "" if failure.rank is None else f"Rank {failure.rank} failed to compile. "
    return where + explain_failure(failure.message)


def can_be_located(variant: VariantMeasurements) -> bool:
    """Whether ``--locate`` can help: not if the cause is known, such as a missing compiler."""
    failure = variant.failure
    if failure is None or failure.stop is not Stop.ERROR:
        return False
    return traits_of(variant.backend).uses_dynamo and not has_known_fix(failure.message)


def error_of(variant: VariantMeasurements, *, interrupted: bool = False) -> str | None:
    """Why a variant did not compile or run, in a few lines; None for a variant that runs."""
    if variant.disabled is not None:
        return _SWITCHES[variant.disabled.switch].format(variant.disabled.name)
    if variant.failure is not None:
        return _of_failure(variant.failure)
    if variant.out_of_time:
        advice = "" if interrupted else " Raise --budget."
        return f"The search ended before any trial was compiled and checked.{advice}"
    if variant.status != "not_compiled":
        return None
    return next((explain_break(found).reason for found in variant.capture.breaks), _NO_GRAPH)
