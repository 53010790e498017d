"""Run what a suite's folder still lacks, and write it again after each model."""

from __future__ import annotations

import contextlib
import functools
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from compile_magic.backends.choose import configs_of
from compile_magic.errors import SettingsError
from compile_magic.models.build import device_of
from compile_magic.models.spec import ModelSpec, Setup
from compile_magic.report.model import Environment
from compile_magic.settings import Settings
from compile_magic.suite import files
from compile_magic.suite.results import Results, Row, StepKind
from compile_magic.suite.worker import measure
from compile_magic.workers import pool
from compile_magic.workers.worker import Lost

Task = tuple[ModelSpec, StepKind]


def _task(row: Row) -> Task:
    return row.model, row.step


def _ran_out_of_memory(result: dict[str, Any] | Lost) -> bool:
    said = str(result).lower()
    allocators_words = "out of memory", "outofmemory", "alloc_failed", "can't allocate"
    return (isinstance(result, Lost) and result.was_killed) or any(
        words in said for words in allocators_words
    )


class Suite:
    """A resumable run of many models. ``flags`` are the settings as typed, for workers to parse."""

    def __init__(
        self, folder: Path, flags: Mapping[str, Any], setup: Setup, *, restart: bool = False
    ) -> None:
        self._folder, self._flags, self._setup = folder, dict(flags), setup
        settings, self._device = Settings.parse(flags), device_of(setup.device)
        self._labels = [config.label for config in configs_of(settings)]
        own = asdict(settings) | asdict(setup) | {"device": str(self._device)}
        own = json.loads(json.dumps(own | {"torch": torch.__version__}))
        earlier = None if restart else files.read(folder)
        if earlier is None or all(
            row.status == "error" for row in earlier.rows + earlier.set_aside
        ):
            earlier = Results(suite_version=1, settings=own)
        self.results = earlier
        if other := [key for key in own if own[key] != self.results.settings.get(key)]:
            raise SettingsError(
                f"{folder} holds results with another {', '.join(other)}. Choose another --out, "
                "or add --restart to replace them."
            )

    def _request(self, task: Task) -> dict[str, Any]:
        setup, flags = asdict(self._setup), self._flags
        return {"model": asdict(task[0]), "step": task[1], "setup": setup, "settings": flags}

    def _rows(self, task: Task, result: dict[str, Any] | Lost, timeout_s: float) -> list[Row]:
        if isinstance(result, Lost):
            too_long = f"It was stopped after {timeout_s:g} s. Raise --model-timeout."
            result = {"error": too_long if result.timed_out else str(result)}
        if "environment" in result:
            self.results.environment = Environment(**result["environment"])
        failed = {"status": "error", "detail": result.get("error")}
        own = result.get("rows", {})
        return [
            Row(model=task[0], step=task[1], configuration=label, **own.get(label, failed))
            for label in self._labels
        ]

    def _save(self, tasks: Sequence[Task]) -> None:
        place = {task: index for index, task in enumerate(tasks)}
        self.results.rows.sort(key=lambda row: place.get(_task(row), -1))
        self.results.missing = len(set(tasks) - set(map(_task, self.results.rows)))
        files.write(self.results, self._folder)

    def run(
        self,
        tasks: Sequence[Task],
        *,
        at_once: int,
        timeout_s: float,
        on_rows: Callable[[list[Row]], None],
    ) -> None:
        """Run the steps that have no result yet, and try again those that ended in an error."""
        pool.check_count(at_once)
        self.results.keep_only({model for model, _ in tasks})
        have = {_task(row) for row in self.results.rows if row.status != "error"}
        todo = [task for task in tasks if task not in have]
        todo.sort(key=lambda task: task[1] != "training" and at_once > 1)  # the longest go first
        self.results.jobs = max(self.results.jobs, min(at_once, len(todo)))
        self._save(tasks)  # a folder that cannot be written is refused before the work
        while todo:
            started, todo = todo, []
            jobs = [functools.partial(measure, self._request(task)) for task in started]
            # Beside a GPU, CPU threads only check answers, and many would wait on each other.
            env = {"OMP_NUM_THREADS": "1"} if at_once > 1 and self._device.type != "cpu" else {}
            finished = pool.run_jobs(jobs, at_once=at_once, timeout_s=timeout_s, env=env)
            with contextlib.closing(finished):
                for done in finished:
                    task = started[done.index]
                    if at_once > 1 and _ran_out_of_memory(done.result):
                        todo.append(task)  # it may fit once it has the machine to itself
                    rows = self._rows(task, done.result, timeout_s)
                    self.results.rows = [r for r in self.results.rows if _task(r) != task] + rows
                    self._save(tasks)
                    on_rows(rows)
            at_once = 1
