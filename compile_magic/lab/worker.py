"""The job of the worker in which edits run."""

from __future__ import annotations

import contextlib
import ctypes
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch

from compile_magic.accuracy.values import Tolerance
from compile_magic.compiler.features import WHILE_RUNNING, optional
from compile_magic.compiler.inductor import binaries, building
from compile_magic.compiler.inductor.editable import BuildError
from compile_magic.errors import first_line
from compile_magic.lab import inputs as filling
from compile_magic.lab import timing
from compile_magic.lab.arena import Arena
from compile_magic.lab.check import EditCheck, Harmed, blaming_the_edit, worst_of_each
from compile_magic.lab.messages import Load, Loaded, Started, Task, Try, Unable
from compile_magic.measure.tried import Compared, Fault, Harm, Inputs, Side, Tried
from compile_magic.report.model import LaunchInfo
from compile_magic.runtime import devices
from compile_magic.workers.channel import Channel

IDLE_S = 1200.0
"""How long the worker idles before it ends, to give back its memory and its share of the GPU."""
_BEAT_S = 0.5
_TIMES_THE_ORIGINAL = 20
_MOST_PRINTED = 1500

Tell = Callable[[Started], None]


@contextlib.contextmanager
def _printing_to(texts: list[str]) -> Iterator[None]:
    """Collect what a kernel prints. At other times that is dropped: timing would make a flood."""

    def flush() -> None:
        sys.stdout.flush()
        with contextlib.suppress(OSError, TypeError):
            ctypes.CDLL(None).fflush(None)

    flush()
    saved = os.dup(1)
    with tempfile.TemporaryFile() as file:
        os.dup2(file.fileno(), 1)
        try:
            yield
        finally:
            flush()
            os.dup2(saved, 1)
            os.close(saved)
            file.seek(0)
            texts.append(file.read(_MOST_PRINTED).decode(errors="replace"))


