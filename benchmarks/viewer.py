"""How fast the viewer draws, and what it adds to JupyterLab's start and to a notebook.

Run ``npm run build``, then ``python -m benchmarks.viewer``. It exits with 1 if a target is missed.
"""

from __future__ import annotations

import argparse
import collections
import json
import os
import statistics
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import nbformat
from nbclient import NotebookClient
from playwright.sync_api import Browser

from compile_magic import load
from compile_magic.render.bundle import mime_bundle
from compile_magic.report import model, units
from tests.browser.chromium import launch
from tests.browser.jupyter import Lab, serve
from tests.report import samples

ROOT = Path(__file__).parents[1]
VIEWER = ROOT / "labextension/viewer/dist/index.js"
PAGES = 5
CHANGES = 20

# A task posted from a frame's callback runs once that frame has been painted.
PREPARE = """([script, text]) => {
  const url = URL.createObjectURL(new Blob([script], {type: 'text/javascript'}));
  const data = JSON.parse(text);
  const element = document.querySelector('main');
  const find = (selector) => element.shadowRoot.querySelector(selector);
  const painted = () => new Promise((done) => requestAnimationFrame(() => setTimeout(done)));
  let viewer;
  const actions = {
    load: async () => (viewer = await import(url)),
    paint: () => viewer.mountReport(element, data, {layout: 'fill'}),
    change: () =>
      find('[aria-label=Kernels]').dispatchEvent(new KeyboardEvent('keydown', {key: 'PageDown'})),
  };
  const shown = () => element.shadowRoot && find('.cm-content').ariaLabel;
  window.timed = async (action) => {
    const before = shown();
    await painted();
    const start = performance.now();
    await actions[action]();
    await painted();
    const end = performance.now();
    if (action !== 'load' && shown() === before) throw new Error('No new kernel was drawn.');
    return (end - start) / 1000;
  };
}"""

BERT = """\
%load_ext compile_magic
import torch, transformers
torch.set_grad_enabled(False)
model = transformers.BertModel(transformers.BertConfig()).eval()
tokens = torch.randint(1000, (1, 12))"""
TRAINING = """\
%%compile_bench --name training
with torch.enable_grad():
    model.train()(tokens).pooler_output.sum().backward()"""

Row = tuple[str, str, bool | None]


def large_report(kernels: int) -> model.Report:
    """Made-up kernels, each with its own code and its own line of source."""
    report = samples.with_kernels(kernels, lines=20, kind="kernels")
    (variant,) = report.variants
    lines = [replace(samples.LINE, line=i + 1) for i in range(kernels)]
    listed = [replace(k, origins=[line]) for k, line in zip(variant.kernels, lines, strict=True)]
    excerpt = model.Excerpt(first_line=1, text="\n".join(line.code for line in lines))
    files = {samples.LINE.file: model.SourceFile(excerpts=[excerpt])}
    return replace(report, variants=[replace(variant, kernels=listed)], files=files)


class Sample(NamedTuple):
    wall_s: float
    cpu_s: float
    """Of the page's main thread. Other work on the machine changes it far less."""


def on_a_new_page(browser: Browser, script: str, text: str) -> Iterator[tuple[str, Sample]]:
    with browser.new_context(viewport={"width": 1200, "height": 900}) as context:
        page = context.new_page()
        page.set_content('<main style="height: 880px"></main>')
        page.evaluate(PREPARE, [script, text])
        tools = context.new_cdp_session(page)
        tools.send("Performance.enable", {"timeDomain": "threadTicks"})

        def cpu_s() -> float:
            metrics = tools.send("Performance.getMetrics")["metrics"]
            return next(each["value"] for each in metrics if each["name"] == "ThreadTime")

        for action in ["load", "paint", *["change"] * CHANGES]:
            start_s = cpu_s()
            wall_s = page.evaluate("(action) => timed(action)", action)
            yield action, Sample(wall_s, cpu_s() - start_s)


def timing_row(name: str, taken: list[Sample], limit_s: float | None) -> Row:
    wall_s, cpu_s = map(statistics.median, zip(*taken, strict=True))
    result = f"{units.seconds(wall_s)} (CPU {units.seconds(cpu_s)})"
    return name, result, None if limit_s is None else wall_s < limit_s


def drawing(browser: Browser) -> Iterator[Row]:
    script = VIEWER.read_text("utf-8")
    limits_s = {"paint": 0.3, "change": 0.05}
    for kernels in (1_000, 10_000):
        text = json.dumps(large_report(kernels).to_dict())
        taken = collections.defaultdict(list)
        for _ in range(PAGES):
            for action, sample in on_a_new_page(browser, script, text):
                taken[action].append(sample)
        for action, name in (("paint", "First paint"), ("change", "Change of kernel")):
            yield timing_row(f"{name}, {kernels:,} kernels", taken[action], limits_s[action])
            # Ten times the kernels may take ten times as long.
            limits_s[action] = 10 * statistics.median(each.wall_s for each in taken[action])
    yield timing_row(f"Loading the viewer, once ({units.size(len(script))})", taken["load"], None)


def start_size(browser: Browser) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as home, serve(Path(home)) as server:
        fetched = Lab(browser.new_page(), server).fetched_bytes()
    yield "Added to JupyterLab's start", units.size(fetched), fetched < 30_000


def added_by(name: str, cell: nbformat.NotebookNode) -> Row:
    saved = len(nbformat.writes(nbformat.v4.new_notebook(cells=[cell])).encode())
    return f"Added to a notebook: {name}", units.size(saved), saved < 300_000


def cpu_notebook_size() -> Iterator[Row]:
    sources = [BERT, "%%compile_bench\nmodel(tokens);", "%show_kernels", TRAINING]
    cells = [nbformat.v4.new_code_cell(source) for source in sources]
    ran = NotebookClient(nbformat.v4.new_notebook(cells=cells), kernel_name="python3").execute()
    for cell in ran.cells[1:]:
        yield added_by(f"BERT-base on the CPU, `{cell.source.splitlines()[0]}`", cell)


def stored_notebook_size() -> Iterator[Row]:
    for path in sorted(ROOT.glob("tests/reports/*gpu-bert*.json")):
        output = nbformat.v4.new_output("display_data", mime_bundle(load(path)))
        yield added_by(f"`{path.name}`", nbformat.v4.new_code_cell(outputs=[output]))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--no-model", action="store_true", help="do not compile BERT-base")
    arguments = parser.parse_args()
    with launch() as browser:
        rows = list(drawing(browser))
        print(f"Chromium {browser.version}, load average {os.getloadavg()[0]:.1f}\n")
        rows += start_size(browser)
    if not arguments.no_model:
        rows += cpu_notebook_size()
    rows += stored_notebook_size()
    print("| Measure | Result | Target |\n| --- | --- | --- |")
    for name, result, met in rows:
        print(f"| {name} | {result} | {'' if met is None else 'met' if met else 'missed'} |")
    return int(any(met is False for _, _, met in rows))


if __name__ == "__main__":
    sys.exit(main())
