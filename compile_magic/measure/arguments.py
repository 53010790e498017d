"""Keep the arguments that the model gave each kernel, for ``%%try_kernel``.

They are written to a file that has no name, so they take no memory and cannot be left behind.
"""

from __future__ import annotations

import contextlib
import functools
import tempfile
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from compile_magic.backends.protocol import CompiledRunner
from compile_magic.compiler import tensors
from compile_magic.compiler.captured import Capture, Wrapper
from compile_magic.compiler.features import WHILE_RUNNING, optional
from compile_magic.compiler.inductor import editable
from compile_magic.compiler.inductor.editable import Use
from compile_magic.compiler.inductor.first_launch import FirstLaunch, wrapper_globals
from compile_magic.compiler.inductor.probe import Probe, described
from compile_magic.compiler.inductor.wrapper import Definition, parse
from compile_magic.compiler.observed import Launched
from compile_magic.compiler.profiler import Marks
from compile_magic.measure.call import Buffer, KernelCall, View, span_bytes
from compile_magic.measure.clock import clock_for
from compile_magic.runtime.notebook import Notebook

MOST_BYTES = 2**27
"""How many bytes of arguments are kept for one variant."""
MOST_RECORDINGS = 6
_LEAST_BYTES = 2**14  # of each buffer, whatever is left
_ALIGNMENT = 256


@dataclass
class _Memory:
    """A stretch of one storage, and the arguments that lie in it."""

    storage: int
    start: int
    end: int
    members: dict[int, torch.Tensor]

    def window(self) -> torch.Tensor:
        tensor = next(iter(self.members.values()))
        window = torch.empty(0, dtype=torch.uint8, device=tensor.device)
        return window.set_(tensor.untyped_storage(), self.start, (self.end - self.start,), (1,))


def _start(tensor: torch.Tensor) -> int:
    return int(tensor.storage_offset()) * tensor.element_size()


def _memories(arguments: Sequence[Any]) -> list[_Memory]:
    """The stretches of memory under the tensor arguments. Arguments that overlap share one."""
    given = [(i, value) for i, value in enumerate(arguments) if isinstance(value, torch.Tensor)]
    found: list[_Memory] = []
    for index, tensor in sorted(given, key=lambda x: (tensors.storage_id(x[1]), _start(x[1]))):
        storage, start = tensors.storage_id(tensor), _start(tensor)
        end = start + span_bytes(tensor.shape, tensor.stride(), tensor.element_size())
        if found and found[-1].storage == storage and start < found[-1].end:
            found[-1].end = max(found[-1].end, end)
            found[-1].members[index] = tensor
        else:
            found.append(_Memory(storage, start, end, {index: tensor}))
    return sorted(found, key=lambda memory: min(memory.members))


def _on_host(window: torch.Tensor) -> bytearray:
    """Copy a tensor's bytes to the host without NumPy, which torch does not require."""
    data = bytearray(len(window))
    if data:
        torch.frombuffer(data, dtype=torch.uint8).copy_(window)
    return data


def _sample_bytes(memory: _Memory, allowed: int) -> int:
    """How many bytes to keep: whole rows if they fit, so tiling keeps each column's range."""
    if memory.end - memory.start <= allowed:
        return memory.end - memory.start
    tensor = next(iter(memory.members.values()))
    steps = (stride * tensor.element_size() for stride in (*tensor.stride(), 1))
    row = max(step for step in steps if step <= allowed)
    return allowed // row * row


