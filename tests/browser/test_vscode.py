"""The packed extension in real VS Code, on a notebook that the magic has just produced."""

from __future__ import annotations

import copy
import re
from collections.abc import Iterator
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient
from playwright.sync_api import Browser, Locator, Page, expect

from compile_magic import load
from compile_magic.cli import vscode
from compile_magic.report.model import MIME_TYPE
from tests.browser import code_server
from tests.browser.code_server import Window
from tests.browser.jupyter import cell
from tests.browser.views import LAPTOP, MARKUP, code, expect_the_slowest_kernels_code, kernels, tab

pytestmark = pytest.mark.browser

LIBRARY = "def gate(h):\n    return h.tanh() * h\n"
CELLS = [
    """\
%load_ext compile_magic
import torch
from gates import gate

def mix(x, y):
    h = torch.sin(x) + torch.sin(y)
    if h.max() > 0:
        h = gate(h)
    return h

x, y = torch.rand(2, 4096)""",
    "%%compile_bench --name long --repeat 10\nout = mix(x, y)",
    "%%compile_bench --name short --repeat 10\nout = mix(x[:512], y[:512])",
]


@pytest.fixture(scope="module")
def editor(tmp_path_factory: pytest.TempPathFactory) -> Path:
    """The command of a code-server that has the extension."""
    command = code_server.private_command(tmp_path_factory.mktemp("editor"))
    assert vscode.install(str(command)).startswith("Installed")
    return command


@pytest.fixture(scope="module")
def session(editor: Path, tmp_path_factory: pytest.TempPathFactory) -> Iterator[NotebookClient]:
    """A kernel that has run the cells, and stays up for the editor to run more."""
    library = tmp_path_factory.mktemp("library")
    (library / "gates.py").write_text(LIBRARY)
    notebook = nbformat.v4.new_notebook(cells=[*map(nbformat.v4.new_code_cell, CELLS)])
    client = NotebookClient(notebook, kernel_name="python3", timeout=300)
    with client.setup_kernel(cwd=str(library)):
        for index, each in enumerate(notebook.cells):
            client.execute_cell(each, index, execution_count=index + 1)
        code_server.connect_kernel(editor, client.km.connection_file)
        yield client


@pytest.fixture(scope="module")
def address(editor: Path, session: NotebookClient) -> Iterator[str]:
    with code_server.serve(editor) as address:
        yield address


@pytest.fixture
def notebook(session: NotebookClient) -> nbformat.NotebookNode:
    return copy.deepcopy(session.nb)


@pytest.fixture
def page(browser: Browser) -> Iterator[Page]:
    # Tall enough for every output: VS Code scrolls a notebook in a way that Playwright cannot.
    with browser.new_context(viewport={"width": 1500, "height": 2400}) as context:
        yield context.new_page()


def opened(page: Page, address: str, folder: Path, notebook: nbformat.NotebookNode) -> Window:
    nbformat.write(notebook, folder / "runs.ipynb")
    window = Window(page, address, folder)
    window.open_notebook("runs.ipynb")
    return window


def report_of(notebook: nbformat.NotebookNode, index: int) -> dict:
    outputs = notebook.cells[index].outputs
    (report,) = [out.data[MIME_TYPE] for out in outputs if MIME_TYPE in out.get("data", {})]
    return report


def inline(window: Window, position: int = 0) -> Locator:
    """One of the two inline views. VS Code places them by style, in any order in the page."""
    views = window.outputs.locator(".compile-magic-inline")
    expect(views).to_have_count(2)
    expect(views.first).to_be_in_viewport()
    expect(views.last).to_be_in_viewport()
    return sorted(views.all(), key=lambda view: view.bounding_box()["y"])[position]


def panel(window: Window) -> Locator:
    return window.panel.locator(".compile-magic-panel")


def runs(window: Window, *, selected: bool | None = None) -> Locator:
    return (
        panel(window).get_by_role("listbox", name="Runs").get_by_role("option", selected=selected)
    )


def test_from_the_output_to_the_panel_a_kernel_tab_and_a_diff(
    page: Page, address: str, tmp_path: Path, notebook: nbformat.NotebookNode
) -> None:
    refused = []
    page.on("console", lambda m: "Content Security Policy" in m.text and refused.append(m.text))
    window = opened(page, address, tmp_path, notebook)
    view = inline(window)
    expect(view).to_contain_text(report_of(notebook, 1)["summary"].split(" · ")[0])

    # Each of these letters is also one of a notebook's shortcuts.
    tab(view, "Kernels").click()
    search = view.get_by_role("searchbox", name="Search kernels")
    search.click()
    search.press_sequentially("add")
    expect(kernels(view)).to_have_count(1)
    view.get_by_role("button", name="Open in panel").click()
    expect(runs(window)).to_have_count(2)
    expect(runs(window, selected=True)).to_contain_text("long")
    expect(tab(panel(window), "Kernels")).to_have_attribute("aria-selected", "true")
    expect(page.locator(".code-cell-row")).to_have_count(len(CELLS))

    kernels(panel(window)).filter(has_text="sin").click()
    expect(code(panel(window))).to_contain_text(".sin()")
    panel(window).get_by_role("button", name="Open in a tab").click()
    expect(window.active_tab).to_contain_text(re.compile(r"cpp_fused_\w*sin\w*\.cpp"))
    expect(page.locator("#status\\.editor\\.mode")).to_contain_text("C++")
    expect(page.locator(".monaco-editor.focused .view-lines")).to_contain_text(".sin()")
    page.keyboard.type("x")
    expect(page.locator(".monaco-editor-overlaymessage")).to_contain_text("read-only")

    tab(panel(window), "Diff").click()
    panel(window).get_by_role("button", name="Open in the diff editor").click()
    expect(window.active_tab).to_contain_text("Run 2: short ↔ Run 1: long")
    expect(page.locator(".monaco-diff-editor .editor.original")).to_contain_text("512")
    expect(page.locator(".monaco-diff-editor .editor.modified")).to_contain_text("4096")
    assert refused == []

    page.reload()  # with a kernel's tab in front
    expect(runs(window)).to_have_count(2, timeout=60_000)


