"""``bench()``: what ``%%compile_bench`` does, without IPython."""

from __future__ import annotations

import collections
import contextlib
import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

from compile_magic.backends.choose import configs_of
from compile_magic.benchmark.history import HISTORY
from compile_magic.errors import SettingsError, StepError
from compile_magic.report.files import check_destination
from compile_magic.report.model import Report
from compile_magic.running.dispatch import run_as_asked
from compile_magic.runtime.interrupts import whole_imports
from compile_magic.runtime.progress import silent
from compile_magic.runtime.progress_line import with_forecasts
from compile_magic.settings import Settings
from compile_magic.settings.flags import flags_of
from compile_magic.state.guard import StateGuard
from compile_magic.step.definition import Step, StepSource, call_step, split_inputs
from compile_magic.step.naming import name_of, others_in


def _callers_variables() -> Mapping[str, Any]:
    frame = inspect.currentframe()
    ours = (__name__, "contextlib", "compile_magic.pytest_plugin")
    while frame is not None and frame.f_globals.get("__name__") in ours:
        frame = frame.f_back
    return dict(collections.ChainMap(dict(frame.f_locals), frame.f_globals)) if frame else {}


def _step(
    name: str,
    target: Callable[..., Any],
    args: Any,
    kwargs: Mapping[str, Any] | None,
    variables: Mapping[str, Any],
) -> Step:
    positional, named = split_inputs(tuple(args) if isinstance(args, list) else args)
    named.update(kwargs or {})
    usage = ", ".join((["*args"] if positional else []) + (["**kwargs"] if named else []))
    return call_step(name, target, positional, named, code=f"{name}({usage})", names=variables)


def _no_text(text: str) -> Any:
    raise SettingsError(f"vs= takes the function or module itself. Try: vs={text}")


@whole_imports()
def bench(
    target: Callable[..., Any],
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    **settings: Any,
) -> Report:
    """Time ``target(*args, **kwargs)``, eager against compiled, and check that they agree.

    ``target`` is a module, a method or a function. ``args`` is a tuple, or one input by itself.
    Settings are named as the magic's flags are: ``backend=``, ``mode=``, ``train=True``. The call
    runs in the present grad mode and autocast state, and all that it changes is put back.

    With ``sweep={"batch": [1, 8]}``, ``args`` is a function that makes the inputs for a value.

    In a distributed run every rank must call this. Each gets the same times; rank 0 saves.
    """
    if not callable(target) or isinstance(target, type):
        raise StepError(
            f"bench() takes a module or a function, not {target!r:.60}. Try: bench(model, (x,))"
        )
    flags = flags_of(Settings)
    if foreign := [name for name in settings if name in flags and flags[name].notebook_only]:
        raise SettingsError(f"{foreign[0]}= belongs to %%compile_bench. Leave it out of bench().")
    parsed, variables = Settings.parse(settings), _callers_variables()
    configs = configs_of(parsed, variables.get)
    if parsed.save is not None:
        check_destination(parsed.save)
    name = name_of(target, variables)
    if parsed.sweep is not None and not callable(args):
        raise SettingsError(
            "With sweep=, args is a function from the value to the inputs. Try: "
            'bench(model, lambda batch: torch.randn(batch, 8), sweep={"batch": [1, 8]})'
        )

    others = others_in(parsed.vs, variables, _no_text)

    def step_with(inputs: Any) -> Step:
        return replace(_step(name, target, inputs, kwargs, variables), others=others)

    def as_given() -> AbstractContextManager[Step]:
        return contextlib.nullcontext(step_with(args))

    @contextlib.contextmanager
    def at(value: Any) -> Iterator[Step]:
        with StateGuard([], []):  # making the inputs may draw random numbers
            yield step_with(args(value))

    progress = silent if parsed.quiet else with_forecasts(silent)
    result = run_as_asked(StepSource(as_given, at), parsed, configs, progress)
    report = HISTORY.add(result.run).report
    if parsed.save is not None and result.rank == 0:
        report.save(parsed.save)
    return report
