"""Finding the parts of the viewer, in any host."""

from __future__ import annotations

import re

from playwright.sync_api import Locator, expect

from compile_magic.report.model import Report

LAPTOP = {"width": 1366, "height": 650}
"""What a browser's own bars leave of a screen of 1366×768."""
MARKUP = '</script></title><img class="planted" src=x onerror="window.planted=1">'


def tab(view: Locator, name: str) -> Locator:
    return view.get_by_role("tab", name=name)


def kernels(view: Locator, *, selected: bool | None = None) -> Locator:
    return view.get_by_role("listbox", name="Kernels").get_by_role("option", selected=selected)


def code(view: Locator) -> Locator:
    return view.locator(".cm-content")


def expect_the_slowest_kernels_code(panel: Locator, report: Report) -> None:
    """It is chosen, and its row, its code and its lit line are in sight."""
    slowest = max(report.variants[0].kernels, key=lambda kernel: kernel.time_s)
    expect(kernels(panel, selected=True)).to_contain_text(slowest.name)
    expect(kernels(panel, selected=True)).to_be_in_viewport(ratio=0.9)
    expect(code(panel).locator(".cm-line").first).to_be_in_viewport()
    expect(panel.locator(".source-line.lit").first).to_be_in_viewport(ratio=0.9)


def open_generated_kernel(view: Locator) -> None:
    tab(view, "Kernels").click()
    kernels(view).filter(has_text=re.compile("triton_|cpp_")).first.click()


def expect_only_text(view: Locator) -> None:
    """On each tab of a report whose strings end in ``MARKUP``, it is shown and is not run."""
    for name in ("Summary", "Kernels", "Time", "Compiler", "Diff"):
        tab(view, name).click()
        expect(view.get_by_role("tabpanel", name=name)).to_contain_text(MARKUP)
        expect(view.page.locator(".planted")).to_have_count(0)
    assert view.page.evaluate("window.planted") is None
