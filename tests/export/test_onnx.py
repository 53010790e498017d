"""--export PATH.onnx: a file that ONNX Runtime answers rightly with, or the cause."""

import subprocess
import sys

import pytest
import torch

from tests.export.test_export import CALL, FLAGS, MODEL

pytest.importorskip("onnxruntime")
pytestmark = pytest.mark.slow


def test_the_lines_give_the_models_answer_or_a_clear_error(shell, device, tmp_path):
    shell["path"] = str(file := tmp_path / "net's.onnx")
    shell.run(MODEL)
    export = shell.bench(CALL, f"--backend eager --dynamic {FLAGS} $path").report.export
    assert (export.kind, export.written, export.error) == ("onnx", True, None)
    assert export.accuracy.passed
    assert export.first_answer_s > export.median_s > 0
    assert list(tmp_path.iterdir()) == [file]
    assert b"self.branches" not in file.read_bytes()
    shell.run(f"{export.snippet}\nwide = torch.randn(5, 8, device=device)[:, ::2]")
    shell.run("got, want = exported(wide, scale=2), net(wide, scale=2)")
    torch.testing.assert_close(shell["got"], tuple(shell["want"]))
    for other in ("x, scale=3", "x.double(), scale=2", "x[None], scale=2", "x[:, :3], scale=2"):
        assert "was not made for" in str(shell.attempt(f"exported({other})").error)

    use = "import numpy, sys\nprint(exported(numpy.ones((2, 4), 'f'), scale=2)[0].shape)"
    code = f"{export.snippet}\n{use}\nprint('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "(2, 8)\nFalse\n"


def test_what_onnx_cannot_hold_leaves_the_older_file(shell, device, tmp_path):
    (file := tmp_path / "net.onnx").write_text("older")
    shell.run(MODEL + "    net.branches = True")
    export = shell.bench(CALL, f"--backend eager {FLAGS} {file}").report.export
    assert export.origin.code.startswith("if self.branches")
    training = "net(x, scale=2).total.backward()"
    assert (
        "forward pass"
        in shell.bench(training, f"--backend eager {FLAGS} {file}").report.export.error
    )
    assert file.read_text() == "older"
