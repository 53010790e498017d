"""Each example notebook runs in a real kernel, on the GPU where there is one."""

import json
from pathlib import Path

import nbclient
import nbformat
import pytest

from compile_magic.report.files import from_dict
from compile_magic.report.model import MIME_TYPE

pytestmark = pytest.mark.slow
EXAMPLES = Path(__file__).parent.parent / "examples"
ON_THEIR_OWN = ("sine", "resnet", "bert", "resnext", "locate", "kernel_lab_gpu")


def executed(notebook):
    nbclient.NotebookClient(notebook, timeout=1200, kernel_name="python3").execute()
    return [output for cell in notebook.cells for output in cell.get("outputs", [])]


def reports_of(name):
    outputs = executed(nbformat.read(EXAMPLES / f"{name}.ipynb", as_version=4))
    shown = [output for output in outputs if MIME_TYPE in output.get("data", {})]
    reports = [from_dict(output.data[MIME_TYPE]) for output in shown]
    assert reports
    for report in reports:
        assert report.variants[0].status in ("ok", "partial")
        assert report.variants[0].accuracy.passed
        assert report.variants[0].speedup > 0
        assert "could not be had" not in json.dumps(report.to_dict())
        assert "ipykernel_" not in json.dumps(report.to_dict())
    return reports, [len(json.dumps(output, indent=1)) for output in shown]


def generated(report):
    kernels = [kernel for kernel in report.variants[0].kernels if kernel.language != "extern"]
    assert sum(bool(kernel.origins) for kernel in kernels) >= 0.95 * len(kernels) > 0
    return kernels


def test_sine():
    (_, kernels), _ = reports_of("sine")
    (kernel,) = generated(kernels)
    assert kernel.fusion.eager_ops == ["sin", "sin", "add"]
    assert (kernel.origins[0].file, kernel.origins[0].line) == ("In [2]", 4)


@pytest.mark.long
def test_resnets_fuse_batch_norm_and_relu():
    for report in reports_of("resnet")[0]:
        fused = [" ".join(kernel.ops) for kernel in generated(report)]
        assert any("batch_norm" in ops and "relu" in ops for ops in fused)


@pytest.mark.long
def test_bert_adds_under_300_kb_a_report():
    reports, sizes = reports_of("bert")
    files = {origin.file for kernel in generated(reports[0]) for origin in kernel.origins}
    assert "transformers/models/bert/modeling_bert.py" in files
    assert max(sizes) < 300_000


def test_locate_ends_with_a_right_model():
    outputs = executed(nbformat.read(EXAMPLES / "locate.ipynb", as_version=4))
    located, after = (
        from_dict(o.data[MIME_TYPE]) for o in outputs if MIME_TYPE in o.get("data", {})
    )
    fault = located.variants[0].fault
    if fault is None and not located.environment.torch.startswith("2.14"):
        pytest.skip("this torch compiles it right")
    assert [origin.code for origin in fault.origins] == [
        "self.frames[1:] = self.frames[:-1].clone()"
    ]
    assert (bool(fault.reproducer), after.as_typed.accuracy.passed) == (True, True)


@pytest.mark.gpu
def test_an_edited_triton_kernel_is_right_alone_and_in_the_model():
    (_, tried, used), _ = reports_of("kernel_lab_gpu")
    assert "tanh.approx" in json.dumps(tried.to_dict())
    assert [variant.accuracy.passed for variant in used.variants] == [True, True]


@pytest.mark.long
def test_resnext():
    assert generated(reports_of("resnext")[0][0])


@pytest.mark.long
@pytest.mark.parametrize(
    "name", sorted(path.stem for path in EXAMPLES.glob("*.ipynb") if path.stem not in ON_THEIR_OWN)
)
def test_other_examples(name):
    assert generated(reports_of(name)[0][0])


def test_a_long_compile_shows_its_phase_and_then_clears_the_line():
    cells = [
        "%load_ext compile_magic\nimport time, torch",
        "def slow(graph, inputs):\n    time.sleep(3)\n    return graph",
        "%%compile_bench --backend slow --repeat 3\nprint('once')\ntorch.ones(3).sin();",
    ]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    seen = []

    class Watching(nbclient.NotebookClient):
        def process_message(self, message, cell, index):
            seen.append((index, message["content"].get("data", {}).get("text/plain", "")))
            return super().process_message(message, cell, index)

    Watching(notebook, timeout=300, kernel_name="python3").execute()
    assert any(
        index == 2 and text.startswith("Compiling with slow: the backend… ") for index, text in seen
    )
    printed, progress, report = notebook.cells[2].outputs
    assert (printed.text, progress.data) == ("once\n", {"text/plain": ""})
    assert MIME_TYPE in report.data
