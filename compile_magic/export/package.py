"""``--export PATH.pt2``: build a package of the target, and check what a fresh process gets."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

import torch

from compile_magic.backends.coded import Coded
from compile_magic.backends.config import Config
from compile_magic.benchmark.experiment import Experiment
from compile_magic.compiler.inductor.export import program_of, write_package
from compile_magic.explain.places import without_home
from compile_magic.export import one_call
from compile_magic.export.afresh import run_afresh, try_loading_lines
from compile_magic.export.loading import kinds_of, loading_lines
from compile_magic.fast.installing import AROUND_WEIGHTS, Stage, is_from_fast
from compile_magic.measure.exported import Exported
from compile_magic.runtime.progress import RunStage, Update
from compile_magic.state.modes import Modes
from compile_magic.step.targets import Target


def _build(
    experiment: Experiment, config: Config, folder: Path, *, dynamic: bool
) -> tuple[str, str | None, bool]:
    """Returns the condition on the sizes that it serves, the precision of its float32 products,
    and whether it gives a plainer container than the target."""
    prepared, is_plainer = experiment.prepared, list[bool]()

    def build(own: Callable[..., Any], /, *args: Any, **kwargs: Any) -> NoReturn:
        def function(*args: Any, **kwargs: Any) -> Any:
            result = own(*args, **kwargs)
            is_plainer.append(type(made := one_call.plain(result)) is not type(result))
            return made

        modules = one_call.modules_of(prepared)
        options = {
            **config.all_options,
            "aot_inductor.metadata": {"arguments": kinds_of(args, kwargs)},
        }
        with one_call.tracing(modules):
            program, sizes = program_of(function, modules, (args, kwargs), dynamic=dynamic)
            write_package(program, str(folder / "package.pt2"), options)
        torch.save((args, kwargs), folder / "inputs.pt")
        raise one_call.Reached((sizes, Modes.current().values["matmul_precision"], any(is_plainer)))

    def within_its_code(target: Target, own: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Copies of the weights, and settings, are put in place around what is exported."""
        if not is_from_fast(faster := runner.installed[0]):
            build(own, *args, **kwargs)
        traced = faster.through(set(Stage) - set(AROUND_WEIGHTS))
        return faster.through(AROUND_WEIGHTS, functools.partial(build, traced))(*args, **kwargs)

    with contextlib.closing(Coded(prepared, config.uncompiled())) as runner:
        runner.build()
        return one_call.at_first_call(runner, within_its_code)  # type: ignore[no-any-return]


def package(experiment: Experiment, config: Config, folder: Path, so_far: Exported) -> Exported:
    """Leaves the file in ``folder``, as ``export``."""
    prepared = experiment.prepared
    if problem := one_call.obstacle(prepared):
        return replace(so_far, problem=problem)
    sizes, precision, is_plainer = _build(experiment, config, folder, dynamic=so_far.is_dynamic)
    lines_for = functools.partial(
        loading_lines, sizes=sizes, precision=precision, device_index=prepared.device.index
    )
    experiment.progress(Update(RunStage.LOADING_EXPORT, so_far.path))
    lines, threads = lines_for(str(folder / "package.pt2")), prepared.step.modes.values["threads"]
    job = functools.partial(try_loading_lines, lines, folder, threads, prepared.accelerators)
    first_answer_s, median_s = run_afresh(job, folder)
    (folder / "package.pt2").rename(folder / "export")
    outputs = torch.load(folder / "outputs.pt", weights_only=False)
    return replace(
        so_far,
        snippet=lines_for(without_home(so_far.path)),
        is_plainer=is_plainer,
        first_answer_s=first_answer_s,
        median_s=median_s,
        check=one_call.checked(experiment, outputs, is_lossy=config.rewrites.is_lossy),
    )