class Bench:
    """One original, ready for edits to be tried against it."""

    def __init__(self, load: Load, folder: str, tell: Tell) -> None:
        self._load, self._folder, self._tell = load, folder, tell
        used = [torch.device(buffer.device) for buffer in load.call.buffers]
        self._device = next((device for device in used if device.type != "cpu"), devices.CPU)
        self._synchronize = devices.synchronizer([self._device])
        self._refused, self._original_s = set(load.refused), 0.0
        torch.set_num_threads(load.threads)
        if self._device.type != "cpu":
            torch.get_device_module(self._device).set_device(self._device)
        self._original = building.build_original(load.original, folder)
        self._ceiling = devices.bandwidth_ceiling(self._device, load.threads)
        arena = Arena(load.call)
        for inputs in self._rounds():
            self._rehearse(arena, inputs)

    def _rounds(self) -> list[Inputs]:
        return [inputs for inputs in Inputs if inputs not in self._refused]

    def _launch(self, kernel: Any, arena: Arena) -> Callable[[], object]:
        return building.launcher(kernel, arena.arguments, self._device)

    def _rehearse(self, arena: Arena, inputs: Inputs) -> None:
        """Run the original alone, so that inputs it cannot take are not held against an edit."""
        filling.fill(arena, inputs)
        self._tell(Started(Task.REHEARSING, inputs=inputs))
        start = time.perf_counter()
        try:
            self._launch(self._original, arena)()
            self._synchronize()
            for slab in arena.slabs:
                if slab.overrun() is not None:
                    raise RuntimeError(f"it writes outside {slab.buffer.name}")
        except RuntimeError:
            if inputs is Inputs.GIVEN:
                raise
            if self._device.type != "cpu":  # its context is of no more use
                raise SystemExit(1) from None
            self._refused.add(inputs)
        self._original_s = max(self._original_s, time.perf_counter() - start)
        self._tell(Started(Task.PREPARING))

    def _described(self, kernel: Any, source: str) -> LaunchInfo | None:
        with optional("", [], WHILE_RUNNING):  # Triton's interpreter builds nothing
            definition = replace(self._load.original.definition, source=source)
            return binaries.describe(definition, kernel).launch
        return None

    def attempt(self, request: Try) -> Tried:
        original, start = self._load.original, time.perf_counter()
        self._tell(Started(Task.BUILDING))
        try:
            edit = building.build_edit(original, request.text, self._folder)
        except BuildError as error:
            fault = Fault(harm=Harm.DOES_NOT_BUILD, message=error.message, line=error.line)
            return Tried(fault=replace(fault, detail=error.detail))
        build_s = time.perf_counter() - start
        self._tell(Started(Task.COMPARING))
        tried = self._measure(edit, request)
        return replace(
            tried,
            build_s=build_s,
            refused=[inputs for inputs in Inputs if inputs in self._refused],
            ceiling_bytes_per_s=self._ceiling,
            original=replace(
                tried.original, launch=self._described(self._original, original.definition.source)
            ),
            edit=replace(tried.edit, launch=self._described(edit, request.text)),
        )

    def _measure(self, edit: Any, request: Try) -> Tried:
        settings, arena = request.settings, Arena(self._load.call)
        limit_s = max(settings.timeout, _TIMES_THE_ORIGINAL * min(self._original_s, 5.0))
        launches = [self._launch(self._original, arena), self._launch(edit, arena)]
        tolerance = Tolerance(settings.rtol, settings.atol)
        check = EditCheck(arena, launches[0], launches[1], self._synchronize, tolerance)
        compared: list[Compared] = []
        rounds: list[Inputs] = []
        printed: list[str] = []

        def is_right_on(inputs: Inputs, *, after_timing: bool = False) -> bool:
            filling.fill(arena, inputs)
            self._tell(Started(Task.LAUNCHING, limit_s, inputs))
            with contextlib.nullcontext() if printed else _printing_to(printed):
                after = check.run_edit(inputs)
            self._tell(Started(Task.COMPARING, inputs=inputs))
            found = check.compare(inputs, after)
            compared.extend(replace(item, after_timing=after_timing) for item in found)
            rounds.extend([] if after_timing else [inputs])
            return all(item.value.result.passed is not False for item in found)

        tried = Tried()
        try:
            if all(map(is_right_on, self._rounds())):
                filling.fill(arena, Inputs.GIVEN)
                written = [item.value.name for item in compared]
                beat = self._heartbeat(limit_s)
                with blaming_the_edit(None):
                    timed = timing.interleaved(
                        launches, arena, self._device, written, settings, beat
                    )
                self._tell(Started(Task.COMPARING))
                # It may have stopped working once it had been called often enough.
                if is_right_on(Inputs.GIVEN, after_timing=True):
                    tried = Tried(original=Side(samples=timed[0]), edit=Side(samples=timed[1]))
        except Harmed as harmed:
            tried = Tried(fault=harmed.fault)
        return replace(
            tried,
            compared=worst_of_each(compared),
            rounds=rounds,
            printed="".join(printed),
            left_threads=check.left_threads,
        )

    def _heartbeat(self, limit_s: float) -> Callable[[], None]:
        """A callback that reports progress seldom: each message wakes the notebook mid-timing."""
        last = -_BEAT_S

        def beat() -> None:
            nonlocal last
            if time.monotonic() - last >= _BEAT_S:
                self._tell(Started(Task.TIMING, limit_s + _BEAT_S))
                last = time.monotonic()

        return beat


def serve(folder: str, channel: Channel) -> None:
    bench = None
    channel.when_orphaned = lambda: shutil.rmtree(folder, ignore_errors=True)

    def tell(started: Started) -> None:
        channel.send(started, next_within_s=started.limit_s)

    while True:
        request = channel.receive()
        answer: Loaded | Tried | Unable = Loaded()
        tell(Started(Task.PREPARING))
        try:
            if isinstance(request, Load):
                bench = None
                bench = Bench(request, folder, tell)
            elif bench is not None:
                answer = bench.attempt(request)
        except Exception as error:
            answer = Unable(first_line(error))
        with contextlib.suppress(RuntimeError):  # an edit may have broken the context
            if torch.cuda.is_initialized():
                torch.cuda.empty_cache()
        channel.send(answer, next_within_s=IDLE_S)
