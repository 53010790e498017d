"""The panel in Firefox. Playwright drives only its own build of it, so this uses Selenium."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterator
from pathlib import Path

import pytest

from tests.browser.jupyter import Server, cell
from tests.report import samples

pytestmark = pytest.mark.browser
webdriver = pytest.importorskip("selenium.webdriver")

CSS = "css selector"


@pytest.fixture
def firefox(tmp_path: Path) -> Iterator[webdriver.Firefox]:
    browser = shutil.which("firefox") or shutil.which("firefox-esr")
    driver = shutil.which("geckodriver")
    if not (browser and driver):
        pytest.skip("firefox and geckodriver are not on PATH; docs/panel.md says how to get them")
    options = webdriver.FirefoxOptions()
    options.binary_location = os.path.realpath(browser)
    options.add_argument("--headless")
    service = webdriver.FirefoxService(driver, env=os.environ | {"HOME": str(tmp_path)})
    with webdriver.Firefox(options, service) as running:
        running.set_window_size(1366, 768)
        running.implicitly_wait(60)
        yield running


def test_the_panel_shows_code_and_its_timeline_leads_to_a_kernel(
    firefox: webdriver.Firefox, server: Server
) -> None:
    name = server.write("firefox.ipynb", cell("", samples.tuned().to_dict()), kernel=True)
    firefox.get(f"{server.url}lab/workspaces/firefox/tree/{name}?token={server.token}")
    inline = firefox.find_element(CSS, ".jp-OutputArea .compile-magic-view")
    # The implicit wait covers neither a shadow root nor a splash screen that is still to go.
    firefox.execute_async_script(
        """const [view, done] = arguments;
        const look = () => view.shadowRoot && !document.querySelector('#jupyterlab-splash')
          ? done() : setTimeout(look, 50);
        look();""",
        inline,
    )
    inline.shadow_root.find_element(CSS, "[aria-label='Open in panel']").click()
    firefox.find_element(CSS, "#compile-magic-panel:not(.lm-mod-hidden) span[title$='.ipynb']")
    panel = firefox.find_element(CSS, "#compile-magic-panel .compile-magic-runs").shadow_root

    rows = panel.find_elements(CSS, "[aria-label='Kernels'] [role='option']")
    next(row for row in rows if "Triton" in row.text).click()
    assert "tl.store" in panel.find_element(CSS, ".cm-content").text
    keyword = panel.find_element(CSS, ".cm-content .token-keyword")
    assert keyword.value_of_css_property("color") == "rgb(163, 33, 156)"

    panel.find_element(CSS, "#tab-time").click()
    lane = panel.find_element(CSS, "[aria-label^='Launches: float16']")
    assert panel.find_element(CSS, ".lane path.compiled").rect["width"] > 10
    from_centre = round(lane.rect["width"] * (100 / 1340 - 0.5))  # The first library call
    pointer = webdriver.ActionChains(firefox)
    pointer.move_to_element_with_offset(lane, from_centre, 0).click().perform()
    assert "extern_kernels.mm(buf0" in panel.find_element(CSS, ".cm-content").text
