"""The state guard: whatever the repeats change is put back, bit for bit, in the same objects."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from compile_magic.compiler import tensors
from compile_magic.integrations import ddp
from compile_magic.runtime.patching import replaced_item, set_item
from compile_magic.state.checksums import Checksums, smallest_within
from compile_magic.state.reach import key_of, reachable
from compile_magic.state.records import Record, history_records
from compile_magic.state.snapshot import Snapshot, global_generators, tensors_among

_MOST_SPARE_BYTES = 2**31
_MOST_SPARE_WEIGHT_BYTES = 2**25


class StateGuard:
    """Restores all that a step can reach, between repeats and when the block ends.

    A large model's weights are copied only if the step can change them: when an optimizer holds
    them, or when a watched run writes to them (``save_before_write``). The rest have checksums.
    """

    def __init__(self, inputs: list[Any], state: list[Any], outside: Sequence[Record] = ()) -> None:
        """``outside`` records what the step changes beyond the objects that it reaches."""
        self.outside = list(outside)
        self.objects = reachable([*inputs, *state])
        self.tensors = tensors_among(self.objects)
        self._has_reducer = any(map(ddp.is_wrapper, self.objects))
        self._whole = Snapshot.of(self.objects)
        self._whole.records[:0] = [*history_records(self.tensors), *outside]
        self._generators = global_generators()
        self._changing = self._whole
        self._overrides: list[tuple[dict[str, Any], str, Any]] = []
        self._checksums = Checksums([])
        self._inputs = reachable(inputs, lambda value: isinstance(value, torch.nn.Module))
        self._whole.contents.save(self._likely_to_change())
        self._expect_any_write()

    def _likely_to_change(self) -> Iterator[torch.Tensor]:
        """The tensors that kernels may write unseen by the dispatcher, or only on some steps."""
        for value in self.objects:
            if isinstance(value, torch.optim.Optimizer):
                yield from tensors_among(reachable([value.param_groups, value.state]))
            elif isinstance(value, torch.nn.Module) and value.training:
                yield from value.buffers(recurse=False)
            elif isinstance(value, torch.Tensor) and tensors.is_plain(value):
                if value.is_leaf and value.grad is not None:
                    yield value.grad

    def save_before_write(self, tensor: torch.Tensor) -> None:
        """Copy a tensor that outlives the step. Call this before it is changed in place."""
        if not (self._has_reducer and ddp.is_used_weights_map(tensor, self.tensors)):
            self._whole.contents.save([tensor])

    def save_everything(self) -> None:
        """Copy every tensor, for a step whose writes cannot be watched."""
        self._whole.contents.save(self.tensors)

    def _expect_any_write(self) -> None:
        """A custom kernel or a faulty compile writes unseen: copy what is cheap, sum the rest."""
        contents = self._whole.contents
        spare = [tensor for tensor in self.tensors if not contents.covers(tensor)]
        weights = [tensor for tensor in spare if isinstance(tensor, torch.nn.Parameter)]
        others = [tensor for tensor in spare if not isinstance(tensor, torch.nn.Parameter)]
        contents.save(smallest_within(others, _MOST_SPARE_BYTES), on_host=True)
        contents.save(smallest_within(weights, _MOST_SPARE_WEIGHT_BYTES), on_host=True)
        self._checksums = Checksums(t for t in spare if not contents.covers(t))

    def has_copy(self, tensor: torch.Tensor) -> bool:
        return tensor not in self._checksums or self._whole.contents.covers(tensor)

    @property
    def has_all_copies(self) -> bool:
        return all(map(self.has_copy, self.tensors))

    @property
    def storages(self) -> set[int]:
        """The ids of the storages that the guard has copied from."""
        return self._whole.contents.storages

    def beyond_repair(self) -> list[torch.Tensor]:
        """The tensors that have changed and of which there is no copy. Call it once restored."""
        return self._checksums.changed()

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

    def learn_more(self) -> None:
        """Extend what ``reset`` restores, after a run that may change more, as bad compiles do."""
        more, known = self._whole.changed(), set(map(id, self._changing.records))
        known.update(map(id, more.records))
        records = [record for record in self._whole.records if id(record) in known]
        self._changing = Snapshot(records, self._changing.contents.joined(more.contents))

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
        """The memory that our copies take on a device."""
        return self._whole.contents.device_bytes(device)

    @contextlib.contextmanager
    def holding(self, table: dict[str, Any], name: str, value: Any) -> Iterator[None]:
        """Replace an entry for a block, in a way that outlasts ``reset``."""
        with replaced_item(table, name, value):
            self._overrides.append((table, name, value))
            try:
                yield
            finally:
                self._overrides.pop()

    def _restore_changing(self, part: Snapshot) -> None:
        part.restore()
        for table, name, value in self._overrides:
            set_item(table, name, value)

    def reset(self) -> None:
        """Make ready for the next repeat."""
        self._restore_changing(self._changing)
        for record in (*self._generators, *self.outside):
            record.restore()

    def _changing_inputs(self) -> Snapshot:
        inputs = set(map(id, self._inputs))
        records = [r for r in self._changing.records if id(r.subject) in inputs]
        contents = self._changing.contents.within(tensors_among(self._inputs))
        return Snapshot(records, contents)

    @property
    def step_changes_inputs(self) -> bool:
        return bool(self._changing_inputs())

    def reset_inputs(self) -> None:
        """Put back the inputs alone, and let the model's own state move on as it would in use."""
        self._restore_changing(self._changing_inputs())

    def restore_only(self, objects: list[Any]) -> None:
        """Put these back, and the generators, whatever changed them."""
        keys = set(map(key_of, objects))
        records = [record for record in self._whole.records if key_of(record.subject) in keys]
        contents = self._whole.contents.changed().within(tensors_among(objects))
        Snapshot([*records, *self._generators, *self.outside], contents).restore()

    def restore(self) -> None:
        """Put everything back, also what the step itself does not change."""
        Snapshot(self._whole.records, self._whole.contents.changed()).restore()
        for record in self._generators:
            record.restore()

    def __enter__(self) -> StateGuard:
        return self

    def __exit__(self, *_: object) -> None:
        self.restore()
