"""What the text and the static HTML both promise."""

import html
import re
from collections.abc import Callable
from dataclasses import replace

import nbformat
import pytest

from compile_magic.render.bundle import mime_bundle
from compile_magic.render.html import render_html
from compile_magic.render.text import render_text
from compile_magic.report.diff import diff_reports
from compile_magic.report.files import from_dict
from compile_magic.report.model import MIME_TYPE, Accuracy, Report, SweepPoint, SweepResult
from tests.report import samples

View = Callable[[Report], str]


def html_words(report: Report) -> str:
    markup = re.sub(r"</?(span|samp|b)\b[^>]*>", "", render_html(report))
    return " ".join(html.unescape(re.sub("<[^>]+>", " ", markup)).split())


def text_words(report: Report) -> str:
    return " ".join(render_text(report, code=True).replace("`", "").split())


@pytest.fixture(params=[html_words, text_words])
def view(request: pytest.FixtureRequest) -> View:
    return request.param


def test_the_eager_backend_is_told_from_the_baseline(view: View) -> None:
    assert "not compiled" not in view(samples.report())
    debug = replace(samples.report(), variants=[replace(samples.variant(), label="eager")])
    assert "not compiled" in view(debug)


def test_the_answer_comes_before_the_detail(view: View) -> None:
    shown = view(samples.report())
    assert shown.startswith(samples.variant().summary)
    order = ["TF32 is off", "The machine was busy", "eager", "torch.compile(model", "Kernels"]
    assert sorted(order, key=shown.index) == order


def test_every_part_of_a_report_is_shown(view: View) -> None:
    shown = view(samples.everything())
    expected = [
        "1.12× slower (1.08–1.15)",
        "pip install apache-tvm",
        "No module named 'tvm'",
        "out.logits float32[64, 8] matches 2.4e-07 3.3e-08",
        "In [2], line 7: An if depends on a tensor's value. if h.sum() > 0: Use torch.where.",
        "record: len(seen) == 1",
        "In kernels 8.47 ms 5.95 ms",
        "Backward 7.26 ms 5.10 ms",
        "Tokens a second 1,652.9 2,352.9",
        "Peak memory 121 MB 85.0 MB",
        "Rank 1 (cuda:1) 12.1 ms 8.50 ms",
        "In [3], line 4 h = x.sin() + y.sin() 4.90 ms 2.10 ms 2.33×",
        "model.head 3.70 ms 3.80 ms 0.97×",
        "3 kernels, 7 passes",
        "2.40 TB/s; this device reaches 3.00 TB/s",
        "XBLOCK=256 · 26 registers · 0 spills",
        "sm90_xmma_gemm_f32",
        "tl.store(out_ptr0 + xindex, tmp0 + tmp1, xmask)",
        ".visible .entry",
        "def call(args):",
        "from the cache · 2 graphs · pays back after 5,300 calls · CUDA graphs used",
        "32.8 kB in 9.00 µs",
        "Code generation 15.9 s",
        "Compiling pays from batch=8.",
        "64 default 64.0 ms 35.6 ms 1.80×",
        "Out of memory.",
        "84.0 s of 120 s · interrupted",
        "max-autotune not run No time was left.",
        "A cache served the compile.",
    ]
    assert [text for text in expected if text not in shown] == []
    assert "import triton" not in shown


@pytest.mark.parametrize("status", ["mismatch", "not_compiled", "failed"])
def test_a_variant_that_is_wrong_or_did_not_run_is_no_speed_up(view: View, status: str) -> None:
    variant = samples.variant(status=status, summary="No result")  # Its figures are left in.
    point = SweepPoint(value=1, results=[SweepResult(label="a", status=status, speedup=3.0)])
    report = samples.report(
        variants=[variant],
        sweep=replace(samples.SWEEP, points=[point]),
        tuning=replace(samples.TUNING, trials=samples.TUNING.trials[:1]),
    )
    shown = view(report)
    assert re.findall(r"\d×|faster|pays back|torch\.compile\(", shown) == []
    assert ("wrong answer" in shown) == ("8.50 ms" in shown) == (status == "mismatch")


