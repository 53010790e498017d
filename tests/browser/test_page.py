"""The viewer, through the standalone page and its strict content security policy."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import pytest
from playwright.sync_api import Locator, Page, expect

from compile_magic.report import files, model, units
from compile_magic.report.diff import diff_reports, match_kernels
from compile_magic.report.packing import packed
from tests.browser.views import MARKUP, code, expect_only_text, kernels, open_generated_kernel, tab
from tests.report import samples

pytestmark = pytest.mark.browser

ROOT = Path(__file__).parents[2]
STORED = sorted((ROOT / "tests/reports").glob("*.json"))
Show = Callable[..., Locator]


@pytest.fixture
def show(page: Page, tmp_path: Path) -> Iterator[Show]:
    """Open a report's page; ``data`` replaces its JSON. Any error or request fails the test."""
    faults: list[str] = []
    page.on("pageerror", lambda error: faults.append(error.message))
    page.on("console", lambda message: faults.append(message.text))
    page.on("request", lambda r: r.is_navigation_request() or faults.append(r.url))
    path = tmp_path / "report.html"

    def open_page(report: model.Report, data: str | None = None) -> Locator:
        report.save(path)
        if data is not None:
            pattern = r'(?<=type="application/json">)[^<]*'
            path.write_text(re.sub(pattern, lambda _: data, path.read_text("utf-8")), "utf-8")
        page.goto(path.as_uri())
        return page.locator("#viewer")

    yield open_page
    assert faults == []


def two_lines() -> model.Report:
    head = model.Origin(file="In [3]", line=6, code="return self.head(h)", module="model.head")
    text = f"{samples.LINE.code}\n# no kernel here\n{head.code}"
    listed = [
        samples.kernel(),
        replace(samples.LIBRARY_CALL, origins=[head]),
        samples.kernel(
            name="triton_red_fused_sum_1", ops=["aten.sum"], origins=[head], time_s=1e-6
        ),
    ]
    return samples.report(
        variants=[samples.variant(kernels=listed)],
        files={"In [3]": model.SourceFile(excerpts=[model.Excerpt(first_line=4, text=text)])},
    )


def test_summary_gives_the_answer_and_its_costs(show: Show) -> None:
    view = show(samples.everything())
    expect(view.locator(".page-title")).to_contain_text("baselinemodel · training · Sample GPU")
    expect(view.get_by_role("heading", level=2)).to_have_text("1.42× faster (1.39–1.45)")
    for text in ("TF32 is off.", "19.1 s", "5,300 calls", "2.4e-7", "The machine was busy."):
        expect(view).to_contain_text(text)
    expect(view.get_by_role("rowheader")).to_have_text(
        ["eager", "reduce-overhead", "default", "sloppy", "tvm"]
    )
    expect(view.get_by_role("img", name="Speed-up against batch").locator("circle")).to_have_count(
        6
    )
    expect(view.get_by_role("table", name="Sweep")).to_contain_text("Out of memory.")
    expect(view.locator(".sweep .failed")).to_contain_text("Failed at batch=512")
    expect(view.get_by_role("table", name="Training step")).to_contain_text("7.26 ms5.10 ms1.42×")
    expect(view.get_by_role("table", name="Ranks")).to_contain_text("cuda:1")
    trials = view.get_by_role("table", name="Trials")
    expect(trials).to_contain_text("winner1.47×")
    expect(trials).not_to_contain_text("7.77")

    view.get_by_role("button", name="tvm").click()
    expect(view.get_by_role("alert")).to_contain_text("pip install apache-tvm")


@pytest.mark.parametrize("status", ["mismatch", "failed", "not_compiled"])
def test_an_invalid_variant_never_looks_like_a_speed_up(show: Show, status: str) -> None:
    claimed = replace(samples.MISMATCH, status=status, speedup=3.0, verdict="faster", fault=None)
    view = show(samples.report(variants=[claimed]))
    for name in ("Summary", "Time"):
        tab(view, name).click()
        expect(view).not_to_contain_text(re.compile(r"\d×|Pays back|torch\.compile\("))
        expect(view.locator(".good")).to_have_count(0)
    expect(view).to_contain_text("no speed-up")


