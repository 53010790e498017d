import os
import sys
from pathlib import Path

import pytest

from compile_magic.explain.findings import Facts, findings
from compile_magic.explain.kernels import category_of, merged_name
from compile_magic.explain.places import Places
from compile_magic.report.model import (
    CudaGraphs,
    Kernel,
    LineTime,
    Origin,
    TimeSplit,
    Timing,
    TrainingSplit,
    Variant,
)

LINE = Origin(file="In [2]", line=7, code="h = self.embed(ids)")
COMPILED = {"origins": [LINE], "source_id": "its code"}


def texts(speedup=1.0, facts=None, **fields):
    verdict = "faster" if speedup > 1 else "slower" if speedup < 1 else "no_difference"
    variant = Variant(
        label="inductor",
        backend="inductor",
        status="ok",
        median_s=1 / speedup,
        speedup=speedup,
        verdict=verdict,
        **fields,
    )
    facts = {"on_gpu": True, **(facts or {})}
    found = findings(Facts(eager=Timing(median_s=1.0), variant=variant, **facts))
    assert all(finding.suggestion for finding in found)
    return [f"{finding.text} {finding.suggestion}" for finding in found]


def test_an_idle_gpu_suggests_cuda_graphs():
    (text,) = texts(split=TimeSplit(kernel_s=0.2, other_s=0.8, launches=90))
    assert "only 20%" in text
    assert "--mode reduce-overhead" in text


def test_matrix_products_limit_the_gain_unless_it_was_beaten():
    (text,) = texts(1.05, {"products_s": 0.9})
    assert "1.11× at best" in text
    assert texts(1.5, {"products_s": 0.9}) == []


def test_a_loss_names_its_line_and_kernel():
    kernel = Kernel(name="k_7", language="triton", phase="backward", time_s=0.3, **COMPILED)
    line = LineTime(origin=LINE, eager_s=0.05, compiled_s=0.3)
    (text,) = texts(0.8, kernels=[kernel], by_line=[line])
    assert "In [2], line 7" in text
    assert "`k_7` (backward)" in text


def test_a_line_that_stays_eager_is_not_said_to_be_slower_compiled():
    op = Kernel(name="aten.norm", language="extern", phase="forward", origins=[LINE], time_s=0.3)
    line = LineTime(origin=LINE, eager_s=0.05, compiled_s=0.3)
    assert texts(0.8, kernels=[op], by_line=[line]) == []


@pytest.mark.parametrize(
    ("training", "options", "advice"),
    [
        (False, {}, "--tune"),
        (True, {}, "max-autotune"),
        (False, {"freezing": True}, "max-autotune"),
    ],
)
def test_a_slower_convolution_on_a_cpu_suggests_freezing_where_it_can(training, options, advice):
    kernel = Kernel(
        name="conv", language="extern", phase="forward", category="convolution", **COMPILED
    )
    line = LineTime(origin=LINE, eager_s=0.05, compiled_s=0.3)
    facts = {"on_gpu": False, "training": training}
    (text,) = texts(0.8, facts, kernels=[kernel], by_line=[line], options=options)
    assert advice in text


def test_attention_that_lost_its_fused_kernel_is_told_apart():
    product = Kernel(
        name="bmm",
        language="extern",
        phase="forward",
        category="matmul",
        shapes="f32[2, 512, 512]",
        **COMPILED,
    )
    line = LineTime(origin=LINE, eager_s=0.05, compiled_s=0.3)
    facts = {"fused_attention": {("In [2]", 7): "flash_attention"}}
    (text,) = texts(0.8, facts, kernels=[product], by_line=[line])
    assert all(part in text for part in ("flash_attention", "f32[2, 512, 512]", "attention_mask"))


@pytest.mark.parametrize(
    ("copy_s", "kernel_s", "named"),
    [(0.5, 0.9, True), (0.05, 0.1, True), (0.05, 0.9, False), (2e-5, 3e-5, False)],
)
def test_copied_inputs_are_named_when_they_weigh_on_the_step_or_its_kernels(
    copy_s, kernel_s, named
):
    graphs = CudaGraphs(used=True, reason=None, copy_s=copy_s, copied_bytes=2**29)
    found = texts(0.8, cuda_graphs=graphs, split=TimeSplit(kernel_s=kernel_s, launches=3))
    assert any("CUDA graphs copy 537 MB" in text for text in found) == named


def test_a_disturbed_profile_explains_nothing():
    assert texts(1.05, {"products_s": 0.9}, split=TimeSplit(kernel_s=3.0, launches=9)) == []


def test_there_are_at_most_three_findings():
    product = Kernel(name="mm", language="extern", phase="forward", category="matmul", time_s=0.5)
    found = texts(
        facts={"products_s": 0.6, "tf32_off": True},
        kernels=[product],
        split=TimeSplit(kernel_s=0.5, other_s=0.5, launches=90),
        training=TrainingSplit(forward_s=0.2, backward_s=0.3, optimizer_s=0.5),
    )
    assert [text.split(",")[0].split(":")[0] for text in found] == [
        "The step is launch-bound",
        "The optimizer is not compiled",
        "TF32 is off",
    ]


@pytest.mark.parametrize(
    ("names", "merged"),
    [
        (["m.layer.0.fc", "m.layer.1.fc", None], "m.layer.*.fc"),
        (["m.a.fc", "m.a.b.fc"], "m.a.*"),
        (["m", "m"], "m"),
        ([None], None),
    ],
)
def test_repeated_modules_share_a_name(names, merged):
    assert merged_name(names) == merged


@pytest.mark.parametrize(
    ("name", "category"),
    [
        ("extern_kernels.addmm", "matmul"),
        ("mkl._mkl_linear", "matmul"),
        ("convolution_backward", "convolution"),
        ("aten._scaled_dot_product_flash_attention", "attention"),
        ("convert_element_type", "other"),
        ("upsample_bilinear2d", "other"),
        ("lgamma", "other"),
        ("cummax", "reduction"),
    ],
)
def test_categories(name, category):
    assert category_of(name) == category


def test_a_file_is_named_without_the_users_folders(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(sys, "path", [str(tmp_path / "project")])
    file = tmp_path / "project" / "nets" / "mine.py"
    file.parent.mkdir(parents=True)
    file.write_text(f"\n  weights = load('{Path.home()}/w.pt')\n")
    places = Places()
    origin = places.origin((str(file), 2))
    assert (origin.file, origin.code) == ("nets/mine.py", "weights = load('~/w.pt')")
    assert places.files()["nets/mine.py"].path == os.path.join("~", "project", "nets", "mine.py")
    assert places.cleaned("at /a/b/site-packages/timm/x.py:3") == "at timm/x.py:3"
