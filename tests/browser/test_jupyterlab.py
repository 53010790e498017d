"""The inline view and the side panel, in real JupyterLab."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path

import pytest
from playwright.sync_api import Locator, Page, expect

from compile_magic import load
from tests.browser.jupyter import EXTENSION, Lab, Server, cell
from tests.browser.views import (
    LAPTOP,
    MARKUP,
    code,
    expect_only_text,
    expect_the_slowest_kernels_code,
    kernels,
    tab,
)
from tests.report import samples

pytestmark = pytest.mark.browser

SETUP = """\
%load_ext compile_magic
import torch

def mix(x, w):
    h = torch.sin(x) + 1
    h = h @ w
    return torch.tanh(h)

x, w = torch.randn(64, 64), torch.randn(64, 64)"""


@pytest.fixture
def lab(page: Page, server: Server) -> Iterator[Lab]:
    errors: list[str] = []
    page.on("pageerror", lambda error: errors.append(error.stack or ""))
    yield Lab(page, server)
    assert [stack for stack in errors if EXTENSION in stack] == []


def run(name: str, number: int, **changes: object) -> dict[str, object]:
    return samples.report(id=name, name=name, number=number, **changes).to_dict()


def chosen_run(view: Locator) -> Locator:
    return view.get_by_role("listbox", name="Runs").get_by_role("option", selected=True)


def test_from_running_a_cell_to_reopening_with_no_kernel(lab: Lab) -> None:
    bench = cell("%%compile_bench --repeat 5 --name mixer\nmix(x, w)")
    cells = cell(SETUP), bench, cell("%show_kernels")
    lab.open(lab.server.write("live.ipynb", *cells, kernel=True), kernel=True)
    lab.run_cell(0)
    lab.run_cell(1)
    inline = lab.outputs.first
    expect(inline.get_by_role("table", name="Time per step")).to_contain_text("eager")
    expect(inline.get_by_role("group", name="The code to paste")).to_contain_text("torch.compile")
    expect(lab.panel).to_be_hidden()

    lab.run_cell(2)
    expect(lab.runs).to_have_count(2)
    expect(chosen_run(lab.panel)).to_contain_text("(kernels)")
    lab.panel.get_by_role("searchbox").fill("tanh")
    kernels(lab.panel).filter(has_text="fused_tanh").click()
    expect(code(lab.panel)).to_contain_text("tanh")
    expect(lab.panel.locator(".source-line.lit").filter(has_text="torch.tanh(h)")).to_be_visible()

    lab.activate_cell(0)
    lab.run("notebook:replace-selection", text="# This moves every line down.\n")
    lab.activate_cell(2)
    lab.panel.get_by_role("button", name="In [1], line 7").first.click()
    expect(lab.cells.first).to_have_class(re.compile("jp-mod-active"))
    lab.page.wait_for_function("getSelection().toString() === '    return torch.tanh(h)'")
    lab.page.keyboard.type("    return h")
    lab.panel.get_by_role("button", name="In [1], line 7").first.click()
    expect(lab.page.get_by_text("That line has changed since the run").first).to_be_visible()

    lab.run("docmanager:save")
    lab.run("notebook:shutdown-kernel")
    reopened = Lab(lab.page, lab.server)
    reopened.open("live.ipynb")
    expect(reopened.outputs.first).to_contain_text("Summary")
    expect(reopened.panel).to_be_hidden()
    reopened.run("compile-magic:open-panel")
    expect(reopened.runs).to_have_count(2)
    expect(code(reopened.panel)).to_be_visible()
    expect(reopened.panel.get_by_role("button", name="Edit in a cell")).to_have_count(0)


def test_a_mended_cell_is_compared_with_its_last_run_and_a_kernel_is_edited(lab: Lab) -> None:
    broken = "def f(x):\n    h = x.sin()\n    return h.cos() if h.sum() > -1e9 else h\nf(x)"
    source = f"%%compile_bench --repeat 5\n{broken}"
    lab.open(lab.server.write("mend.ipynb", cell(SETUP), cell(source), kernel=True), kernel=True)
    lab.run_cell(0)
    lab.run_cell(1)
    lab.outputs.first.get_by_role("button", name="In [2], line 4").first.click()
    lab.page.wait_for_function("getSelection().toString().includes('h.sum() > -1e9')")
    lab.page.keyboard.insert_text("    return h.cos()")
    lab.run_cell(1)

    lab.run("compile-magic:open-panel")
    expect(lab.runs).to_contain_text([re.compile("Run 1.*earlier"), "Run 2"])
    tab(lab.panel, "Diff").click()
    expect(lab.panel).to_contain_text("Graph breaks 1 → 0")

    with lab.saving_layout('"current":"compile-magic-panel"'):
        lab.run("docmanager:save")
    lab.reload()  # The kernel lives on, and so does its run.
    edit = lab.panel.get_by_role("button", name="Edit in a cell")
    edit.dblclick()
    expect(lab.cells.nth(2)).to_contain_text(re.compile(r"%%try_kernel \S+ --replaces cpp_fused"))
    expect(lab.cells).to_have_count(3)

    lab.page.evaluate("jupyterapp.shell.currentWidget.sessionContext.restartKernel()")
    expect(edit).to_have_count(0)
    lab.run("notebook:shutdown-kernel")


def test_a_report_that_a_gpu_made_opens_with_no_kernel(lab: Lab) -> None:
    report = load(Path(__file__).parents[1] / "reports/v1-gpu-bert.json")
    lab.page.set_viewport_size(LAPTOP)
    lab.open(lab.server.write("gpu.ipynb", cell("", report.to_dict())))
    expect(lab.outputs.first).to_contain_text(report.environment.device_name)
    lab.outputs.first.get_by_role("button", name="Open in panel").click()
    expect_the_slowest_kernels_code(lab.panel, report)
    lab.panel.get_by_role("searchbox").fill("gelu")
    kernels(lab.panel).filter(has_text="Triton").first.click()
    expect(code(lab.panel)).to_contain_text(re.compile(r"of boilerplatedef triton_\w+gelu"))
    expect(lab.panel.locator(".source-line.lit").first).to_be_visible()
    tab(lab.panel, "Compiler").click()
    expect(lab.panel).to_contain_text(report.variants[0].cuda_graphs.reason)


def test_panel_follows_cells_and_notebooks(lab: Lab) -> None:
    lab.run("compile-magic:open-panel")
    expect(lab.panel).to_contain_text("%load_ext compile_magic")

    cells = [cell(name, run(name, n), count=n) for n, name in enumerate(("ant", "bee", "cat"), 1)]
    lab.open(lab.server.write("three.ipynb", *cells))
    expect(lab.runs).to_contain_text(["Run 1: ant", "Run 2: bee", "Run 3: cat"])
    lab.activate_cell(1)
    expect(chosen_run(lab.panel)).to_contain_text("bee")

    lab.runs.last.click()
    lab.panel.get_by_role("button", name="Go to cell").click()
    expect(lab.cells.last).to_have_class(re.compile("jp-mod-active"))

    lab.open(lab.server.write("other.ipynb", cell("", run("dog", 1))))
    expect(lab.runs).to_contain_text(["dog"])
    expect(lab.runs).to_have_count(1)
    lab.open("three.ipynb")
    expect(chosen_run(lab.panel)).to_contain_text("cat")

    lab.run("notebook:clear-cell-output")
    expect(lab.runs).to_have_count(2)
    lab.activate_cell(0)
    lab.run("notebook:delete-cell")
    expect(lab.runs).to_have_text([re.compile("bee")])
    lab.run("notebook:clear-all-cell-outputs")
    expect(lab.panel).to_contain_text("No runs in this notebook yet")


def test_open_in_panel_keeps_the_place_and_runs_compare(lab: Lab) -> None:
    kernels_after = [
        samples.kernel(name="triton_poi_fused_add_sin_7", code_hash="b2", source_id="cosines"),
        samples.kernel(name="triton_red_fused_sum_1", fingerprint="sum"),
    ]
    sources = samples.SOURCES | {"cosines": samples.TRITON.replace("tmp0 + tmp1", "tmp1 + tmp0")}
    after = run("after", 2, variants=[samples.variant(kernels=kernels_after)], sources=sources)
    lab.open(lab.server.write("two.ipynb", cell("", after), cell("", run("before", 1))))
    inline = lab.outputs.first
    tab(inline, "Kernels").click()
    kernels(inline).filter(has_text="sum_1").click()
    inline.get_by_role("button", name="Open in panel").click()
    expect(chosen_run(lab.panel)).to_contain_text("after")
    expect(kernels(lab.panel, selected=True)).to_contain_text("sum_1")

    tab(lab.panel, "Diff").click()
    changes = lab.panel.get_by_role("listbox", name="Changes").get_by_role("option")
    expect(changes).to_contain_text(["add_sin_7changed", "sum_1added", "mmgone"])
    expect(lab.panel.locator(".cm-deletedChunk")).to_contain_text("tmp0 + tmp1")
    expect(lab.panel.locator(".cm-changedLine")).to_contain_text("tmp1 + tmp0")


def test_keys_typed_in_a_view_do_not_edit_the_notebook(lab: Lab) -> None:
    lab.open(lab.server.write("keys.ipynb", cell("first", run("ant", 1)), cell("second")))
    inline = lab.outputs.first
    tab(inline, "Kernels").click()
    inline.get_by_role("searchbox").click()
    lab.page.keyboard.type("add")  # To JupyterLab: insert a cell, then delete one.
    expect(inline.get_by_role("searchbox")).to_have_value("add")
    inline.get_by_role("searchbox").clear()
    kernels(inline).first.click()
    lab.page.keyboard.press("ArrowDown")
    expect(kernels(inline, selected=True)).to_contain_text("add_sin_0")
    expect(lab.cells).to_have_count(2)
    expect(lab.cells.first).to_have_class(re.compile("jp-mod-active"))

    # The palette closes at once if JupyterLab, which is still starting, moves the focus.
    with lab.running("apputils:activate-command-palette"):
        lab.page.keyboard.press("ControlOrMeta+Shift+C")


def test_panel_is_restored_at_the_side_and_in_the_main_area(lab: Lab) -> None:
    for name, number in (("ant", 1), ("bee", 2)):
        path = lab.server.write(f"{name}.ipynb", cell("", run(name, number)), kernel=True)
        lab.open(path, kernel=True)
    lab.open("ant.ipynb", kernel=True)
    with lab.saving_layout('"current":"compile-magic-panel"'):
        lab.run("compile-magic:open-panel")
    lab.reload()
    expect(lab.runs).to_contain_text(["ant"])
    expect(lab.panel.locator(".compile-magic-title")).to_contain_text("ant.ipynb")

    main = lab.page.locator("#jp-main-dock-panel .compile-magic-runs")
    with lab.saving_layout('"current":"compile-magic:tab"'):
        lab.panel.get_by_role("button", name="Main Area").click()
    expect(lab.panel).to_be_hidden()
    lab.reload()
    expect(chosen_run(main)).to_contain_text("ant")


def test_bad_reports_say_why_and_the_others_still_show(lab: Lab) -> None:
    good = run("good", 1)
    marked_up = samples.with_suffix(MARKUP).to_dict()
    bad = [good | {"schema_version": 2}, good | {"variants": [{"label": 3}]}, {"hello": 1}]
    lab.open(lab.server.write("bad.ipynb", cell("", *bad, good, marked_up)))
    messages = ["newer version", "damaged: variants.0", "not a compile-magic report"]
    expect(lab.outputs).to_contain_text([*messages, "1.42× faster", MARKUP])
    expect_only_text(lab.outputs.last)

    lab.run("compile-magic:open-panel")
    expect(lab.runs).to_contain_text([*messages, "good", MARKUP])
    expect_only_text(lab.panel)
    lab.runs.first.click()
    expect(lab.panel.get_by_role("alert")).to_contain_text("Upgrade compile-magic")


def test_viewer_loads_only_when_needed_and_follows_the_theme(lab: Lab) -> None:
    lab.open(lab.server.write("plain.ipynb", cell("1 + 1")))
    assert 0 < lab.fetched_bytes() < 30_000

    lab.run("compile-magic:open-panel")
    viewer = lab.panel.locator(".viewer")
    expect(viewer).to_have_css("background-color", "rgb(255, 255, 255)")
    assert lab.fetched_bytes() > 30_000
    try:
        lab.run("apputils:change-theme", theme="JupyterLab Dark")
        expect(viewer).to_have_css("color-scheme", "dark")
        expect(viewer).to_have_css("background-color", "rgb(17, 17, 17)")
    finally:
        lab.run("apputils:change-theme", theme="JupyterLab Light")


def test_jupyter_notebook_has_the_view_and_the_panel(page: Page, server: Server) -> None:
    name = server.write("classic.ipynb", cell("", run("ant", 1)), kernel=True)
    page.goto(f"{server.url}notebooks/{name}?token={server.token}")
    page.get_by_role("button", name="Open in panel").click()
    expect(chosen_run(page.locator("#compile-magic-panel"))).to_contain_text("ant")


def test_one_button_puts_the_code_and_its_step_in_new_cells(lab: Lab) -> None:
    report = load(Path(__file__).parents[1] / "reports/v1-gpu-bert.json").to_dict()
    report["variants"][0].update(snippet="once = 1", step="again = once")
    lab.open(lab.server.write("paste.ipynb", cell("model(x)", report), cell("later = 3")))
    lab.outputs.first.get_by_role("button", name="New cell").click()
    expect(lab.cells).to_contain_text(["model(x)", "once = 1", "again = once", "later = 3"])


def test_on_a_laptop_shift_enter_leaves_the_verdict_in_view(lab: Lab) -> None:
    lab.page.set_viewport_size(LAPTOP)
    bench = cell("%%compile_bench --repeat 5\nmix(x, w)")
    edit = cell("%%try_kernel mine --replaces cpp_fused_0\nint n = 0; // a comment")
    lab.open(lab.server.write("tall.ipynb", cell(SETUP), bench, edit, kernel=True), kernel=True)
    lab.run_cell(0)
    lab.activate_cell(1)
    lab.run("notebook:run-cell-and-select-next")
    expect(lab.outputs.first.get_by_role("button", name="Open in panel")).to_be_in_viewport()
    cell_types = "[...jupyterapp.shell.currentWidget.model.cells].map((each) => each.mimeType)"
    assert ["c++" in kind for kind in lab.page.evaluate(cell_types)] == [False, False, True]