def test_a_gain_that_was_not_checked_is_not_green(show: Show) -> None:
    unchecked = samples.variant(accuracy=model.Accuracy(passed=None, reason="It draws lots."))
    view = show(samples.report(variants=[unchecked]))
    expect(view.get_by_role("table", name="Time per step")).to_contain_text("not checked")
    expect(view.locator(".headline .good, .timing .good")).to_have_count(0)


def test_a_search_with_no_winner_offers_no_code(show: Show) -> None:
    view = show(samples.report(summary="Stay eager", tuning=replace(samples.TUNING, winner=None)))
    expect(view.get_by_role("table", name="Trials")).to_be_visible()
    expect(view).not_to_contain_text("torch.compile(")
    expect(view.locator(".headline .good")).to_have_count(0)


def test_kernels_are_searched_filtered_and_sorted(show: Show) -> None:
    view = show(two_lines())
    tab(view, "Kernels").click()
    expect(kernels(view)).to_contain_text(["mm", "add_sin_0", "sum_1"])
    view.get_by_role("combobox", name="Sort").select_option(label="By launch")
    expect(kernels(view)).to_contain_text(["add_sin_0", "mm", "sum_1"])
    for name, left in (("Library", 1), ("Generated", 2), ("Backward", 1), ("Forward", 2)):
        view.get_by_role("button", name=name, exact=True).click()
        expect(kernels(view)).to_have_count(left)
        view.get_by_role("button", name=name, exact=True).click()
    view.get_by_role("searchbox").fill("HEAD sum")
    expect(kernels(view)).to_have_text([re.compile("sum_1")])
    view.get_by_role("searchbox").fill("nothing like it")
    expect(view).to_contain_text("No kernel matches.")


def test_source_and_kernels_lead_to_each_other(show: Show) -> None:
    view = show(two_lines())
    tab(view, "Kernels").click()
    kernels(view).filter(has_text="add_sin_0").click()
    lit = view.locator(".source-line.lit")
    expect(lit).to_contain_text("x.sin() + y.sin()")
    kernels(view).filter(has_text="sum_1").click()
    expect(lit).to_contain_text("self.head(h)")

    view.get_by_role("option", name="x.sin()").click()
    expect(kernels(view)).to_have_text([re.compile("add_sin_0")])
    view.page.keyboard.press("ArrowDown")  # Over the comment, to the next line with kernels.
    expect(kernels(view)).to_contain_text(["mm", "sum_1"])
    view.page.keyboard.press("Escape")
    expect(kernels(view)).to_have_count(3)

    tab(view, "Time").click()
    expect(view.get_by_role("table", name="Time by line")).to_contain_text("4.90 ms2.10 ms2.33×")
    view.get_by_role("button", name="model.head").click()
    expect(view.get_by_role("status")).to_have_text("2 of 3 kernels")


def test_code_is_folded_found_copied_and_downloaded(show: Show, page: Page) -> None:
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    view = show(samples.report())
    open_generated_kernel(view)
    expect(code(view)).not_to_contain_text("import triton")
    view.get_by_text("3 lines of boilerplate").click()
    expect(code(view)).to_contain_text("import triton")

    for wrapping in ("break-spaces", "pre"):
        view.get_by_role("button", name="Wrap long lines").click()
        expect(code(view)).to_have_css("white-space", wrapping)

    view.get_by_role("button", name="Find in the code").click()
    page.keyboard.type("tmp0")
    expect(view.locator(".cm-searchMatch")).to_have_count(2)

    view.get_by_role("button", name="Copy the code").click()
    expect(view).to_contain_text("Copied")
    assert page.evaluate("navigator.clipboard.readText()") == samples.TRITON
    with page.expect_download() as download:
        view.get_by_role("button", name="Download the code").click()
    assert download.value.suggested_filename == "triton_poi_fused_add_sin_0.py"
    assert download.value.path().read_text() == samples.TRITON
    with page.expect_download() as download:
        view.get_by_role("button", name="Download the report").click()
    assert files.from_dict(json.loads(download.value.path().read_bytes())) == samples.report()