def test_a_ranked_speed_up_that_was_not_checked_says_so(view: View) -> None:
    unchecked = samples.variant(accuracy=Accuracy(passed=None))
    shown = view(samples.report(variants=[samples.SLOWER, unchecked]))
    assert "1.42× faster (1.39–1.45) · not checked" in shown


def test_no_code_is_offered_when_the_tuner_says_stay_eager(view: View) -> None:
    shown = view(samples.report(tuning=replace(samples.TUNING, winner=None)))
    assert "stay eager" in shown
    assert "torch.compile(" not in shown


def test_a_kernel_report_leads_with_its_kernels(view: View) -> None:
    shown = view(samples.report(kind="kernels"))
    assert shown.index("tl.store") < shown.index("TF32") < shown.index("torch.compile(model")


def test_a_list_is_only_the_table(view: View) -> None:
    variant = samples.variant(kernels=[samples.kernel(source_id=None, stages=[])], stages=[])
    shown = view(samples.report(kind="kernels", variants=[variant], sources={}))
    assert shown.endswith("1 triton_poi_fused_add_sin_0 Triton sin, add 2 2.10 ms 24.7%")


def test_a_variant_without_kernels_shows_its_graph(view: View) -> None:
    variant = samples.variant(kernels=[], launch_order=[])
    shown = view(samples.report(kind="kernels", variants=[variant], eager=None))
    assert shown.count("return x.sin() + y.sin()") == 1


def test_a_diff_shows_the_lines_that_changed(view: View) -> None:
    variant = samples.variant(kernels=[samples.kernel(name="k9", code_hash="new")])
    sources = samples.SOURCES | {"sines": samples.TRITON.replace("tmp0 + tmp1", "tmp0 * tmp1")}
    shown = view(
        diff_reports(samples.report(), samples.report(variants=[variant], sources=sources))
    )
    assert "changed k9 was triton_poi_fused_add_sin_0" in shown
    assert "- tl.store(out_ptr0 + xindex, tmp0 + tmp1, xmask) + tl.store(" in shown
    assert "gone extern_kernels.mm" in shown


def test_a_part_that_fails_is_a_small_error_and_the_rest_shows(view: View) -> None:
    shown = view(samples.report(sources={"call": ""}))
    assert "Could not show the kernels: KeyError: 'sines'" in shown
    assert "out.logits" in shown


def test_a_chart_that_cannot_be_drawn_leaves_the_rest(view: View) -> None:
    shown = view(samples.report(variants=[samples.variant(median_s=float("inf"))]))
    assert "Could not show a part of the report" in shown
    assert "out.logits" in shown


def test_a_large_run_keeps_its_slowest_kernels_and_says_what_it_left_out(view: View) -> None:
    shown = view(samples.with_kernels(1000, kind="kernels"))
    listed = set(re.findall(r"triton_poi_fused_(\d+)", shown))
    assert "999" in listed
    assert f"{1000 - len(listed)} more kernels left out" in shown
    assert re.search(r"\d+ more lines left out", shown)
    assert re.search(r"The code of \d+ kernels is left out", shown)


@pytest.mark.parametrize(
    "report",
    [
        samples.with_kernels(1000, kind="kernels"),
        samples.with_kernels(1, lines=20_000, kind="kernels"),
        samples.report(variants=[samples.variant(label=str(i)) for i in range(200)]),
        samples.report(variants=[replace(samples.FAILED, summary="<" * 10**6, error="&" * 10**6)]),
    ],
    ids=["many kernels", "a long kernel", "many variants", "long sentences"],
)
def test_the_static_views_add_at_most_90_kb_to_a_notebook(report: Report) -> None:
    bundle = mime_bundle(report)
    assert from_dict(bundle.pop(MIME_TYPE)) == report
    for mime_type, limit in [("text/plain", 20_500), ("text/html", 60_500)]:
        output = nbformat.v4.new_output("display_data", {mime_type: bundle[mime_type]})
        cell = nbformat.v4.new_code_cell(outputs=[output])
        assert len(nbformat.writes(nbformat.v4.new_notebook(cells=[cell])).encode()) < limit
        assert "too large to show" not in bundle[mime_type]
