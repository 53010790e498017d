"""Some objects' state at one moment, to compare with and to go back to."""

from __future__ import annotations

import contextlib
import random
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from compile_magic.state import threads
from compile_magic.state.contents import Contents
from compile_magic.state.reach import reachable
from compile_magic.state.records import Record, generator_record


@dataclass(frozen=True)
class Snapshot:
    """Some objects' state at one moment."""

    records: list[Record]
    contents: Contents

    @classmethod
    def of(cls, objects: Iterable[Any]) -> Snapshot:
        """Record these objects. No tensor's numbers are copied until ``contents.save``."""
        sharing = threads.sharing()
        records = [record for value in objects for record in sharing.records_of(value)]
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
    snapshot.contents.save(tensors_among(objects), on_host=True)
    return snapshot


def tensors_among(objects: Iterable[Any]) -> list[torch.Tensor]:
    """The tensors among some objects, except those that another thread may be writing."""
    sharing = threads.sharing()
    return [v for v in objects if isinstance(v, torch.Tensor) and not sharing.leaves_alone(v)]


def global_generators() -> list[Record]:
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