def test_a_link_selects_its_line_in_a_file_or_a_cell_that_has_moved(
    page: Page, address: str, tmp_path: Path, notebook: nbformat.NotebookNode
) -> None:
    notebook.cells[0].source = f"# Two lines that were\n# added since the run.\n{CELLS[0]}"
    window = opened(page, address, tmp_path, notebook)
    window.run("compile-magic: Open Panel")
    view = panel(window)

    tab(view, "Compiler").click()
    view.get_by_role("button", name="In [1], line 7").first.click()
    window.expect_selected("if h.max() > 0:")

    tab(view, "Kernels").click()
    kernels(view).filter(has_text="tanh").click()
    view.get_by_role("button", name="gates.py, line 2").first.click()
    expect(window.active_tab).to_contain_text("gates.py")
    window.expect_selected("return h.tanh() * h")

    # The panel keeps its notebook while a file has the focus.
    view.get_by_role("button", name="Go to cell").click()
    kernels(view).filter(has_text="sin").click()
    view.get_by_role("button", name="In [1], line 6").first.click()
    window.expect_selected("h = torch.sin(x) + torch.sin(y)")
    page.keyboard.type("h = x")
    expect(page.locator(".monaco-editor.focused")).not_to_contain_text("torch.sin")
    view.get_by_role("button", name="In [1], line 6").first.click()
    expect(page.locator(".notification-list-item-message")).to_contain_text("has changed since")


def test_the_panel_follows_the_cell_the_notebook_and_the_theme(
    page: Page, address: str, tmp_path: Path, notebook: nbformat.NotebookNode
) -> None:
    nbformat.write(
        nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell()]), tmp_path / "empty.ipynb"
    )
    window = opened(page, address, tmp_path, notebook)
    window.open_notebook("empty.ipynb")
    window.run("compile-magic: Open Panel")
    expect(panel(window)).to_contain_text("%load_ext compile_magic")

    page.get_by_role("tab", name="runs.ipynb").click()
    expect(runs(window, selected=True)).to_contain_text("short")
    expect(page.locator(".sidebar .composite.title")).to_contain_text("runs.ipynb")
    page.locator(".code-cell-row .view-lines", has_text="long").click()
    expect(runs(window, selected=True)).to_contain_text("long")
    window.run("Notebook: Clear Cell Outputs")
    expect(runs(window)).to_have_count(1)
    expect(runs(window)).to_contain_text("short")

    for theme, scheme, text in [
        ("Light High Contrast", "light", "rgb(41, 41, 41)"),
        ("Dark High Contrast", "dark", "rgb(255, 255, 255)"),
    ]:
        window.run("Preferences: Color Theme")
        window.pick(theme)
        for frame in (window.panel, window.outputs):
            expect(frame.locator(".viewer")).to_have_css("color", text)
            expect(frame.locator(".viewer")).to_have_css("color-scheme", scheme)


def test_show_kernels_opens_the_panel_when_it_is_run(
    page: Page, address: str, tmp_path: Path, notebook: nbformat.NotebookNode
) -> None:
    notebook.cells.append(nbformat.v4.new_code_cell("%show_kernels long"))
    window = opened(page, address, tmp_path, notebook)
    window.run("Run the Last Cell in the Kernel")
    expect(runs(window)).to_have_count(3)
    expect(runs(window, selected=True)).to_contain_text("long (kernels)")
    expect(kernels(panel(window))).to_have_count(2)


def test_on_a_laptop_the_panel_opens_on_the_slowest_kernels_code(
    page: Page, address: str, tmp_path: Path
) -> None:
    report = load(Path(__file__).parents[1] / "reports/v1-gpu-bert.json")
    page.set_viewport_size(LAPTOP)
    notebook = nbformat.v4.new_notebook(cells=[cell("model(x)", report.to_dict())])
    window = opened(page, address, tmp_path, notebook)
    window.run("compile-magic: Open Panel")
    expect_the_slowest_kernels_code(panel(window), report)
    expect(panel(window).get_by_role("button", name="Edit in a cell")).to_have_count(0)


