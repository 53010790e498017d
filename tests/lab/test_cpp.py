"""The whole loop on real C++ kernels. The tests share one shell, and mostly one worker."""

import os
from pathlib import Path
from unittest.mock import patch

import pytest
import torch

from compile_magic.report.files import load
from tests.lab.cells import generated, opened, replacing, tried
from tests.shell import fresh_shell

pytestmark = pytest.mark.slow

SETUP = """
def f(x, bias):
    return x * 2.5 + bias
x, bias = torch.rand(65536), torch.zeros(65536)

class Table(nn.Module):
    def __init__(self):
        super().__init__()
        self.rows = nn.Embedding(50, 32)
        self.register_buffer("calls", torch.zeros(32))
    def forward(self, ids):
        self.calls.add_(1)
        return self.rows(ids).softmax(-1).square().sum()
table, ids = Table(), torch.randint(1, 50, (64,))
"""
QUICK = "--repeat 3"
LOOP = "for (long i = 0; i < 65536; i++) out[i] = x[i] * 2.5f + bias[i];"


def kernel(body, above=""):
    return (
        f"#include <torch/csrc/inductor/cpp_prefix.h>\n{above}\n"
        f'extern "C" void kernel(const float* x, const float* bias, float* out) {{\n{body}\n}}\n'
    )


@pytest.fixture(scope="module")
def lab():
    with fresh_shell() as shell:
        shell.run(SETUP)
        shell.run_of_f = shell.bench("f(x, bias)", f"{QUICK} --name small").report
        (shell.kernel,) = (kernel.name for kernel in generated(shell.run_of_f))
        yield shell


def attempt(lab, body, above="", name="mine", flags="--repeat 12"):
    return tried(lab, name, lab.kernel, kernel(body, above), f"--run small {flags}")


def assert_is_caught(report, words):
    variant = report.variants[0]
    assert (variant.status, variant.speedup, variant.accuracy.passed) == ("mismatch", None, False)
    assert words in variant.accuracy.reason
    assert words in str(report)


def assert_is_refused(lab, words):
    lab["ran"] = []
    assert words in lab.refusal("ran.append(1)\nf(x, bias)", "--use mine")
    assert lab["ran"] == []


def test_the_offered_cell_runs_as_it_is(lab, tmp_path):
    names, before = lab.names, lab["x"].clone()
    head, _, body = opened(lab, lab.kernel).partition("\n")
    assert head == f"%%try_kernel edit --replaces {lab.kernel}"
    assert body == lab.run_of_f.sources[generated(lab.run_of_f)[0].source_id]

    report = lab.run(f"{head} --save {tmp_path}/edit.json\n{body}").report
    variant, (change,) = report.variants[0], report.diff.changes
    assert (report.baseline, variant.status, change.change) == ("original", "ok", "same")
    assert [(o.name, o.passed, o.max_abs_error) for o in variant.accuracy.outputs] == [
        ("out_ptr0", True, 0)
    ]
    assert "the model's arguments, random inputs" in variant.accuracy.reason
    assert variant.speedup == pytest.approx(report.eager.median_s / variant.median_s)
    assert change.after.bandwidth_bytes_per_s == pytest.approx(3 * 4 * 65536 / variant.median_s)
    assert load(tmp_path / "edit.json").id == report.id
    assert (lab.names, torch.equal(lab["x"], before)) == (names, True)
    assert "No run '2'" in lab.attempt("%show_kernels 2").usage_error


def test_the_cell_that_holds_only_the_magic_is_replaced(lab):
    with patch.object(lab.ipython, "set_next_input") as offer:
        lab.run(f"%edit_kernel {lab.kernel} 1")
        lab.run("kept = 1\n%edit_kernel mul small")
    assert [call.kwargs["replace"] for call in offer.call_args_list] == [True, False]
    assert offer.call_args_list[0].args == offer.call_args_list[1].args


def test_it_gets_the_models_arguments_and_a_planted_sleep_is_slower(lab):
    body = f'printf("%.9g", x[7]); usleep(2000); {LOOP}'
    report = attempt(lab, body, "#include <unistd.h>")
    variant = report.variants[0]
    assert (variant.verdict, variant.accuracy.passed) == ("slower", True)
    assert variant.median_s > 0.002
    assert f"printed: {lab['x'][7].item():.9g}" in variant.notes[0].text
    assert "the original's speed" in report.summary


