"""compile-magic bench, show and doctor."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import compile_magic
from compile_magic.models import build, huggingface
from compile_magic.models.spec import ModelSpec, Setup
from compile_magic.suite.listing import SHIPPED, read_list

QUICK = ("--backend", "eager", "--repeat", "2", "--no-profile")
SCRIPT = """\
import torch
from sizes import WIDTH  # café

if __name__ == "__main__":
    batch = 2
    model = torch.nn.Linear(WIDTH, 4)
    print("ran once")
    with torch.no_grad():
        model(torch.randn(batch, WIDTH))
"""


def in_new_process(*words, **env):
    env = {**os.environ, "PYTHONPATH": str(Path(compile_magic.__file__).parents[1]), **env}
    return subprocess.run([sys.executable, *words], capture_output=True, text=True, env=env)


@pytest.fixture
def script(tmp_path):
    (tmp_path / "sizes.py").write_text("WIDTH = 3")
    (tmp_path / "my model.py").write_text(SCRIPT, "utf-8-sig", newline="\r\n")
    return "my model.py"


def test_a_script_is_read_as_a_cell_and_its_report_shows_again(command, script):
    main = sys.modules["__main__"]
    ran = command("bench", script, *QUICK, "--save", "run.json")
    assert (ran.status, ran.out.count("ran once")) == (0, 1)
    report = compile_magic.load("run.json")
    assert (report.step.compiled, report.step.lines[-1].line) == (["model"], 9)
    assert sys.modules["__main__"] is main
    assert command("show", "run.json").out == ran.out.removeprefix("ran once\n")


def test_a_flag_adds_the_details_to_the_short_text(command, script):
    whole = command("bench", script, *QUICK, "--full", "--save", "run.json").out
    assert whole == f"ran once\n{compile_magic.load('run.json')}\n"
    assert command("show", "run.json", "--full").out in whole
    short = command("show", "run.json").out
    assert (".compile(" in short, "Accuracy:" in short) == (True, False)
    assert "\x1b" not in whole + short + command("show", "run.json", "--code").out


def test_a_script_is_swept_by_the_last_sweep_flag(command, script):
    sweeps = "--sweep", "width=1,2", "--sweep", "batch=3,5"
    typed = command("bench", script, *QUICK, *sweeps, "--save", "r.json")
    assert typed.status == 0
    assert typed.err.count("Only the last --sweep counts") == 1
    assert compile_magic.load("r.json").variants[0].accuracy.outputs[0].shape == [5, 4]


def test_a_scripts_error_is_its_own_traceback(command):
    Path("bad.py").write_text("x = 1\nx / 0\n")
    ran = command("bench", "bad.py")
    assert ran.status == 1
    assert 'bad.py", line 2' in ran.err
    assert "compile_magic" not in ran.err


def test_a_wrong_answer_fails_the_command(command):
    code = (
        "import torch\nx = torch.ones(3)\ndef off(g, _): return lambda x: (g(x)[0] + 1,)\nx.sin()"
    )
    Path("off.py").write_text(code)
    ran = command("bench", "off.py", "--backend", "off", *QUICK[2:])
    assert (ran.status, ran.out.partition(" · ")[0]) == (1, "Wrong answer")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["resnet18"], "does not say whose model it is"),
        (["tim:resnet18"], "Did you mean 'timm'?"),
        (["timm:resnet18", "--batchsize", "2"], "Did you mean '--batch-size'?"),
        (["timm:resnet18", "--batch-size", "0"], "from 1 to"),
        (["timm:resnet18", "--mode", "reduce_overhed"], "Did you mean 'reduce-overhead'?"),
        (["timm:resnet18", "--device", "tpu"], "Choose from: cpu"),
        (["timm:resnet18", "--sweep", "width=1,2"], "batch_size"),
        (["timm:resnet18", "--save", "nowhere/r.json"], "no folder"),
        (["missing.py"], "Cannot read missing.py"),
        (["missing.py", "--dtype", "bf16"], "for a named model"),
    ],
)
def test_bad_input_is_refused_with_its_cause(command, words, message):
    assert message in command("bench", *words).refusal


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_named_model_takes_its_sizes_dtype_and_device(command, tiny_bert, device):
    flags = "--dtype", "bf16", "--seq-len", "5", "--device", device, "--sweep", "batch=2,3"
    assert command("bench", tiny_bert, *QUICK, *flags, "--save", "r.json").status == 0
    report = compile_magic.load("r.json")
    output = report.variants[0].accuracy.outputs[0]
    assert (output.shape, output.dtype) == ([3, 5, 32], "bfloat16")
    assert report.environment.device.startswith(device)
    assert "random bfloat16 weights" in report.step.description


@pytest.mark.slow
def test_weights_that_cannot_be_had_are_random_and_said_to_be(command, tiny_bert):
    ran = command("bench", tiny_bert, *QUICK, "--pretrained", "--train", "--seq-len", "4")
    assert ran.status == 0
    assert "could not be fetched" in ran.out
    assert "gradients match" in ran.out


@pytest.mark.slow
def test_a_misspelt_model_gets_the_nearest_name(command):
    assert "'resnet18'" in command("bench", "torchvision:resnet_18").refusal
    assert "'resnet50'" in command("bench", "timm:resnet_50").refusal


@pytest.mark.slow
def test_the_shipped_list_names_models_that_need_no_network():
    import timm
    import torchvision

    known = {
        "hf": huggingface.KNOWN,
        "timm": timm.list_models(),
        "torchvision": torchvision.models.list_models(),
    }
    specs = read_list(SHIPPED)
    assert len(specs) >= 30
    assert [spec for spec in specs if spec.name not in known[spec.source]] == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "millions"),
    [("bert-base-uncased", 110), ("distilgpt2", 82), ("t5-small", 61), ("SmolLM2-135M", 135)],
)
def test_built_in_configurations_have_the_published_size(name, millions):
    with torch.device("meta"):
        model = huggingface.build(name, pretrained=False)
    assert round(model.num_parameters() / 1e6) == millions


@pytest.mark.slow
def test_no_weight_is_left_at_zero_for_the_check_to_pass_on():
    built = build.build(ModelSpec.parse("timm:test_resnet"), Setup(device="cpu"))
    assert all(p.any() for name, p in built.model.named_parameters() if name.endswith("weight"))


def test_help_needs_no_torch():
    ran = in_new_process("-X", "importtime", "-m", "compile_magic", "bench", "--help")
    assert "--sweep NAME=VALUES" in ran.stdout
    assert "| torch\n" not in ran.stderr
    assert " torch." not in ran.stderr


def test_install_names_an_editor_that_is_not_there(command):
    refusal = command("install", "vscode", "--editor", "no-such-editor").refusal
    assert "no-such-editor" in refusal or "has not been built" in refusal


@pytest.mark.slow
def test_doctor_says_how_to_get_a_missing_compiler():
    ran = in_new_process("-m", "compile_magic", "doctor", CXX="/nonexistent")
    assert ran.returncode == 1
    assert "To mend: C++ compiler, Compile on cpu" in ran.stdout
    assert "CXX is '/nonexistent'" in ran.stdout


@pytest.mark.slow
def test_doctor_compiles_on_each_device(command):
    ran = command("doctor")
    assert ran.status == 0, ran.out
    assert ran.out.count("the answer matches") == 1 + torch.cuda.device_count()
