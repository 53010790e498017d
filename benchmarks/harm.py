"""Run cells with effects plainly and under the magic, in twin processes, and compare the world.

Run it from the repository's root, as ``python -m benchmarks.harm``.
"""

from __future__ import annotations

import argparse
import collections
import contextlib
import hashlib
import multiprocessing
import os
import re
import sqlite3
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks.corpus.effects import CASES, FLAGS, Case

_OURS = ("exported.bin", "report.json", "script.py", "output.txt")
_PRELOADED = ["torch._inductor.compile_fx", "lightning", "IPython", "compile_magic.api"]
_FINISH = """
if "outbox" in globals(): outbox.join()
if "board" in globals(): board.close()
if "sheet" in globals(): sheet.close()
"""


def _run(case: Case, folder: str, with_magic: bool) -> None:
    from IPython.core.interactiveshell import InteractiveShell
    from traitlets.config import Config

    from compile_magic.cli import main
    from compile_magic.tune import moves

    # The search then ends by itself. A short budget would hold no trial on a slow machine.
    moves.MOVES = (moves.LOSS,)
    os.chdir(folder)
    output = os.open("output.txt", os.O_WRONLY | os.O_CREAT)
    os.dup2(output, 1), os.dup2(output, 2)
    (setup, cell), flags = case.cells, f"-q --save report.json {FLAGS[case.flag]}"
    if with_magic and case.flag == "the command":
        Path("script.py").write_text(f"{setup}\n{cell}\n{_FINISH}")
        main(["bench", "script.py", *flags.split()])
        return
    shell = InteractiveShell.instance(config=Config(HistoryManager={"enabled": False}))
    for code in (
        "%load_ext compile_magic",
        setup,
        f"%%compile_bench {flags}\n" * with_magic + cell,
    ):
        shell.run_cell(code, store_history=True)
    shell.run_cell(_FINISH)


def _content(path: Path) -> Any:
    if path.suffix == ".db":
        with contextlib.closing(sqlite3.connect(path)) as database:
            return list(database.iterdump())
    if "tfevents" in path.name:
        from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

        return [(e.step, str(e.summary)) for e in LegacyEventFileLoader(str(path)).Load()]
    if path.suffix == ".pt":  # the archive holds an id of its own
        import torch

        return {name: value.tolist() for name, value in torch.load(path).items()}
    return hashlib.sha256(path.read_bytes()).hexdigest()


def world_in(folder: Path) -> list[tuple[str, Any]]:
    """Each file and folder. Requests, commands and a queue's items leave their trace in files."""
    paths = (path for path in sorted(folder.rglob("*")) if path.name not in _OURS)
    return [
        (re.sub(r"tfevents.*", "", str(p.relative_to(folder))), p.is_file() and _content(p))
        for p in paths
    ]


def outcome_of(case: Case) -> tuple[bool, str, str]:
    """Whether the world is a plain run's, what the report came to, and why."""
    from compile_magic import load

    context, worlds = multiprocessing.get_context("forkserver"), []
    context.set_forkserver_preload(_PRELOADED)
    for with_magic in (False, True):
        with tempfile.TemporaryDirectory() as name:
            (twin := context.Process(target=_run, args=(case, name, with_magic))).start()
            twin.join()
            worlds.append(world_in(folder := Path(name)))
            said = (folder / "output.txt").read_text()[-300:]
            report = load(saved) if (saved := folder / "report.json").exists() else None
    if report is None:
        return worlds[0] == worlds[1], "no report", said
    accuracy = report.variants[0].accuracy
    is_checked = accuracy is not None and accuracy.passed is (case.flag != "--locate")
    result = "checked" if is_checked else "not checked"
    if is_checked and any(note.text.startswith("Only `") for note in report.notes):
        result = "checked, narrowed"
    return worlds[0] == worlds[1], result, f"{report.summary} {accuracy and accuracy.reason}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a pattern, such as sqlite or --tune")
    parser.add_argument("--jobs", type=int, default=1)
    options = parser.parse_args()
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    cases = [case for case in CASES if re.search(options.only, str(case))]
    table: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    with ThreadPoolExecutor(options.jobs) as pool:
        for case, (is_same, result, why) in zip(cases, pool.map(outcome_of, cases), strict=True):
            for row in (case.flag, "all"):
                table[row].update(["cells", result, *["DIFFERENT"] * (not is_same)])
            print(f"{'same' if is_same else 'DIFFERENT'}, {result}: {case} {why}", file=sys.stderr)
    for row, counts in table.items():
        print(f"| {row} | {', '.join(f'{n} {what}' for what, n in counts.most_common())} |")


if __name__ == "__main__":
    main()
