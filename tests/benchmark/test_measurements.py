"""What a real run measures is plain data, and is all that its report is made from."""

import dataclasses
import io
import pickle
import types

import pytest
import torch
from torch import nn

from compile_magic.backends.choose import configs_of
from compile_magic.benchmark.method import benchmark
from compile_magic.explain.benchmark import explain
from compile_magic.settings import Settings
from compile_magic.step.definition import call_step


class OnlyData(pickle.Pickler):
    def persistent_id(self, value):
        assert not isinstance(
            value, torch.Tensor | nn.Module | types.FunctionType | types.MethodType
        )


JIT = ["jit"] if hasattr(torch.jit, "script") else []


def own_backend(graph, inputs):
    return graph


def broken(graph, inputs):
    raise RuntimeError("no luck")


@pytest.mark.parametrize(
    "backend", [[own_backend, broken, *JIT], pytest.param("inductor", marks=pytest.mark.slow)]
)
def test_measurements_pickle_and_give_the_same_report(device, backend):
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh()).to(device)
    step = call_step("model", model, [torch.ones(2, 4, device=device)], {}, code="model(x)")
    settings = Settings.parse({"backend": backend, "repeat": 3, "train": True})
    result = benchmark(step, settings, configs_of(settings))
    OnlyData(stream := io.BytesIO()).dump(result.measurements)
    again = explain(pickle.loads(stream.getvalue())).report
    assert (
        dataclasses.replace(again, id=result.report.id, created=result.report.created)
        == result.report
    )
    with pytest.raises(dataclasses.FrozenInstanceError):
        result.measurements.variants[0].status = "ok"
