"""Real JupyterLab for the tests: a server with folders of its own, and a tab on it."""

from __future__ import annotations

import contextlib
import json
import os
import secrets
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import nbformat
from playwright.sync_api import Locator, Page, expect

import compile_magic
from compile_magic.report.model import MIME_TYPE

EXTENSION = "compile-magic-jupyterlab"
BUILD = Path(compile_magic.__file__).parent / "_static" / "labextension"
SETTINGS = {"apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False}}
PATIENCE_S = 300


@dataclass(frozen=True)
class Server:
    url: str
    token: str
    folder: Path

    def write(self, name: str, *cells: nbformat.NotebookNode, kernel: bool = False) -> str:
        """Save a notebook. Unless told otherwise, it opens with no kernel."""
        notebook = nbformat.v4.new_notebook(cells=list(cells))
        if kernel:
            notebook.metadata.kernelspec = {"name": "python3", "display_name": "Python 3"}
        nbformat.write(notebook, self.folder / name)
        return name


def cell(source: str, *reports: object, count: int | None = None) -> nbformat.NotebookNode:
    """A code cell, with an output for each report's data."""
    outputs = [
        nbformat.v4.new_output("display_data", {MIME_TYPE: data, "text/plain": "plain view"})
        for data in reports
    ]
    return nbformat.v4.new_code_cell(source, outputs=outputs, execution_count=count)


@contextlib.contextmanager
def serve(home: Path) -> Iterator[Server]:
    """Run JupyterLab and Jupyter Notebook on a free loopback port."""
    for name in ("notebooks", "runtime", "path/labextensions"):
        (home / name).mkdir(parents=True)
    if BUILD.exists():  # The checkout's latest build, rather than the copy that pip made.
        (home / "path/labextensions" / EXTENSION).symlink_to(BUILD)
    for plugin, values in SETTINGS.items():
        file = home / "config/lab/user-settings/@jupyterlab" / f"{plugin}.jupyterlab-settings"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(values))
    token = secrets.token_hex()
    environment = os.environ | {
        "JUPYTER_TOKEN": token,
        "JUPYTER_CONFIG_DIR": str(home / "config"),
        "JUPYTER_DATA_DIR": str(home / "data"),
        "JUPYTER_RUNTIME_DIR": str(home / "runtime"),
        "JUPYTER_PATH": str(home / "path"),
        "IPYTHONDIR": str(home / "ipython"),
    }
    command = [sys.executable, "-m", "jupyterlab", "--no-browser", "--allow-root"]
    command += ["--ip=127.0.0.1", "--port=0", "--expose-app-in-browser"]
    command += ["--LabApp.extension_manager=readonly", "--LabApp.news_url=None"]
    log = home / "server.log"
    with (
        log.open("w") as output,
        subprocess.Popen(
            command, cwd=home / "notebooks", env=environment, stdout=output, stderr=output
        ) as process,
    ):
        try:
            deadline = time.monotonic() + PATIENCE_S
            while (url := _address(home / "runtime")) is None:
                is_starting = process.poll() is None and time.monotonic() < deadline
                assert is_starting, f"JupyterLab did not start:\n{log.read_text()}"
                time.sleep(0.1)
            yield Server(url, token, home / "notebooks")
        finally:
            _stop(process)


def _address(runtime: Path) -> str | None:
    """None until the server has written all of the file that holds it."""
    try:
        return json.loads(next(runtime.glob("jpserver-*.json")).read_text())["url"]
    except (StopIteration, json.JSONDecodeError):
        return None


def _stop(server: subprocess.Popen[bytes]) -> None:
    server.terminate()
    try:
        server.wait(5)
    except subprocess.TimeoutExpired:  # Its shutdown can hang. Kernels end when they lose it.
        server.kill()


class Lab:
    """JupyterLab in a browser tab, with a workspace of its own."""

    def __init__(self, page: Page, server: Server) -> None:
        self.page = page
        self.server = server
        page.add_init_script("performance.setResourceTimingBufferSize(10_000)")
        page.goto(f"{server.url}lab/workspaces/{secrets.token_hex(4)}?token={server.token}")
        self._wait_until_restored()

    def _wait_until_restored(self) -> None:
        self.page.wait_for_function("window.jupyterapp?.restored.then(() => true)", timeout=90_000)
        self.page.locator("#jupyterlab-splash").wait_for(state="detached")

    def saving_layout(self, text: str) -> contextlib.AbstractContextManager[object]:
        """Wait, on leaving, until a layout that holds this text has been saved."""
        return self.page.expect_response(
            lambda response: (
                "/workspaces/" in response.url and text in (response.request.post_data or "")
            )
        )

    def reload(self) -> None:
        self.page.reload()
        self._wait_until_restored()

    def run(self, command: str, **arguments: object) -> None:
        """Run one of JupyterLab's commands, and wait for it."""
        self._wait_for(f"jupyterapp.commands.execute(...{json.dumps([command, arguments])})")

    @contextlib.contextmanager
    def running(self, command: str) -> Iterator[None]:
        """Wait, on leaving, until the block has made JupyterLab run this command."""
        self.page.evaluate(
            """() => {
                window.commandsRun = [];
                jupyterapp.commands.commandExecuted.connect((_, { id }) => commandsRun.push(id));
            }"""
        )
        yield
        self.page.wait_for_function("id => commandsRun.includes(id)", arg=command)

    def _wait_for(self, promise: str) -> None:
        """Playwright's `evaluate` would wait for ever for a promise that never settles."""
        late = f"new Promise((done) => setTimeout(done, {PATIENCE_S * 1000}, false))"
        settled = self.page.evaluate(f"Promise.race([{promise}.then(() => true), {late}])")
        assert settled, f"Still waiting for {promise}"

    def open(self, name: str, *, kernel: bool = False) -> None:
        preference = {} if kernel else {"kernelPreference": {"shouldStart": False}}
        self.run("docmanager:open", path=name, **preference)
        expect(self.page.locator(".lm-TabBar-tab.jp-mod-current")).to_have_text(name)
        self.cells.first.wait_for()

    def activate_cell(self, index: int) -> None:
        self.page.evaluate(
            "i => { jupyterapp.shell.currentWidget.content.activeCellIndex = i }", index
        )

    def run_cell(self, index: int) -> None:
        self.activate_cell(index)
        self._wait_for("jupyterapp.shell.currentWidget.sessionContext.ready")
        self.run("notebook:run-cell")

    def fetched_bytes(self) -> int:
        """How much of the extension this tab has loaded, uncompressed."""
        entries = "performance.getEntriesByType('resource').map((each) => each.toJSON())"
        own = [each for each in self.page.evaluate(entries) if EXTENSION in each["name"]]
        return sum(each["decodedBodySize"] for each in own)

    @property
    def cells(self) -> Locator:
        return (
            self.page.locator(".jp-NotebookPanel")
            .filter(has=self.page.locator(".jp-Cell:visible"))
            .locator(".jp-Cell")
        )

    @property
    def outputs(self) -> Locator:
        """The inline views of the visible notebook."""
        return self.cells.locator(".compile-magic-view")

    @property
    def panel(self) -> Locator:
        return self.page.locator("#compile-magic-panel")

    @property
    def runs(self) -> Locator:
        return self.panel.get_by_role("listbox", name="Runs").get_by_role("option")
