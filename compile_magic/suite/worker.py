"""One model's inference or training, in a process of its own."""

from __future__ import annotations

from dataclasses import asdict
from typing import Any

from compile_magic.backends.choose import configs_of
from compile_magic.benchmark.method import benchmark
from compile_magic.errors import CompileMagicError, first_line
from compile_magic.models.build import build
from compile_magic.models.spec import ModelSpec, Setup
from compile_magic.runtime.progress import RunStage
from compile_magic.settings import Settings
from compile_magic.suite.results import measured_fields
from compile_magic.workers.channel import Channel


def measure(request: dict[str, Any], channel: Channel) -> dict[str, Any]:
    """Benchmark one step. Return each configuration's row and the environment, or else an error."""
    spec, train = ModelSpec(**request["model"]), request["step"] == "training"
    try:
        settings = Settings.parse({**request["settings"], "train": train, "profile": False})
        built = build(spec, Setup(**request["setup"]))
        step, shape = built.step(spec, train=train)
        report = benchmark(
            step,
            settings,
            configs_of(settings),
            channel.alone_in(RunStage.TIMING),
            shares_machine=True,
        ).report
    except CompileMagicError as error:
        return {"error": str(error)}
    except Exception as error:
        return {"error": first_line(error)}
    common = {"input": shape, "weights": built.weights}
    rows = {variant.label: common | measured_fields(report, variant) for variant in report.variants}
    return {"rows": rows, "environment": asdict(report.environment)}