def test_a_syntax_error_points_at_the_cells_line(lab):
    variant = attempt(lab, f"{LOOP}\nnonsense;").variants[0]
    assert (variant.status, variant.accuracy) == ("failed", None)
    assert variant.error.startswith("Line 6 of the cell: ")
    assert variant.error.endswith("\nnonsense;")
    assert_is_refused(lab, "does not build")
    assert "a brace is not closed" in attempt(lab, "{").variants[0].error


def test_a_kernel_that_does_nothing(lab):
    assert_is_caught(attempt(lab, ""), "leaves unchanged 65,536 of the 65,536 values")


def test_a_kernel_that_is_right_only_for_the_models_input(lab):
    assert_is_caught(attempt(lab, LOOP.replace(" + bias[i]", "")), "On random inputs")


def test_a_kernel_that_reuses_the_originals_output_gains_nothing(lab):
    body = f"if (std::abs(out[0] - (x[0] * 2.5f + bias[0])) < 1e-3) return; usleep(2000); {LOOP}"
    variant = attempt(lab, body, "#include <unistd.h>").variants[0]
    assert min(variant.samples_s) > 0.002


def test_a_kernel_that_stops_working_once_it_is_checked(lab):
    report = attempt(lab, f"static int calls = 0; if (++calls > 8) return; {LOOP}")
    assert_is_caught(report, "once it had been timed")


def test_a_kernel_that_changes_its_input(lab):
    report = attempt(lab, f"{LOOP} const_cast<float*>(x)[9] = -1;")
    assert_is_caught(report, "It changes `in_ptr0`")
    assert_is_refused(lab, "It changes `in_ptr0`")


def test_a_kernel_that_writes_past_the_end(lab):
    assert_is_caught(attempt(lab, LOOP.replace("65536", "65537")), "past the end of `out_ptr0`")
    assert_is_refused(lab, "past the end")


def test_an_edit_in_the_model_reaches_its_own_variant_alone(lab):
    """The edit is wrong, so that its traces can be seen."""
    marker = f"// edited in process {os.getpid()}"
    assert attempt(lab, f"{LOOP} out[0] += 1; {marker}").variants[0].status == "mismatch"
    lab.run("own = torch.compile(f)\nown(x, bias);")
    report = lab.bench("f(x, bias)", f"{QUICK} --use mine").report

    plain, edited = report.variants
    assert [(v.label, v.status) for v in report.variants] == [
        ("inductor", "ok"),
        ("inductor, with mine", "mismatch"),
    ]
    assert marker not in report.sources[plain.kernels[0].source_id]
    assert marker in report.sources[edited.kernels[0].source_id]
    assert edited.kernels[0].origins == plain.kernels[0].origins != []
    lab.run("torch.testing.assert_close(own(x, bias), f(x, bias))")
    lab.run("torch.testing.assert_close(torch.compile(f, fullgraph=True)(x, bias), f(x, bias))")
    cache = Path(os.environ["TORCHINDUCTOR_CACHE_DIR"])
    sources = [path for kind in ("cpp", "py") for path in cache.glob(f"??/*.{kind}")]
    assert sources
    assert not any(marker.encode() in path.read_bytes() for path in sources)


def test_the_kept_function_has_the_edit_and_the_users_own_has_not(lab):
    attempt(lab, f"{LOOP} if (x[0] == 1234) out[0] = -1;")
    lab.bench("f(x, bias)", f"{QUICK} --use mine --keep fast --name kept")
    lab.run("x2 = x.clone(); x2[0] = 1234")
    assert lab.run("fast(x2, bias)[0].item()").value == -1
    assert lab.run("torch.compile(f)(x2, bias)[0].item()").value == 3085
    for call, is_edited in (("fast(x2, bias)", True), ("torch.compile(f)(x2, bias)", False)):
        shown = lab.run(f"%%show_kernels\n{call}").report
        assert ("1234" in shown.sources[generated(shown)[0].source_id]) == is_edited
    assert "1234" in opened(lab, f"{lab.kernel} kept") + opened(lab, f"{lab.kernel}:2 kept")

    assert lab.run("with torch.no_grad():\n    y = fast(x2, bias)\ny[0].item()").value == -1
    recompiled = lab.run("%show_kernels").report
    assert "1234" in recompiled.sources[generated(recompiled)[0].source_id]