def test_fusion_stages_and_what_stopped_the_compiler(show: Show) -> None:
    view = show(samples.report())
    open_generated_kernel(view)
    view.get_by_text("3 kernels became 1.").click()
    for text in ("sin ×2, add", "in 7 passes", "in 3 passes", "2.40 TB/s, 80%", "26 registers"):
        expect(view.locator(".properties")).to_contain_text(text)
    view.get_by_role("combobox", name="Stage").select_option(label="PTX")
    expect(code(view)).to_contain_text(".visible .entry sines(")

    tab(view, "Compiler").click()
    expect(view.get_by_role("list", name="Graph breaks")).to_contain_text("In [2], line 7")
    expect(view.get_by_role("list", name="Recompiles")).to_contain_text("len(seen) == 1")
    view.get_by_role("combobox", name="Stage").select_option(label="Wrapper")
    expect(code(view)).to_contain_text("def call(args):")


def test_a_wrapper_opens_at_its_calls_and_absent_stages_are_named(show: Show) -> None:
    wrapper = f"import os\nimport math\n\n{samples.SOURCES['wrapper']}"
    report = samples.report(sources=samples.SOURCES | {"wrapper": wrapper})
    view = show(report)
    tab(view, "Compiler").click()
    view.get_by_role("combobox", name="Stage").select_option(label="Wrapper")
    expect(code(view)).to_contain_text("3 lines of boilerplatedef call(args):")
    expect(view).to_contain_text("%show_kernels 3 --stage post_grad")


def test_where_it_is_wide_the_source_fills_its_pane(show: Show) -> None:
    view = show(two_lines())
    tab(view, "Kernels").click()
    source = view.get_by_role("listbox", name="Source lines").bounding_box()
    kernel = view.locator(".kernel-pane").bounding_box()
    assert source["x"] + source["width"] <= kernel["x"]
    assert source["y"] + source["height"] == pytest.approx(kernel["y"] + kernel["height"], abs=2)


def test_keyboard_reaches_the_last_of_many_kernels(show: Show, page: Page) -> None:
    view = show(samples.with_kernels(2000, lines=1))
    tab(view, "Summary").focus()
    page.keyboard.press("ArrowRight")
    view.get_by_role("listbox", name="Kernels").press("End")
    expect(kernels(view, selected=True)).to_be_in_viewport()
    expect(code(view)).to_contain_text("# kernel 0")
    page.keyboard.press("ArrowUp")
    expect(code(view)).to_contain_text("# kernel 1")
    assert kernels(view).count() < 50


def test_diff_pairs_kernels_as_python_does(show: Show) -> None:
    def listed(*specs: str) -> list[model.Kernel]:
        rows = [spec.split() for spec in specs]
        return [
            samples.kernel(name=name, phase=phase, fingerprint=ops, code_hash=text, time_s=time_s)
            for name, phase, ops, text, time in rows
            for time_s in [float(time)]
        ]

    old = listed(
        "a forward sin 1 9.996e-4",
        "b forward sin 2 4e-7",
        "c forward sin 3 1234",
        "d backward mm 1 9.996",
    )
    new = listed("e forward sin 9 0.09996", "f forward sin 1 1e-6", "g forward mm 1 0.5")
    order = ["changed", "added", "gone", "same"]
    expected = [
        re.compile(rf"^{(c.after or c.before).name}{c.change}.*{times}$")
        for c in sorted(match_kernels(old, new), key=lambda c: order.index(c.change))
        for sides in [[units.seconds(k.time_s) if k else "–" for k in (c.before, c.after)]]
        for times in [" → ".join(sides).replace(" ", r"\s")]
    ]
    before, after = samples.variant(label="old", kernels=old), samples.variant(kernels=new)
    made_in_python = diff_reports(
        samples.report(variants=[before]), samples.report(variants=[after])
    )
    for report in (samples.report(variants=[after, before]), made_in_python):
        view = show(report)
        tab(view, "Diff").click()
        expect(view.get_by_role("listbox").get_by_role("option")).to_have_text(expected)


