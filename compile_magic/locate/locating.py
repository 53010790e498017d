"""Search for each variant's fault within the budget: in a worker, or else in this process."""

from __future__ import annotations

import contextlib
import functools
import tempfile
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from compile_magic.benchmark import sending
from compile_magic.benchmark.experiment import Experiment, LiveVariant, frozen
from compile_magic.locate.search import FaultyVariant, Searches, has_fault
from compile_magic.measure.located import Ending, Located
from compile_magic.runtime.deadline import OutOfTime, deadline
from compile_magic.runtime.progress import RunStage, Update
from compile_magic.workers.channel import Channel
from compile_magic.workers.worker import Lost

_MOST_CRASHES = 12


def _job(parcel: sending.Parcel, crashed: frozenset[int], channel: Channel) -> Exception | None:
    def progress(update: Update) -> None:
        channel.send(replace(update, phase=None))

    try:
        with sending.unpacked(parcel, progress) as (experiment, faults):
            names = experiment.prepared.names
            Searches(experiment, crashed, lambda *news: channel.send((*news, names))).run(faults)
    except sending.CannotBeSent as error:
        return error
    return None


def _in_a_worker(
    experiment: Experiment, faults: list[FaultyVariant], found: list[Located], end_s: float
) -> None:
    """A compile that ends the worker counts as a crash, and the next worker goes on past it."""
    if sending.room_for_workers(experiment) < 1:
        raise sending.CannotBeSent("it would not fit in memory twice")
    with (
        tempfile.TemporaryDirectory(prefix="compile-magic-step-") as folder,
        sending.pool_of(1) as pool,
    ):
        parcel, crashed, latest = sending.pack(experiment, Path(folder), faults), set[int](), 0
        experiment.progress(Update(RunStage.STARTING_WORKERS))
        while (left_s := end_s - time.monotonic()) > 0 and len(crashed) < _MOST_CRASHES:
            if not pool.workers:
                pool.start(functools.partial(_job, parcel, frozenset(crashed)))
            match pool.receive(min(left_s, 1)):
                case (_, None):
                    return
                case (_, Update() as update):
                    experiment.progress(update)
                case (_, Lost()) if latest and latest not in crashed:
                    crashed.add(latest)
                case (_, Exception() as error):
                    raise sending.CannotBeSent(str(error).rstrip("."))
                case (_, (index, located, latest, names)):
                    own_names = experiment.prepared.names
                    region = sending.with_module_ids(located.region, names, own_names)
                    found[index] = replace(located, region=region)
    raise OutOfTime


def locate(experiment: Experiment, variants: Sequence[LiveVariant]) -> None:
    """Add what can be found within the budget to each variant that has a fault."""
    faulty = [variant for variant in variants if has_fault(variant.measured)]
    faults = [FaultyVariant(variant.runner.config, frozen(variant)) for variant in faulty]
    found = [Located(ending=Ending.OUT_OF_TIME) for _ in faults]
    end_s = time.monotonic() + experiment.settings.budget
    try:
        with contextlib.suppress(OutOfTime):
            try:
                if faults:
                    _in_a_worker(experiment, faults, found, end_s)
            except sending.CannotBeSent as error:
                experiment.why_unprotected = str(error)
                with deadline(end_s - time.monotonic()):
                    searches = Searches(experiment, (), lambda i, own, _: found.__setitem__(i, own))
                    searches.run(faults)
    except KeyboardInterrupt:
        found = [
            f if f.ending is Ending.DONE else replace(f, ending=Ending.INTERRUPTED) for f in found
        ]
    experiment.prepared.guard.restore()
    for variant, located in zip(faulty, found, strict=True):
        variant.note(located=located)
