"""--json: one object on standard output, whatever happens."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

QUICK = ("--backend", "eager", "--repeat", "2", "--no-profile", "--json")
SPLIT = """import torch
print("chatter")
def f(x):
    return x.sin() if x.sum() < 1e9 else x
f(torch.ones(4))
"""


def test_a_run_gives_its_verdict_lines_and_code_and_show_gives_the_same(command):
    Path("step.py").write_text(SPLIT)
    ran = command("bench", "step.py", *QUICK, "--save", "run.json")
    told = json.loads(ran.out)
    (variant,) = told["variants"]
    assert (ran.status, variant["status"], variant["accuracy"]["passed"]) == (0, "partial", True)
    assert [found["line"] for found in variant["graph_breaks"]] == [4]
    assert 4 in [finding["origin"]["line"] for finding in told["findings"] if finding["origin"]]
    assert "torch.compile" in variant["snippet"]
    assert "chatter" in ran.err
    assert len(ran.out) < 6000
    assert json.loads(command("show", "run.json", "--json").out) == told


@pytest.mark.parametrize(
    ("script", "flags", "status", "kind", "words"),
    [
        ("", ("--repaet", "2"), 2, "input", "--repeat"),
        ("", ("--dtype", "int3"), 2, "input", "invalid choice"),
        ("x = 1", (), 2, "input", "no "),
        ("1 / 0", (), 1, "script", "ZeroDivisionError"),
        ("raise SystemExit(7)", (), 7, "script", "status 7"),
        ("raise SystemExit('no data')", (), 1, "script", "no data"),
        ("raise KeyboardInterrupt", (), 130, "interrupted", "interrupted"),
    ],
)
def test_an_error_comes_the_same_way(command, script, flags, status, kind, words):
    Path("step.py").write_text(script)
    ran = command("bench", "step.py", *QUICK, *flags)
    told = json.loads(ran.out)
    assert (ran.status, told["error_kind"], told["variants"]) == (status, kind, [])
    assert words in told["error"].lower() or words in told["error"]


def test_a_stored_report_with_many_kernels_stays_small(command):
    for path in Path(__file__).parents[1].glob("reports/*.json"):
        printed = command("show", path, "--json").out
        assert json.loads(printed)["summary"]
        assert len(printed) < 12_000, path


@pytest.mark.slow
def test_children_and_exit_handlers_print_to_standard_error_too(tmp_path):
    noise = "import atexit, os\natexit.register(print, 'late')\nos.system('echo child')\n"
    (script := tmp_path / "step.py").write_text(noise + SPLIT)
    words = [sys.executable, "-m", "compile_magic", "bench", script, *QUICK]
    ran = subprocess.run(words, capture_output=True, text=True, check=True)
    assert json.loads(ran.stdout)["variants"][0]["status"] == "partial"
    assert {"late", "child", "chatter"} <= set(ran.stderr.split())
