"""The state guard: whatever the repeats change is put back, bit for bit, in the same objects."""

from __future__ import annotations

import contextlib
import random
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from compile_magic.compiler import tensors
from compile_magic.integrations import ddp
from compile_magic.runtime.patching import replaced
from compile_magic.state.contents import Contents
from compile_magic.state.reach import reachable
from compile_magic.state.records import Record, generator_record, history_records, records_of


@dataclass(frozen=True)
class Snapshot:
    """Some objects' state at one moment."""

    records: list[Record]
    contents: Contents

    @classmethod
    def of(cls, objects: Iterable[Any]) -> Snapshot:
        """Record these objects. No tensor's numbers are copied until ``contents.save``."""
        records = [record for value in objects for record in records_of(value)]
        # A parameter takes its gradient back only once that has its own dtype and shape again.
        records.sort(key=lambda r: isinstance(r.subject, torch.Tensor) and r.subject.requires_grad)
        return cls(records, Contents())

    def __bool__(self) -> bool:
        return bool(self.records or self.contents)

    def restore(self) -> None:
        self.contents.restore()
        for record in self.records:
            record.restore()

    def changed(self) -> Snapshot:
        """The part that differs from the present."""
        return Snapshot([r for r in self.records if r.changed()], self.contents.changed())

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Go back to this moment for the length of a block."""
        past = self.changed()
        present = Snapshot([r.renewed() for r in past.records], past.contents.renewed())
        try:
            past.restore()
            yield
        finally:
            present.restore()


def snapshot_inputs(roots: Iterable[Any], skip: Callable[[Any], bool]) -> Snapshot:
    """Record values that are about to be passed to a step, numbers included."""
    objects = reachable(roots, skip)
    snapshot = Snapshot.of(objects)
    snapshot.contents.save(_tensors(objects), on_host=True)
    return snapshot


def _tensors(objects: Iterable[Any]) -> list[torch.Tensor]:
    return [value for value in objects if isinstance(value, torch.Tensor)]


def _global_generators() -> list[Record]:
    generators: list[Any] = [torch.default_generator, random.random.__self__]  # type: ignore[attr-defined]
    if numpy := sys.modules.get("numpy.random"):
        generators.append(numpy.random.__self__)
    records = [record for generator in generators if (record := generator_record(generator))]
    if (accelerator := torch.accelerator.current_accelerator()) is not None:
        module: Any = torch.get_device_module(accelerator)
        # Asking whether CUDA is available would start it, and forked processes could not use it.
        if getattr(module, "is_initialized", module.is_available)():
            records += [
                Record(
                    torch.device(accelerator.type, index),
                    module.get_rng_state,
                    lambda device, state: module.set_rng_state(state, device),
                    torch.equal,
                )
                for index in range(torch.accelerator.device_count())
            ]
    return records


class StateGuard:
    """Restores all that a step can reach, between repeats and when the block ends.

    Weights are copied only if the step can change them: when an optimizer holds them, or when
    a watched run writes to them (``save_before_write``). A model that is only read costs nothing.
    """

    def __init__(self, inputs: list[Any], state: list[Any]) -> None:
        self.objects = reachable([*inputs, *state])
        self.tensors = _tensors(self.objects)
        self._has_reducer = any(map(ddp.is_wrapper, self.objects))
        self._whole = Snapshot.of(self.objects)
        self._whole.records[:0] = history_records(self.tensors)
        self._generators = _global_generators()
        self._changing = self._whole
        self._overrides: list[tuple[torch.nn.Module, Callable[..., Any]]] = []
        self._inputs = reachable(inputs, lambda value: isinstance(value, torch.nn.Module))
        self._whole.contents.save(self._likely_to_change())

    def _likely_to_change(self) -> Iterator[torch.Tensor]:
        """What kernels may write without telling the dispatcher, or only on some steps."""
        for value in self.objects:
            if isinstance(value, torch.optim.Optimizer):
                yield from _tensors(reachable([value.param_groups, value.state]))
            elif isinstance(value, torch.nn.Module) and value.training:
                yield from value.buffers(recurse=False)
            elif isinstance(value, torch.Tensor) and tensors.is_plain(value):
                if value.is_leaf and value.grad is not None:
                    yield value.grad

    def save_before_write(self, tensor: torch.Tensor) -> None:
        """Call this before a tensor that outlives the step is changed in place."""
        if not (self._has_reducer and ddp.is_used_weights_map(tensor, self.tensors)):
            self._whole.contents.save([tensor])

    def save_everything(self) -> None:
        """For a step that cannot be watched."""
        self._whole.contents.save(self.tensors)

    def drop_gradients(self) -> None:
        for tensor in self.tensors:
            if tensor.is_leaf and tensor.requires_grad:
                tensor.grad = None

    def drew_random_numbers(self) -> bool:
        """Whether one of torch's generators has moved since the last reset."""
        torchs = (
            r for r in self._generators if isinstance(r.subject, torch.Generator | torch.device)
        )
        return any(record.changed() for record in torchs)

    def learn(self) -> None:
        """After one run of the step, note what it changes, so that ``reset`` need do no more."""
        if self._whole.contents.crowd_a_device():
            self.move_to_host()
        self._changing = self._whole.changed()

    def move_to_host(self) -> bool:
        """Keep the copies off the device from now on. Says whether that freed any memory."""
        self._changing = self._whole  # a part would hold on to the old copies
        return self._whole.contents.move_to_host()

    @property
    def step_changes_state(self) -> bool:
        return bool(self._changing)

    def changes(self, tensor: torch.Tensor) -> bool:
        """Whether the step changes this tensor's numbers."""
        return self._changing.contents.covers(tensor)

    def device_bytes(self, device: torch.device) -> int:
        """The memory that our copies take there."""
        return self._whole.contents.device_bytes(device)

    @contextlib.contextmanager
    def overriding(self, module: torch.nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
        """Replace a module's ``forward`` for a block, in a way that outlasts ``reset``."""
        with replaced(module, "forward", forward):
            self._overrides.append((module, forward))
            try:
                yield
            finally:
                self._overrides.pop()

    def _restore_changing(self, part: Snapshot) -> None:
        part.restore()
        for module, forward in self._overrides:
            vars(module)["forward"] = forward

    def reset(self) -> None:
        """Make ready for the next repeat."""
        self._restore_changing(self._changing)
        for record in self._generators:
            record.restore()

    def reset_inputs(self) -> None:
        """Put back the inputs alone, and let the model's own state move on as it would in use."""
        inputs = set(map(id, self._inputs))
        records = [r for r in self._changing.records if id(r.subject) in inputs]
        contents = self._changing.contents.within(_tensors(self._inputs))
        self._restore_changing(Snapshot(records, contents))

    def restore(self) -> None:
        """Put everything back, also what the step itself does not change."""
        self._whole.restore()
        for record in self._generators:
            record.restore()

    def __enter__(self) -> StateGuard:
        return self

    def __exit__(self, *_: object) -> None:
        self.restore()