class Recording:
    """One variant's arguments. Each kernel may take up to a quarter of the room that is left."""

    def __init__(self, wrappers: Sequence[Wrapper], kernels: int) -> None:
        self._wrappers = [weakref.ref(wrapper) for wrapper in wrappers]
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 (closed with this object)
        weakref.finalize(self, self._file.close)
        self._calls: dict[tuple[str, str], tuple[KernelCall, dict[int, tuple[int, int]]]] = {}
        self._kernels_left, self._bytes_left = kernels, MOST_BYTES

    def __getstate__(self) -> tuple[Any, ...]:
        """Pickle it together with its run, which holds its wrappers."""
        self._file.seek(0)
        return self.wrappers, self._calls, self._file.read()

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.__init__(state[0], 0)  # type: ignore[misc]
        self._calls = state[1]
        self._file.write(state[2])

    @property
    def wrappers(self) -> list[Wrapper]:
        """The wrappers whose run is still held."""
        return [wrapper for held in self._wrappers if (wrapper := held()) is not None]

    def add(self, key: str, definition: Definition, arguments: Sequence[Any]) -> None:
        if (key, definition.name) in self._calls:
            return
        # The lab then falls back on random inputs, and says so.
        with optional("", [], WHILE_RUNNING), tensors.plain():
            call, memories = _call(definition, arguments)
            wanted = [i for i, buffer in enumerate(call.buffers) if buffer.use is not Use.WRITES]
            share = self._bytes_left // max(min(self._kernels_left, 4), 1)
            places = {}
            for done, index in enumerate(sorted(wanted, key=lambda i: call.buffers[i].size_bytes)):
                allowed = max(share // (len(wanted) - done), _LEAST_BYTES)
                size = _sample_bytes(memories[index], allowed)
                places[index] = self._file.seek(0, 2), size
                self._file.write(_on_host(memories[index].window()[:size]))
                share, self._bytes_left = share - size, self._bytes_left - size
            self._calls[key, definition.name] = call, places
        self._kernels_left -= 1

    def read(self, key: str, name: str) -> KernelCall | None:
        if (key, name) not in self._calls:
            return None
        call, places = self._calls[key, name]
        buffers = list(call.buffers)
        for index, (offset, size) in places.items():
            self._file.seek(offset)
            buffers[index] = replace(buffers[index], data=self._file.read(size))
        return replace(call, buffers=buffers)


def _call(definition: Definition, arguments: Sequence[Any]) -> tuple[KernelCall, list[_Memory]]:
    parameters, memories = editable.parameters(definition), _memories(arguments)
    values, buffers = list(described(arguments)), []
    for number, memory in enumerate(memories):
        views = {
            index: View(
                number,
                _start(tensor) - memory.start,
                tuple(tensor.shape),
                tuple(tensor.stride()),
                str(tensor.dtype).removeprefix("torch."),
            )
            for index, tensor in sorted(memory.members.items())
        }
        for index, view in views.items():
            values[index] = view
        window = memory.window()
        buffer = Buffer.under(
            [(parameters[index], view) for index, view in views.items()],
            size_bytes=len(window),
            device=str(window.device),
        )
        buffers.append(replace(buffer, misalignment=window.data_ptr() % _ALIGNMENT))
    return KernelCall(buffers, values, is_recorded=True), memories


_RECORDINGS: list[Recording] = []


@contextlib.contextmanager
def recording(runner: CompiledRunner) -> Iterator[None]:
    """After the block, record arguments in an extra step, so copying is in no kernel's time."""
    yield
    if Notebook.find is not None and runner.prepared.ranks.size == 1:
        with optional(
            "The kernels' arguments, for %%try_kernel", runner.capture.unavailable, WHILE_RUNNING
        ):
            _record(runner)


def _record(runner: CompiledRunner) -> None:
    wrappers = [wrapper for graph in runner.capture.graphs for wrapper in graph.wrappers]
    parsed = {wrapper.key: parse(wrapper.code) for wrapper in wrappers}
    kernels = [(k, d) for k, p in parsed.items() if not p.is_native for d in p.definitions.values()]
    if not kernels:
        return
    keep([made := Recording(wrappers, len(kernels))])
    with runner.unreplayed(), runner.active() as run, contextlib.ExitStack() as stack:
        scopes = {key: wrapper_globals(key) for key in parsed}
        for key, definition in kernels:
            add = functools.partial(made.add, key, definition)
            for scope in scopes[key]:
                watch = FirstLaunch(scope, definition.name, scope[definition.name], add)
                stack.callback(watch.remove)
        if runner.config.wants_cuda_graphs:  # a replay launches nothing from Python
            stack.enter_context(Probe(runner.capture).marking(Marks()))
        clock_for(runner.prepared).sample(run)


def keep(recordings: Sequence[Recording]) -> None:
    older = (own for own in _RECORDINGS if own.wrappers and own not in recordings)
    _RECORDINGS[:] = [*older, *recordings][-MOST_RECORDINGS:]


def kept_for(captures: Sequence[Capture]) -> list[Recording]:
    wrappers = {id(w) for capture in captures for graph in capture.graphs for w in graph.wrappers}
    return [own for own in _RECORDINGS if wrappers.intersection(map(id, own.wrappers))]


def recorded(launched: Launched) -> KernelCall | None:
    """What a kernel was given at its first launch in a benchmark, if that is still kept."""
    for kept in reversed(_RECORDINGS):
        if any(wrapper is launched.wrapper for wrapper in kept.wrappers):
            return kept.read(launched.wrapper.key, launched.launch.name)
    return None


def forget() -> None:
    _RECORDINGS.clear()
