"""Read the kernels of the user's own ``torch.compile``. None of them is run."""

from __future__ import annotations

import torch

from compile_magic.compiler.captured import Binary, Capture
from compile_magic.compiler.features import WHILE_RUNNING, optional
from compile_magic.compiler.inductor import binaries, dry_run
from compile_magic.compiler.inductor.probe import loaded_globals
from compile_magic.compiler.inductor.wrapper import parse
from compile_magic.compiler.observed import Launched
from compile_magic.compiler.own_triton import device_of
from compile_magic.measure.environment import environment
from compile_magic.measure.measurements import OwnCompile


def _binaries(launched: list[Launched]) -> dict[tuple[str, str], Binary]:
    found = {}
    for item in {(x.wrapper.path, x.launch.name): x for x in launched}.values():
        name = item.launch.name
        if definition := parse(item.wrapper.code).definitions.get(name):
            with optional(
                "", [], WHILE_RUNNING
            ):  # a kernel that has not run yet has no launch configuration
                kernel = (loaded_globals(item.wrapper.key) or {})[name]
                found[item.wrapper.path, name] = binaries.describe(definition, kernel)
    return found


def read_own_compile(capture: Capture) -> OwnCompile:
    capture = capture.snapshot()
    launched: list[Launched] = []
    with optional("The kernels", capture.unavailable, WHILE_RUNNING):
        for graph in () if capture.failures else capture.graphs:
            for wrapper in graph.wrappers:
                launched += [] if wrapper.ahead_of_use else dry_run.launches_in(graph, wrapper)
    device = torch.device(capture.settings.get("device", "cpu"))
    if capture.own_launches and not capture.graphs:
        device = device_of(capture.own_launches[0].arguments)
    return OwnCompile(
        environment=environment(device, torch.get_num_threads()),
        capture=capture,
        launched=launched,
        binaries=_binaries(launched),
    )
