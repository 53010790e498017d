"""The ``compile_bench`` fixture, used as a project's own tests would use it."""

import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from compile_magic.errors import SettingsError
from compile_magic.render.limits import Limits

QUICK = {"backend": "eager", "repeat": 3, "profile": False}
X = torch.ones(4)


def whole(x):
    return x.sin() + 1


def split(x):
    return x.sin() if x.sum() < 1e9 else x


def shifted(graph, inputs):
    return lambda *args: [value + 1 for value in graph(*args)]


def failing(graph, inputs):
    raise RuntimeError("no kernel for this")


@pytest.mark.parametrize(
    ("target", "more", "words"),
    [
        (split, {"max_graph_breaks": 0}, ["1 graph break", "x.sum() < 1e9", "test_pytest_plugin"]),
        (whole, {"backend": shifted}, ["wrong answer", "whole"]),
        (whole, {"backend": failing}, ["no kernel for this"]),
        (whole, {"min_speedup": 50, "repeat": 12}, ["below min_speedup=50"]),
    ],
)
def test_a_failure_gives_the_finding_and_the_line(compile_bench, target, more, words):
    with pytest.raises(pytest.fail.Exception) as failure:
        compile_bench(target, (X,), **QUICK | more)
    assert [word for word in words if word not in str(failure.value)] == []


def test_a_least_speed_up_fails_only_where_the_interval_lies_below_it(compile_bench):
    report = compile_bench(whole, (X,), max_graph_breaks=0, max_recompiles=0, **QUICK)

    def judged(*interval):
        variant = replace(report.variants[0], speedup=1.5, speedup_interval=list(interval))
        changed, limits = replace(report, variants=[variant]), Limits(min_speedup=2)
        return len(list(limits.failures(changed))), len(list(limits.doubts(changed)))

    assert [judged(1.4, 1.9), judged(1.4, 2.1), judged(2.0, 2.1)] == [(1, 0), (0, 1), (0, 0)]


def test_a_bad_limit_is_refused_by_name(compile_bench):
    with pytest.raises(SettingsError, match="max_recompiles="):
        compile_bench(whole, (X,), max_recompiles=-1)


def test_the_plugin_loads_nothing_heavy():
    heavy = "{'torch', 'IPython', 'pydantic', 'jinja2'}"
    code = f"import sys, compile_magic.pytest_plugin; print({heavy} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