def test_an_edit_that_no_longer_fits_fails_with_the_reason(lab):
    attempt(lab, LOOP, flags=QUICK)
    lab.run("half, other = x[:4096].clone(), bias[:4096].clone()")
    plain, edited = lab.bench("f(half, other)", f"{QUICK} --use mine").report.variants
    assert (plain.status, edited.status, edited.speedup) == ("ok", "failed", None)
    assert "Its code has changed" in edited.error
    assert "4096" in edited.error
    assert opened(lab, f"{lab.kernel} small").partition("\n")[0].endswith("--run 1")
    again = tried(lab, "mine", lab.kernel, kernel(LOOP.replace("65536", "4096")), QUICK)
    assert "add `--run 1`" in again.variants[0].notes[0].text


def test_a_kernel_that_crashes(lab):
    variant = attempt(lab, "*(volatile float*) 8 = 1;").variants[0]
    assert variant.status == "failed"
    assert "Segmentation fault" in variant.error
    assert_is_refused(lab, "It crashed")


def test_indexes_reductions_and_buffers_changed_in_place_forward_and_backward(lab):
    step = "table(ids).backward()"
    kernels = generated(lab.bench(step, QUICK).report)
    assert {kernel.phase for kernel in kernels} == {"forward", "backward"}
    first, last = (opened(lab, k.name).partition("\n")[2] for k in (kernels[0], kernels[-1]))

    unused_index = replacing(
        first, "auto tmp0 = in_ptr0[static_cast<int64_t>(x0)];", "long tmp0 = 0;"
    )
    assert_is_caught(tried(lab, "mine", kernels[0].name, unused_index), "the model's arguments")
    for name, each, body in (("ahead", kernels[0], first), ("back", kernels[-1], last)):
        assert tried(lab, name, each.name, f"{body}// {name}\n").variants[0].accuracy.passed

    report = lab.bench(step, f"{QUICK} --use ahead --use back").report
    (edited,) = (v for v in report.variants if v.label == "inductor, with ahead, with back")
    shown = "".join(report.sources[k.source_id] for k in edited.kernels if k.source_id)
    assert (edited.status, "// ahead" in shown, "// back" in shown) == ("ok", True, True)


def test_a_kernel_that_works_on_another_thread(lab):
    body = f"std::thread([=] {{ usleep(3000); {LOOP} }}).detach();"
    variant = attempt(lab, body, "#include <thread>\n#include <unistd.h>").variants[0]
    assert (variant.status, variant.speedup) == ("mismatch", None)
    assert_is_refused(lab, "not safe")


def test_a_kernel_of_the_users_own_compile_is_tried_on_random_inputs(lab):
    lab.run("torch.compile(lambda z: z.mul_(3).cos())(x[:100].clone());")
    if lab.run("%show_kernels").variant.kernels[0].shapes is None:
        assert "run it under %%compile_bench" in lab.attempt("%edit_kernel cos").usage_error
        pytest.skip("this torch's wrappers do not give their shapes")
    variant = lab.run(opened(lab, "cos")).variant
    assert variant.accuracy.passed
    assert len(variant.accuracy.outputs) == 2
    assert "the floats are random" in variant.notes[0].text


def test_a_kernel_that_never_ends(lab):
    variant = attempt(lab, "for (;;) *(volatile float*) out = 1;", flags="--timeout 0.5").variants[
        0
    ]
    assert variant.status == "failed"
    assert "--timeout" in variant.error


@pytest.mark.parametrize(
    ("cell", "words"),
    [
        ("%edit_kernel", "takes a kernel's name"),
        ("%edit_kernel cpp_fused_add_mull_0 small", "Did you mean 'cpp_fused_add_mul_0'?"),
        ("%edit_kernel mul 99", "No run '99'"),
        ("%%try_kernel mine\n1", "--replaces KERNEL"),
        ("%%try_kernel a.b --replaces mul\n1", "cannot name an edit"),
        ("%%try_kernel mine --replace mul\n1", "Did you mean '--replaces'?"),
        ("%%try_kernel mine --replaces mul --save /nowhere/r.json\n1", "/nowhere"),
        ("%%compile_bench --use nosuch\nf(x, bias)", "No edit 'nosuch'"),
    ],
)
def test_bad_input(lab, cell, words):
    assert words in lab.attempt(cell).usage_error


def test_a_saved_report_cannot_be_edited(lab, tmp_path):
    lab.run_of_f.save(tmp_path / "run.json")
    said = lab.attempt(f"%edit_kernel {lab.kernel} {tmp_path}/run.json").usage_error
    assert "run its cell again" in said
