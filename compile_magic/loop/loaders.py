"""Read the ``DataLoader`` that feeds a loop, and try other settings on a loader of our own."""

from __future__ import annotations

import io
import itertools
import multiprocessing
import sqlite3
import time
from collections.abc import Iterator, Sized
from typing import Any

import psutil
import torch
from torch.utils.data import DataLoader, IterableDataset

from compile_magic.loop.watched import Watched
from compile_magic.measure.looped import LoaderFacts
from compile_magic.report.model import LoaderTrial
from compile_magic.runtime.quiet import silence
from compile_magic.state.reach import Via, walk

_TRIAL_S, _MOST_WAIT_S = 2.0, 60.0
_MOST_OBJECTS, _MOST_LINKS = 10_000, 100
_WORTH_MORE_WORKERS = 1.15


def main_one(watch: Watched) -> Any:
    """The loader that the loop waited longest for, if its start was seen."""
    return max(watch.loaders_s, key=watch.loaders_s.__getitem__, default=None)


def _batch_size(loader: Any) -> int | None:
    size: int | None = getattr(loader.batch_sampler, "batch_size", None)
    return size


def has_short_batch(loader: Any) -> bool:
    batches, size = loader.batch_sampler, _batch_size(loader)
    source = getattr(batches, "sampler", None)
    if not size or getattr(batches, "drop_last", True) or not isinstance(source, Sized):
        return False
    return len(source) > size and len(source) % size > 0


def _cores() -> int:
    process = psutil.Process()
    return (
        len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else psutil.cpu_count() or 1
    )


def facts_of(loader: Any) -> LoaderFacts:
    return LoaderFacts(
        workers=loader.num_workers,
        pins_memory=loader.pin_memory,
        keeps_workers=loader.persistent_workers,
        is_iterable=isinstance(loader.dataset, IterableDataset),
        cores=_cores(),
    )


def _can_be_forked(loader: Any) -> bool:
    """A fork would move the position of the dataset's open files, which it shares with us."""
    if multiprocessing.get_start_method(allow_none=True) not in (None, "fork"):
        return False
    if "fork" not in multiprocessing.get_all_start_methods() or not _batch_size(loader):
        return False
    if isinstance(loader.dataset, IterableDataset) or not isinstance(loader.dataset, Sized):
        return False
    held = walk(
        [(Via.OTHER, None, dataset) for dataset in _datasets(loader.dataset)], None, _MOST_LINKS
    )
    values = (link[2] for _, link in itertools.islice(held, _MOST_OBJECTS))
    return not any(isinstance(value, io.IOBase | sqlite3.Connection) for value in values)


def _datasets(dataset: Any) -> Iterator[Any]:
    """A dataset, and those inside a ``Subset`` or a ``ConcatDataset``."""
    yield dataset
    own = getattr(dataset, "__dict__", {})
    for inner in [own["dataset"]] if "dataset" in own else own.get("datasets", ()):
        yield from _datasets(inner)


def _batch_s(loader: Any, workers: int, pins_memory: bool) -> float:
    """The time from one batch to the next, once the workers are running."""
    generator, size, length = torch.Generator(), _batch_size(loader) or 1, len(loader.dataset)
    batches = (
        torch.randint(length, (size,), generator=generator).tolist() for _ in itertools.count()
    )
    own = DataLoader(
        loader.dataset,
        batch_sampler=batches,
        collate_fn=loader.collate_fn,
        worker_init_fn=loader.worker_init_fn,
        num_workers=workers,
        pin_memory=pins_memory,
        generator=generator,
        timeout=_MOST_WAIT_S,
        multiprocessing_context="fork",
    )
    items, count, start_s = iter(own), 0, 0.0
    try:
        while count < 3 * workers or time.perf_counter() - start_s < _TRIAL_S:
            for _ in range(workers):
                next(items)
            start_s, count = start_s or time.perf_counter(), count + workers
        return (time.perf_counter() - start_s) / (count - workers)
    finally:
        del items  # which ends the workers


def trials_of(loader: Any, step_s: float, *, on_accelerator: bool) -> list[LoaderTrial]:
    """Double the workers until they keep up with the step, or gain no more."""
    trials: list[LoaderTrial] = []
    workers = max(2, 2 * loader.num_workers)
    while _can_be_forked(loader) and workers <= max(2 * _cores(), 4):
        try:
            with silence():
                batch_s = _batch_s(loader, workers, on_accelerator)
        except Exception:  # the user's dataset may raise anything in a worker
            break
        if trials and trials[-1].batch_s < _WORTH_MORE_WORKERS * batch_s:
            break
        trials.append(LoaderTrial(num_workers=workers, pin_memory=on_accelerator, batch_s=batch_s))
        if batch_s < step_s:
            break
        workers *= 2
    return trials
