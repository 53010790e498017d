"""compile-magic compare, as CI uses it."""

import json
from dataclasses import replace

import pytest

from compile_magic import load
from compile_magic.report.model import (
    Accuracy,
    Environment,
    GraphBreak,
    Kernel,
    Origin,
    Recompile,
    Report,
    Sweep,
    SweepPoint,
    SweepResult,
    Timing,
    Variant,
)


def saved(path, *variants, device_name="CPU", torch="2"):
    place = Environment(torch=torch, device="cpu", device_name=device_name, threads=1)
    eager = Timing(median_s=2.0)
    Report(id=path, kind="bench", environment=place, eager=eager, variants=[*variants]).save(path)
    return path


def variant(median_s=1.0, speedup=2.0, label="inductor", status="ok", **more):
    if speedup is not None:
        more.setdefault("speedup_interval", [speedup * 0.995, speedup * 1.005])
        more.setdefault("samples_s", [median_s] * 9)
    return Variant(
        label=label, backend="inductor", status=status, median_s=median_s, speedup=speedup, **more
    )


@pytest.mark.parametrize(
    ("new", "flags", "status", "words"),
    [
        (variant(), [], 0, "No regression"),
        (variant(0.5, 4.0), [], 0, "No regression"),
        (variant(1.04, 1.92), [], 0, "No regression"),
        (variant(1.25, 1.6), [], 1, "REGRESSION, its speed-up fell by 20.0%"),
        (variant(1.25, 1.6), ["--metric", "both"], 1, "time rose by 25.0% and its speed-up fell"),
        (variant(1.25, 1.6, speedup_interval=[1.0, 2.5]), [], 0, "too noisy to tell"),
        (variant(1.0, 2.0, speedup_interval=[1.0, 2.5]), [], 0, "too noisy to tell"),
        (variant(2.0, 1.0, speedup_interval=[0.5, 1.5]), [], 1, "REGRESSION"),
        (variant(2.0, samples_s=[0.5, 2.0, 3.0]), ["--metric", "time"], 0, "too noisy to tell"),
        (variant(1.25, 1.6), ["--threshold", "30%"], 0, "at 30%"),
        (variant(1.04, 1.92), ["--threshold", "1"], 1, "REGRESSION"),
        (variant(2.0, 2.0), ["--metric", "both"], 1, "time rose by 100.0%"),
        (variant(2.0, 2.0), [], 0, "No regression"),
        (variant(1.0, 1.5), ["--metric", "time"], 0, "No regression"),
        (variant(0.1, None, status="mismatch"), ["--threshold", "99"], 1, "wrong answer"),
        (variant(None, None, status="failed"), [], 1, "no longer works"),
        (variant(accuracy=Accuracy(passed=None)), [], 1, "no longer checked"),
        (variant(2.0, 1.0, label="cudagraphs"), [], 1, "inductor → cudagraphs"),
    ],
)
def test_the_exit_status_tells_a_regression(command, new, flags, status, words):
    ran = command("compare", saved("old.json", variant()), saved("new.json", new), *flags)
    assert (ran.status, words in ran.out) == (status, True), ran.out


def test_times_from_other_hardware_are_not_compared(command):
    new = saved("new.json", variant(3.0, 2.0), device_name="Another")
    ran = command("compare", saved("old.json", variant()), new)
    assert (ran.status, "hardware differs" in ran.out) == (0, True)


def test_configurations_are_paired_by_label_and_none_may_vanish(command):
    a, b = variant(), variant(2.0, 1.0, label="b")
    assert command("compare", saved("old.json", a, b), saved("new.json", b, a)).status == 0
    assert "b: REGRESSION" in command("compare", "old.json", saved("new.json", a)).out


def test_bad_input_is_not_taken_for_a_regression(command):
    old = saved("old.json", variant())
    assert "Cannot read" in command("compare", old, "missing.json").refusal
    assert "no timings" in command("compare", old, saved("empty.json")).refusal
    assert "percentage" in command("compare", old, old, "--threshold", "nan").refusal


def test_a_sweeps_unchecked_point_is_told_by_its_field_whatever_its_words(command):
    def swept(path, checked):
        result = SweepResult(label="a", status="ok", summary="Fine", speedup=2.0, checked=checked)
        sweep = Sweep(name="n", points=[SweepPoint(value=1, results=[result])])
        replace(load(saved(path, variant())), sweep=sweep).save(path)
        return path

    ran = command("compare", swept("old.json", True), swept("new.json", False))
    assert (ran.status, "no longer checked" in ran.out) == (1, True)


def test_speed_ups_over_different_baselines_are_never_compared(command):
    old = saved("old.json", variant(1.0, 40.0))
    replace(load(saved("new.json", variant(1.0, 1.02))), baseline="as_typed").save("new.json")
    ran = command("compare", old, "new.json", "--metric", "both")
    assert (ran.status, "different baselines: eager, then as typed" in ran.out) == (0, True)
    ran = command("compare", old, "new.json")
    assert (ran.status, "--metric time" in ran.err) == (2, True)


def test_a_new_graph_break_or_recompile_is_a_regression_and_a_moved_one_is_not(command):
    known = GraphBreak(reason="A print", hint="", file="net.py", line=3, code="print(h)")
    fresh = replace(known, reason="A branch", line=9, code="if h.sum() > 0:")
    again = Recompile(guard="n == 1", hint="", file="net.py", line=7, code="def forward(x, n):")
    old = saved("old.json", variant(graph_breaks=[known]))
    moved = saved("moved.json", variant(graph_breaks=[replace(known, line=30)]))
    assert command("compare", old, moved).status == 0
    new = saved("new.json", variant(graph_breaks=[known, fresh], recompiles=[again]))
    ran = command("compare", old, new)
    assert (ran.status, "if h.sum() > 0:" in ran.out, "print(h)" in ran.out) == (1, True, False)
    (result,) = json.loads(command("compare", old, new, "--json").out)["results"]
    found = [(change["kind"], change["origin"]["line"]) for change in result["regressions"]]
    assert found == [("graph_break", 9), ("recompile", 7)]


def test_another_torch_is_told_by_the_kernels_and_lines_that_changed(command):
    def kernel(name, code_hash):
        origins = [Origin(file="net.py", line=1, code=f"h = {name}(h)")]
        return Kernel(
            name=name,
            language="cpp",
            phase="forward",
            fingerprint=name,
            code_hash=code_hash,
            origins=origins,
        )

    old = saved("old.json", variant(kernels=[kernel("norm", "a"), kernel("gelu", "a")]))
    new = saved("new.json", variant(kernels=[kernel("norm", "a"), kernel("gelu", "b")]), torch="3")
    told = command("compare", old, new).out
    assert ("Torch differs" in told, "h = gelu(h)" in told, "norm" in told) == (True, True, False)
