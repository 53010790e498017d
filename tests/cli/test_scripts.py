"""Whole scripts: their arguments, their exit status, and the patch."""

import json
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

import compile_magic
from benchmarks import whole_runs

QUICK = ("--backend", "eager", "--repeat", "2", "--no-profile")
TRAIN = '''\
"""Trains."""
from __future__ import annotations
import os, sys
import torch

def loss_of(model, x):
    return model(x).square().mean()

def train(net, opt, steps):
    # one pass a batch
    for _ in range(steps):
        opt.zero_grad()
        loss = {loss}  # keep me
        loss.backward()
        opt.step()

def main():
    torch.manual_seed(0)
    model = torch.nn.Linear(4, 4)
    train(model, torch.optim.SGD(model.parameters(), 0.1), 3)
    return model.weight

weight = main()'''
IN_THE_LOOP = TRAIN.format(loss="net(torch.ones(4)).square().mean()")


def test_a_script_has_its_arguments_its_folder_and_its_status(command):
    Path("logs").mkdir()
    start = "import os, sys\nos.chdir('logs')\nsys.stdout = open('log', 'w')\n"
    script = IN_THE_LOOP.replace("import os, sys\n", start)
    Path("t.py").write_text(f"{script}\nprint(sys.argv, __doc__, flush=True)\nsys.exit(3)")
    out = sys.stdout
    ran = command("bench", "t.py", *QUICK, "--save", "r.json", "--", "--json", "a b")
    sys.stdout.close()
    sys.stdout = out
    assert (ran.status, "gradients match" in ran.out) == (3, True)
    assert Path("log").read_text() == "['t.py', '--json', 'a b'] Trains.\n"
    assert compile_magic.load("../r.json").loop.passes == 2


def test_json_has_the_result_and_the_scripts_later_failure(command):
    Path("t.py").write_text(f"{IN_THE_LOOP}\n1 / 0")
    told = json.loads(command("bench", "t.py", *QUICK, "--json").out)
    assert (told["error_kind"], told["loop"]["parts"][0]["kind"]) == ("script", "step")


def test_a_model_that_main_builds_and_calls_once_is_found(command):
    body = "model = torch.nn.Linear(4, 4)\n    out = model(torch.ones(4))\n    print('once')"
    Path("t.py").write_text(f"import torch\ndef main():\n    {body}\nmain()")
    ran = command("bench", "t.py", *QUICK)
    assert (ran.out.count("once\n"), "timed line 4 of t.py" in ran.out) == (1, True)


def test_an_error_shows_a_command(command):
    Path("t.py").write_text(
        "import torch\na, b = torch.nn.ReLU(), torch.nn.Tanh()\na(torch.ones(1))\nb(torch.ones(1))"
    )
    refusal = command("bench", "t.py", *QUICK).refusal
    assert ("$ compile-magic bench t.py --module b" in refusal, "%%" in refusal) == (True, False)
    assert "-- --epochs 3" in command("bench", "t.py", "--epochs", "3").refusal
    assert "python -m" in command("bench", "-m", "no_such_module").refusal
    assert "fast.diff" in command("bench", "t.py", "--patch", "t.py").refusal


@pytest.mark.parametrize(
    ("script", "flags", "added"),
    [
        (IN_THE_LOOP, (), 'compile(model, backend="eager")\n    train(model,'),
        (TRAIN.format(loss="loss_of(net, torch.ones(4))"), (), "loss_of = torch.compile(loss_of,"),
        (IN_THE_LOOP, ("--precision", "bf16"), "        with torch.autocast("),
        (IN_THE_LOOP.replace("    ", "\t"), ("--precision", "bf16"), "\n\t\t\tloss.backward()"),
    ],
)
def test_the_patch_applies_and_trains_the_same(command, script, flags, added):
    (file := Path("my train.py")).write_text(script, "utf-8-sig", newline="\r\n")
    before, want = file.read_bytes(), runpy.run_path(file)["weight"]
    assert "git apply f.diff" in command("bench", file, *QUICK, *flags, "--patch", "f.diff").out
    assert file.read_bytes() == before
    subprocess.run(["git", "apply", "f.diff"], check=True)
    assert added in file.read_text()
    assert "# keep me" in file.read_text()
    assert file.read_bytes().count(b"\n") == file.read_bytes().count(b"\r\n")
    assert (runpy.run_path(file)["weight"] - want).abs().max() < (0.01 if flags else 1e-6)


def test_a_wrong_answer_gets_no_patch(command):
    wrong = "def off(graph, _): return lambda *args: [out + 1 for out in graph(*args)]\n"
    Path("t.py").write_text(IN_THE_LOOP.replace("def main", f"{wrong}def main"))
    ran = command("bench", "t.py", "--backend", "off", *QUICK[2:], "--patch", "f.diff")
    assert (ran.status, "No patch was written" in ran.out, Path("f.diff").exists()) == (
        1,
        True,
        False,
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        name
        if name in ("flat", "ranker", "with_trainer")
        else pytest.param(name, marks=pytest.mark.long)
        for name in whole_runs.NAMES
    ],
)
def test_scripts_of_the_shapes_that_people_write(name, tmp_path):
    result = whole_runs.tried(name, 20, list(QUICK), tmp_path)
    assert whole_runs.has_the_right_step(result.report)
    assert result.is_harmless
    assert result.has_same_keys
    assert result.loss_error < 1e-4


@pytest.mark.parametrize(
    ("start", "body"),
    [
        (
            "weight = torch.randn(4, 4, requires_grad=True)",
            "h = h.detach() @ weight\n    loss = h.tanh().sum()\n    weight.grad = None\n"
            "    loss.backward()\n    weight.data -= 0.1 * weight.grad",
        ),
        (
            "net = torch.nn.Linear(4, 4); weight = net.weight\n"
            "opt = torch.optim.SGD(net.parameters(), 0.1)\n"
            "@torch.compile(backend='eager')\n"
            "def step(x): opt.zero_grad(); net(x).sum().backward(); opt.step()",
            "step(h)",
        ),
    ],
    ids=["plain tensors, with a value carried between passes", "a step that is compiled already"],
)
@pytest.mark.slow
def test_a_flat_script_is_patched(command, start, body):
    head = "import torch\ntorch.manual_seed(0)\nh = torch.ones(4)"
    Path("t.py").write_text(f"{head}\n{start}\nfor _ in range(4):\n    {body}\n")
    want = runpy.run_path("t.py")["weight"]
    assert command("bench", "t.py", *QUICK, "--patch", "f.diff").status == 0
    subprocess.run(["git", "apply", "f.diff"], check=True)
    names = runpy.run_path("t.py")
    assert (names["weight"] - want).abs().max() < 1e-6
    assert not hasattr(names.get("step"), "_torchdynamo_orig_callable")


def test_a_pass_of_a_while_loop_at_the_top_is_counted_once(command):
    body = "time.sleep(0.02)\n    model(torch.ones(4)).sum().backward()"
    body += "\n    if (n := n + 1) > 5:\n        break"
    start = "import time, torch\nmodel, n = torch.nn.Linear(4, 4), 0"
    Path("t.py").write_text(f"{start}\nwhile True:\n    {body}\n")
    loop = json.loads(command("bench", "t.py", *QUICK, "--json").out)["loop"]
    assert (loop["passes"] in (3, 4), loop["seconds"] > 0.02) == (True, True)