def test_the_interactive_window_has_the_view_and_the_panel(
    page: Page, address: str, tmp_path: Path
) -> None:
    window = Window(page, address, tmp_path)
    window.run("Show Kernels in an Interactive Window")
    expect(runs(window)).to_have_text([re.compile(r"short \(kernels\)")])
    view = window.outputs.locator(".compile-magic-inline")
    kernels(view).filter(has_text="tanh").click()
    view.get_by_role("button", name="Open in panel").click()
    expect(kernels(panel(window), selected=True)).to_contain_text("tanh")


def test_a_rerun_keeps_the_earlier_run_and_its_kernel_is_edited_in_a_cell(
    page: Page, address: str, tmp_path: Path, notebook: nbformat.NotebookNode
) -> None:
    del notebook.cells[1]
    window = opened(page, address, tmp_path, notebook)
    window.run("Run the Last Cell in the Kernel")
    window.run("compile-magic: Open Panel")
    expect(runs(window)).to_contain_text([re.compile("Run 2.*earlier"), "Run 3"], timeout=120_000)
    tab(panel(window), "Diff").click()
    expect(panel(window).get_by_role("combobox", name="Compare with")).to_contain_text("Run 2")

    tab(window.outputs.locator(".compile-magic-inline"), "Kernels").click()
    window.outputs.get_by_role("button", name="Edit in a cell").click()
    lab = page.locator(".code-cell-row .view-lines", has_text="try_kernel")
    expect(lab).to_contain_text(re.compile(r"--replaces\scpp_fused"), timeout=60_000)
    # As Python, the whole line would be one comment.
    expect(lab.locator("span > span", has_text=re.compile(r"^#include$")).first).to_be_attached()


def test_a_bad_report_is_explained_and_cannot_steer_the_editor(
    page: Page, address: str, tmp_path: Path, notebook: nbformat.NotebookNode
) -> None:
    link = "[Mend it](command:workbench.action.files.newUntitledFile)"
    (tmp_path / "notes.txt").write_text("Not Python.")
    report = report_of(notebook, 1)
    report["summary"] = MARKUP
    report["files"]["gates.py"]["path"] = str(tmp_path / "notes.txt")
    for kernel in report["variants"][0]["kernels"]:
        kernel["name"] = f"../../{kernel['name']}.ipynb"
        for origin in kernel["origins"]:
            origin["code"] = link
    report_of(notebook, 2)["schema_version"] = 2
    window = opened(page, address, tmp_path, notebook)
    expect(inline(window, 1)).to_contain_text("newer version")
    expect(inline(window, 0)).to_contain_text(MARKUP)

    inline(window, 0).get_by_role("button", name="Open in panel").click()
    view = panel(window)
    expect(view).to_contain_text(MARKUP)
    for frame in (window.panel, window.outputs):
        expect(frame.locator(".planted")).to_have_count(0)

    tab(view, "Kernels").click()
    kernels(view).filter(has_text="tanh").click()
    view.get_by_role("button", name="gates.py, line 2").first.click()
    notice = page.locator(".notification-list-item-message", has_text="not on this machine")
    expect(notice).to_be_visible()
    expect(notice.locator("a")).to_have_count(0)
    view.get_by_role("button", name="Open in a tab").click()
    expect(window.active_tab).to_contain_text(".cpp")

    view.get_by_role("button", name="Download the code").click()
    name = page.locator(".quick-input-box input")
    expect(name).to_have_value(re.compile(rf"^{re.escape(str(tmp_path))}/[^/]+\.cpp$"))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["notes.txt", "runs.ipynb"]


def test_the_viewer_works_in_restricted_mode(
    page: Page, editor: Path, tmp_path: Path, notebook: nbformat.NotebookNode
) -> None:
    with code_server.serve(editor, restricted=True) as address:
        window = opened(page, address, tmp_path, notebook)
        expect(page.locator(".statusbar")).to_contain_text("Restricted Mode")
        inline(window).get_by_role("button", name="Open in panel").click()
        expect(runs(window)).to_have_count(2)


def test_without_the_extension_the_static_html_shows(
    page: Page, tmp_path_factory: pytest.TempPathFactory, notebook: nbformat.NotebookNode
) -> None:
    bare = code_server.private_command(tmp_path_factory.mktemp("bare"))
    with code_server.serve(bare) as address:
        window = opened(page, address, tmp_path_factory.mktemp("folder"), notebook)
        view = window.outputs.locator(".compile-magic-static", has_text="long ·")
        expect(view).to_contain_text(report_of(notebook, 1)["summary"])
        expect(view.locator("img").first).to_have_js_property("naturalWidth", 400)


def test_one_button_puts_the_code_in_a_new_cell(page: Page, address: str, tmp_path: Path) -> None:
    report = load(Path(__file__).parents[1] / "reports/v1-gpu-bert.json").to_dict()
    report["variants"][0].update(snippet="pasted_once = 1")
    window = opened(page, address, tmp_path, nbformat.v4.new_notebook(cells=[cell("x", report)]))
    window.outputs.get_by_role("button", name="New cell").click()
    expect(page.locator(".code-cell-row .view-lines", has_text="pasted_once")).to_have_count(1)