def test_markup_stays_text(show: Show, page: Page) -> None:
    expect_only_text(show(samples.with_suffix(MARKUP)))
    assert MARKUP in page.title()


def test_unreadable_data_gets_a_message(show: Show) -> None:
    good = samples.report().to_dict()
    small = {"name": "k", "language": "cpp", "phase": "forward"}
    crowded = good["variants"][0] | {"kernels": [small] * (files.MAX_KERNELS + 1)}
    for data, message in (
        (json.dumps(good)[:100], "cut short"),
        ("[]", "not a compile-magic report"),
        (json.dumps(good | {"schema_version": 7}), "newer version (7)"),
        (json.dumps(good | {"eager": {"median_s": "fast"}}), "damaged: eager.median_s"),
        (json.dumps(good | {"variants": [crowded]}), f"{files.MAX_KERNELS:,} kernels"),
        (json.dumps(good | {"id": "x" * files.MAX_BYTES}), f"{files.MAX_BYTES // 10**6} MB"),
    ):
        expect(show(samples.report(), data).get_by_role("alert")).to_contain_text(message)


def test_a_report_with_only_its_required_fields_opens(show: Show) -> None:
    kernel = {"name": "k", "language": "cpp", "phase": "forward", "source_id": "constructor"}
    data = {
        "schema_version": 1,
        "id": "least",
        "kind": "kernels",
        "environment": {"torch": "2.11", "device": "cpu", "device_name": "CPU", "threads": 1},
        "variants": [{"label": "a", "backend": "b", "status": "ok", "kernels": [kernel]}],
    }
    view = show(samples.report(), json.dumps(data))
    expect(view).to_contain_text("The report does not hold this code.")


@pytest.mark.parametrize("path", STORED, ids=lambda path: path.stem)
def test_real_reports_open_on_every_tab(show: Show, path: Path) -> None:
    report = files.load(path)
    view = show(report)
    expect(view).to_contain_text(report.summary.split(" · ")[0].replace("`", ""))
    for each in view.get_by_role("tab").all():
        each.click()
        expect(view).not_to_contain_text("could not be drawn")
    if report.variants and report.variants[0].kernels:
        open_generated_kernel(view)
        expect(code(view)).not_to_be_empty()


@pytest.mark.parametrize(
    ("scheme", "width"), [("light", 300), ("dark", 300), ("light", 1400), ("dark", 1400)]
)
def test_it_fits_and_passes_axe(show: Show, page: Page, scheme: str, width: int) -> None:
    page.emulate_media(color_scheme=scheme)
    page.set_viewport_size({"width": width, "height": 2000})
    for report, tabs in ((samples.everything(), 5), (samples.tuned(), 1), (samples.edited(), 1)):
        view = show(report)
        page.evaluate((ROOT / "node_modules/axe-core/axe.min.js").read_text("utf-8") + ";0")
        for each in view.get_by_role("tab").all()[:tabs]:
            each.click()
            for part in (view.get_by_role("tabpanel"), page.locator("html")):
                assert part.evaluate("(part) => part.scrollWidth <= part.clientWidth")
            results = page.evaluate("axe.run({runOnly: ['wcag2a', 'wcag2aa'], preload: false})")
            faults = [(v["id"], n["html"]) for v in results["violations"] for n in v["nodes"]]
            assert faults == []


def test_a_located_fault_is_lit_in_its_source_with_the_way_round(show: Show) -> None:
    viewer = show(replace(two_lines(), variants=[samples.MISMATCH]))
    place = viewer.get_by_role("group", name="The place of the fault")
    expect(place.locator(".lit")).to_contain_text(samples.LINE.code)
    expect(place).to_contain_text("# no kernel here")
    expect(viewer.get_by_role("group", name="The way round")).to_contain_text("options=")


