"""Send an experiment's step to a worker, and make sure there that it is still the same step."""

from __future__ import annotations

import contextlib
import importlib
import linecache
import random
import re
import sys
import time
import types
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import psutil
import torch

from compile_magic.accuracy.check import held_in_eval
from compile_magic.accuracy.deviation import Answer, answer_of, deviation
from compile_magic.barrier.standing import standing
from compile_magic.benchmark.experiment import Experiment, experiment_on
from compile_magic.compiler import hooks
from compile_magic.compiler.dynamo.frames import import_compiler
from compile_magic.compiler.dynamo.switches import disabling_switch
from compile_magic.compiler.inductor.recovery import remove_half_linked
from compile_magic.compiler.settings import apply_settings, changed_settings
from compile_magic.compiler.tensors import distinct_bytes
from compile_magic.errors import first_line
from compile_magic.measure.measurements import Measurements
from compile_magic.measure.statistics import SLOW_STEP_S
from compile_magic.runtime import devices, interrupts
from compile_magic.runtime.collector import collector_paused
from compile_magic.runtime.notebook import Notebook
from compile_magic.runtime.progress import Progress, silent
from compile_magic.runtime.user_code import is_users_module
from compile_magic.settings import Settings
from compile_magic.step.definition import Step
from compile_magic.workers import by_value
from compile_magic.workers.pool import Pool

_HOST_BYTES, _DEVICE_BYTES = 2 * 2**30, 2**30
"""What a worker takes before it holds a step."""
_COPIES = 3
"""Of the step's memory: its own, the state guard's and the check's."""


class CannotBeSent(Exception):
    """Its text says why, as a clause."""


@dataclass(frozen=True)
class Parcel:
    """Where a worker finds the step."""

    file: Path
    settings: Settings
    in_notebook: bool


