"""The HTML of an output, in the hosts that have no extension."""

from __future__ import annotations

import html
import re
import sys
import types

import nbformat
import pytest
from nbconvert import HTMLExporter
from playwright.sync_api import Locator, Page, expect

from compile_magic.render.bundle import mime_bundle
from compile_magic.render.html import render_html
from compile_magic.report.model import Report
from tests.browser.jupyter import Lab, Server
from tests.browser.views import MARKUP, code, open_generated_kernel
from tests.report import samples

pytestmark = pytest.mark.browser


def static_output(report: Report) -> nbformat.NotebookNode:
    output = nbformat.v4.new_output("display_data", {"text/html": render_html(report)})
    return nbformat.v4.new_code_cell(outputs=[output])


def test_it_survives_an_untrusted_notebook_in_both_themes(page: Page, server: Server) -> None:
    report = samples.report(notes=[samples.m.Note(text="From $a to $b.", level="warning")])
    lab = Lab(page, server)
    lab.open(server.write("static.ipynb", static_output(report)))
    expect(page.locator(".compile-magic-plain")).to_have_css("display", "none")
    try:
        view = page.locator(".jp-RenderedHTML:not(.jp-mod-trusted) .compile-magic-static")

        expect(view.get_by_text("1.42× faster")).to_have_css("color", "rgb(31, 145, 80)")
        expect(view.get_by_text("From $a to $b.")).to_be_visible()
        expect(view.locator("img")).to_have_count(3)
        for image in view.locator("img").all():
            expect(image).to_have_js_property("naturalWidth", 400)

        kernel = view.locator("pre", has_text="tl.store")
        expect(kernel).to_be_hidden()
        view.get_by_text("Kernels", exact=True).click()
        view.locator("summary", has_text="triton_poi_fused_add_sin_0").click()
        expect(kernel.get_by_text("def", exact=True)).to_be_visible()
        expect(kernel.get_by_text("def", exact=True)).to_have_css("color", "rgb(163, 94, 224)")

        lab.run("apputils:change-theme", theme="JupyterLab Dark")
        for text in (kernel, view.get_by_text("eager", exact=True)):
            expect(text).to_have_css("color", re.compile(r"\(255, 255, 255"))
    finally:
        lab.run("apputils:change-theme", theme="JupyterLab Light")


@pytest.mark.parametrize("sanitize", [True, False])
def test_an_exported_notebook_shows_one_view_and_no_markup(page: Page, sanitize: bool) -> None:
    notebook = nbformat.v4.new_notebook(cells=[static_output(samples.everything())])
    page.context.set_offline(True)  # nbconvert's page asks for MathJax.
    page.set_content(HTMLExporter(sanitize_html=sanitize).from_notebook_node(notebook)[0])
    shown = page.locator(".jp-OutputArea").inner_text()
    assert shown.count("TF32 is off.") == 1
    assert "model = torch.compile(model" in shown
    assert not re.search(r"</?[a-z]+\b|base64", shown)


def test_in_colab_an_output_brings_the_viewer(page: Page, monkeypatch: pytest.MonkeyPatch) -> None:
    assert "<script" not in mime_bundle(samples.tuned())["text/html"]
    monkeypatch.setitem(sys.modules, "google.colab", types.ModuleType("google.colab"))
    output = mime_bundle(samples.with_suffix(MARKUP))["text/html"]
    page.context.set_offline(True)

    def framed(sandbox: str) -> Locator:
        document = html.escape(f"<html theme=dark><body>{output}")
        page.set_content(f'<iframe width=900 height=900 sandbox="{sandbox}" srcdoc="{document}">')
        return page.frame_locator("iframe").locator("body")

    expect(framed("").locator(".compile-magic-static")).to_be_visible()
    view = framed("allow-scripts")
    expect(view.locator(".viewer")).to_have_css("color-scheme", "dark")
    expect(view.locator(".compile-magic-static, .planted")).to_have_count(0)
    open_generated_kernel(view)
    expect(code(view)).to_contain_text("tl.store")