def test_the_cell_as_typed_can_be_the_baseline(show: Show) -> None:
    typed = model.AsTyped(median_s=0.004, samples_s=[0.004], accuracy=model.Accuracy(passed=False))
    rows = show(samples.report(as_typed=typed, baseline="as_typed")).get_by_role("row")
    expect(rows.filter(has_text="baseline")).to_contain_text(["as typed"])
    expect(rows.filter(has_text="as typed")).to_contain_text("wrong answer")


def test_the_timeline_shows_gaps_opens_a_kernel_and_is_saved(show: Show, page: Page) -> None:
    report = samples.tuned()
    view = show(report)
    tab(view, "Time").click()
    eager, compiled = view.get_by_role("slider").all()
    assert eager.bounding_box()["y"] < compiled.bounding_box()["y"]
    expect(view.get_by_role("group", name="Timeline")).to_contain_text("12 launches · busy 31%")

    with page.expect_download() as download:
        view.get_by_role("button", name="Save for Perfetto").click()
    events = json.loads(download.value.path().read_bytes())["traceEvents"]
    for pid, line in enumerate((report.eager.timeline, report.variants[0].timeline), 1):
        own = [(e["name"], e["ts"], e["dur"]) for e in events if (e["ph"], e["pid"]) == ("X", pid)]
        names = [line.names[index] for index in line.name_indexes]
        assert own == list(zip(names, line.starts_us, line.durations_us, strict=True))

    def at(time_us: float) -> dict[str, float]:
        return {"x": compiled.bounding_box()["width"] * time_us / 1340, "y": 10}

    compiled.click(position=at(65))  # A gap
    expect(compiled).to_be_visible()
    compiled.hover(position=at(100))
    expect(view).to_contain_text("55.0 µs, after a gap of 30.0 µs")
    compiled.click(position=at(100))
    expect(code(view)).to_contain_text("extern_kernels.mm(buf0")


def test_a_tuned_answer_has_its_ladder_its_error_and_its_export(show: Show) -> None:
    view = show(samples.tuned())
    rungs = view.get_by_role("table", name="The way to the winner").get_by_role("row")
    costs = "error 0.12% · peak 85.0 MB · compiled in 6.50 s"
    expect(rungs).to_contain_text(["eager", "+ compile", f"+ float16{costs}1.29×1.42×"])
    expect(view).to_contain_text("Holds for x of shape [64, 64].")
    expect(view.get_by_role("group", name="The export")).to_contain_text("aoti_load_package")
    expect(view).to_contain_text("within the limit")
    expect(view).not_to_contain_text("match")


def test_an_edited_kernel_is_shown_against_the_original(show: Show) -> None:
    view = show(samples.edited())
    expect(view.get_by_role("rowheader")).to_have_text(["original", "wider"])
    expect(view.locator(".cm-changedLine")).to_contain_text("tmp1 + tmp0")
    table = view.get_by_role("table", name="The original and the edit")
    expect(table).to_contain_text("Registers2640Spills02")


def test_another_implementation_is_no_fault_and_its_kernel_is_the_users(show: Show) -> None:
    view = show(samples.versus())
    expect(view.locator(".headline h2.good")).to_contain_text("2.02× faster")
    expect(view.locator(".bad")).to_have_count(0)
    tab(view, "Kernels").click()
    expect(kernels(view)).to_contain_text("Your Triton")
    view.get_by_role("combobox", name="Configuration").select_option(label="reduce-overhead")
    expect(kernels(view)).to_contain_text("Metal")
    expect(code(view).locator(".token-keyword").first).to_have_text("return")


def test_a_packed_report_opens_whole(show: Show, page: Page) -> None:
    view = show(samples.report(), json.dumps(packed(samples.tuned().to_dict(), 0)))
    with page.expect_download() as download:
        view.get_by_role("button", name="Download the report").click()
    assert json.loads(download.value.path().read_bytes()) == samples.tuned().to_dict()