def room_for_workers(experiment: Experiment) -> int:
    """How many more copies of the experiment fit in memory."""
    prepared = experiment.prepared
    experiment.measure_peak(experiment.eager, prepared.unavailable)
    held = sum(map(distinct_bytes, prepared.guard.tensors))
    peak = experiment.eager.measured.peak_memory_bytes or held
    on_host = held if prepared.accelerators else _COPIES * peak
    counts = [psutil.virtual_memory().available // (_HOST_BYTES + on_host)]
    for device in prepared.accelerators:
        devices.release_unused(device)
        if (free := devices.free_bytes(device)) is not None:
            unused = devices.reserved_bytes(device)[1]  # which only this process could use
            counts.append((free - unused) // (_DEVICE_BYTES + peak + (_COPIES - 1) * held))
    return int(min(counts))


def _names(experiment: Experiment) -> dict[str, Any]:
    """All the variables, so that the code replaces none; but of most, only the name."""
    step, held = experiment.prepared.step, set(map(id, experiment.prepared.guard.objects))
    typed = {word for call in step.calls for word in re.findall(r"\w+", call.name)}
    typed.update(backend for backend in experiment.settings.backend if isinstance(backend, str))
    held.update(map(id, experiment.settings.backend))

    def is_needed(name: str, value: Any) -> bool:
        if isinstance(value, types.ModuleType):
            return value.__name__.partition(".")[0] in ("torch", "compile_magic") or name in typed
        return id(value) in held or (name in typed and not name.startswith("_"))

    return {name: value if is_needed(name, value) else None for name, value in step.names.items()}


def _random_states(experiment: Experiment) -> list[tuple[Any, ...]]:
    """Each is a function that sets a generator, and its arguments."""
    states: list[tuple[Any, ...]] = [(torch.set_rng_state, torch.get_rng_state())]
    for device in experiment.prepared.accelerators:
        module = torch.get_device_module(device)
        states.append((module.set_rng_state, module.get_rng_state(device), device))
    if numpy := sys.modules.get("numpy"):
        states.append((_set_state, numpy.random, "set_state", numpy.random.get_state()))
    return [*states, (_set_state, random, "setstate", random.getstate())]


def _set_state(module: Any, method: str, state: Any) -> None:
    getattr(module, method)(state)


def _answer(experiment: Experiment, leaves: list[torch.Tensor]) -> Answer:
    """With dropout off, since a kernel's masks can depend on more than the generator's state."""
    held = experiment.prepared.guard.objects if experiment.prepared.is_random else []
    return answer_of(experiment.eager.runner, held_in_eval(held), leaves)


def _distance(one: Answer, other: Answer) -> float:
    found = deviation(one, other)
    return max(found.error, found.update_error) if found else 0.0


def pack(experiment: Experiment, folder: Path, extra: Any = None) -> Parcel:
    """``extra`` is sent by value too, and may share objects with the step."""
    prepared = experiment.prepared
    if disabling_switch(prepared.unavailable):
        raise CannotBeSent("torch.compile is turned off")
    if prepared.own_compiled and not prepared.own_compiled.is_the_target:
        raise CannotBeSent("its baseline is code that this process has compiled")
    step = replace(
        prepared.step,
        names=_names(experiment),
        has_run=True,
        needs_backward=False,
        narrowed=None,
        taken={},
        results=[],
    )
    leaves = [t for t in prepared.guard.tensors if t.is_leaf and t.requires_grad]
    answer = _answer(experiment, leaves)
    noise = _distance(_answer(experiment, leaves), answer)
    content = {
        "step": step,
        "extra": extra,
        "added_backward": prepared.added_backward,
        "gradients": [(leaf, leaf.grad, hooks.of_leaf(leaf)) for leaf in leaves],
        "random": _random_states(experiment),
        "torch": changed_settings(),
        "device": torch.accelerator.current_device_index() if prepared.accelerators else None,
        "sources": {
            n: entry for n, entry in list(linecache.cache.items()) if entry[1:2] == (None,)
        },
        "seen": (prepared.eager_run.whole.ops, answer, noise),
        "is_quick": 0 < experiment.eager.measured.guess_s < SLOW_STEP_S,
    }
    try:
        interrupts.allowed(lambda: by_value.save(content, folder / "step.pt"))
    except Exception as error:  # the user's objects may raise anything
        raise CannotBeSent(first_line(error)) from error
    for device in prepared.accelerators:
        devices.release_unused(device)
    unsent: Any = {
        "backend": ("inductor",),
        "option": {},
        "export": None,
        "keep": None,
        "cold": False,
    }
    settings = replace(experiment.settings, **unsent, train=False, precision=None)
    return Parcel(folder / "step.pt", settings, Notebook.find is not None)


def libraries_of(experiment: Experiment) -> list[str]:
    """The modules of libraries that define the step's layers."""
    layers = (own for own in experiment.prepared.guard.objects if isinstance(own, torch.nn.Module))
    modules = {type(layer).__module__ for layer in layers}
    return sorted(name for name in modules if not is_users_module(name))


@collector_paused()
def import_ahead(libraries: list[str]) -> None:
    """In a worker, while its parcel is made. One that fails is reported when that is unpacked."""
    import_compiler()
    for name in libraries:
        with standing(None), contextlib.suppress(Exception):
            importlib.import_module(name)


def _restore(content: dict[str, Any]) -> Step:
    step: Step = content["step"]
    linecache.cache.update(content["sources"])
    apply_settings(content["torch"])
    if content["device"] is not None:
        torch.accelerator.set_device_index(content["device"])
    for leaf, gradient, registered in content["gradients"]:
        leaf.grad = gradient
        for method, hook in registered:
            getattr(leaf, method)(hook)
    for function, *arguments in content["random"]:
        function(*arguments)
    made = [*step.calls, *([step.with_loss.call] if step.with_loss else [])]
    main = vars(by_value.module_named("__main__"))
    for call in (call for call in made if call.definition):  # Dynamo looks for their globals there
        main.update({**call.callee.__globals__, **main})
    for name, value in step.names.items():  # code to paste can define again only what is there
        if isinstance(value, type | types.FunctionType) and value.__qualname__ == name:
            main.setdefault(name, value)
    return step


@contextlib.contextmanager
def unpacked(parcel: Parcel, progress: Progress = silent) -> Iterator[tuple[Experiment, Any]]:
    """In a worker: the experiment, and what was sent with it. Raises CannotBeSent."""
    import_compiler()
    if parcel.in_notebook:
        Notebook.find = lambda *_: None
    with contextlib.ExitStack() as stack:
        try:
            with standing(None):  # an object may open a file as it is unpickled
                content = torch.load(parcel.file, weights_only=False)
            experiment = stack.enter_context(
                experiment_on(
                    _restore(content), parcel.settings, progress, content["added_backward"]
                )
            )
            prepared, (ops, answer, noise) = experiment.prepared, content["seen"]
            leaves = [leaf for leaf, *_ in content["gradients"]]
            apart = _distance(_answer(experiment, leaves), answer)
        except Exception as error:
            raise CannotBeSent(f"it fails there with {first_line(error)}") from error
        if apart > max(1e-3, 4 * prepared.eps, 3 * noise):
            raise CannotBeSent(f"its answer there is another, by {apart:.2g} of its size")
        # A library may fill a cache of its own in its first call here.
        if abs(prepared.eager_run.whole.ops - ops) > 10 + ops / 10:
            raise CannotBeSent(
                f"it runs {prepared.eager_run.whole.ops:,} ops there and {ops:,} here"
            )
        if content["is_quick"]:  # its first call here may have waited seconds for imports
            experiment.eager.note(warm_up=experiment.warm_up(experiment.eager.runner))
        yield experiment, content["extra"]


@contextlib.contextmanager
def pool_of(count: int, env: Mapping[str, str] | None = None) -> Iterator[Pool]:
    """One whose workers leave nothing broken in the compile caches, however they are ended."""
    start_s, pool = time.time(), Pool(count, env)
    try:
        yield pool
    finally:
        pool.close()
        remove_half_linked(start_s)


def with_module_ids(
    ops: Iterable[Any], names: Mapping[Any, str], new_names: Mapping[int, str]
) -> list[Any]:
    """Ops from a process whose modules have these ``names`` by id, for one with ``new_names``."""
    ids: dict[str | None, int] = {name: key for key, name in new_names.items()}
    return [replace(op, module_id=ids.get(names.get(op.module_id))) for op in ops]


def as_if_here(run: Measurements, experiment: Experiment) -> Measurements:
    """A worker's measurements, with what only the process that sent the step has seen of it."""
    own, eager = experiment.measurements([]), run.eager
    if eager.ops is None and own.eager.ops is not None:
        eager = replace(eager, ops=with_module_ids(own.eager.ops, own.step.names, run.step.names))
    if eager.samples is None:  # no variant ran there, and its warm-up was beside other workers
        eager = replace(eager, samples=own.eager.samples)
    step = replace(own.step, names=run.step.names)
    return replace(run, step=step, eager=eager, precision=own.precision)
