"""Twelve scripts: run plainly, under ``compile-magic bench --patch``, and with the patch applied.

    MALLOC_MMAP_MAX_=0 MALLOC_TRIM_THRESHOLD_=99999999999 \\
    python -m benchmarks.whole_runs [NAME ...] [-- FLAGS OF BENCH]

Each script prints one loss a pass, and the times between those lines are the passes.
"""

from __future__ import annotations

import argparse
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import torch

import compile_magic
from compile_magic.report.model import Report
from compile_magic.report.units import seconds
from compile_magic.suite.tables import markdown

FOLDER = Path(__file__).with_name("scripts")
NAMES = [*sorted(p.stem for p in FOLDER.glob("*.py") if p.stem != "nets"), "ranker"]
_OURS = ("report.json", "fast.diff")


@dataclass(frozen=True)
class Ran:
    lines: list[str]
    times_s: list[float]
    """When each loss was printed."""
    files: dict[str, bytes]

    @property
    def pass_s(self) -> float:
        """The mean of the last half, which is past every compile."""
        late_s = self.times_s[len(self.times_s) // 2 - 1 :]
        return (late_s[-1] - late_s[0]) / (len(late_s) - 1)

    @property
    def first_losses(self) -> torch.Tensor:
        return torch.tensor([float(n.split()[1]) for n in self.lines if n.startswith("loss")][:10])


def run(folder: Path, *words: str) -> Ran:
    lines, times_s = [], []
    command = [sys.executable, "-B", "-u", *words]
    with (
        tempfile.TemporaryFile("w+") as errors,
        subprocess.Popen(
            command, cwd=folder, stdout=subprocess.PIPE, stderr=errors, text=True
        ) as p,
    ):
        for line in p.stdout or ():
            lines.append(line)
            times_s += [time.perf_counter()] if line.startswith("loss") else []
        if p.wait():
            errors.seek(0)
            raise RuntimeError(errors.read()[-3000:])
    paths = (path for path in folder.rglob("*") if path.is_file() and path.name not in _OURS)
    return Ran(lines, times_s, {str(path.relative_to(folder)): path.read_bytes() for path in paths})


def has_the_right_step(report: Report) -> bool:
    """Each script marks a line of its step, and logs on a line that is none."""
    lines = [line.code for line in report.step.lines]
    is_marked = any(code.endswith("# the step") for code in lines)
    is_checked = bool(report.variants[0].accuracy and report.variants[0].accuracy.passed)
    return is_marked and is_checked and not any("print(" in code for code in lines)


@dataclass(frozen=True)
class Tried:
    plain: Ran
    benched: Ran
    patched: Ran
    report: Report
    has_same_keys: bool

    @property
    def is_harmless(self) -> bool:
        return (self.plain.lines, self.plain.files) == (self.benched.lines, self.benched.files)

    @property
    def loss_error(self) -> float:
        return (self.plain.first_losses - self.patched.first_losses).abs().max().item()


def tried(name: str, steps: int, flags: list[str], folder: Path) -> Tried:
    program = ["-m", name] if (FOLDER / name).is_dir() else [f"{name}.py"]
    own = ["--steps", str(steps)]
    one, other = (shutil.copytree(FOLDER, folder / side) for side in ("plain", "ours"))
    plain = run(one, *program, *own)
    ours = ["-q", "--save", _OURS[0], "--patch", _OURS[1], *flags]
    benched = run(other, "-m", "compile_magic", "bench", *program, *ours, "--", *own)
    subprocess.run(["git", "apply", _OURS[1]], cwd=other, check=True)
    patched = run(other, *program, *own)
    keys = [list(torch.load(path)) for path in folder.glob("*/weights.pt")]
    report = compile_magic.load(other / _OURS[0])
    return Tried(plain, benched, patched, report, keys[:1] == keys[1:])


def row_of(name: str, result: Tried) -> list[str]:
    loop, plain_s, patched_s = result.report.loop, result.plain.pass_s, result.patched.pass_s
    promised_s = loop.seconds / loop.speedup
    checks = has_the_right_step(result.report), result.is_harmless, result.has_same_keys
    return [
        name,
        *("yes" if passed else "NO" for passed in checks),
        seconds(plain_s),
        f"{sum(part.seconds for part in loop.parts) / plain_s:.2f}",
        f"{loop.speedup:.2f}×",
        f"{plain_s / patched_s:.2f}×",
        f"{patched_s / promised_s:.2f}",
        f"{result.loss_error:.1g}",
    ]


def watching_cost(rounds: int = 40) -> float:
    """A watched pass over a plain one, in turns, for a step of about 10 ms."""
    from compile_magic.cell.plain_run import PlainRun
    from compile_magic.loop.finder import Finder

    from benchmarks.scripts import classic, nets  # isort: skip

    net, data = nets.Net().to(nets.DEVICE), nets.sequences(64 * 40)
    optimizer, marks_s = torch.optim.SGD(net.parameters(), 0.01), []
    names = {
        "train": classic.train,
        "given": (net, torch.utils.data.DataLoader(data, 64), optimizer),
    }
    vars(classic)["print"] = lambda _: marks_s.append(time.perf_counter())

    def pass_s(*, is_watched: bool) -> float:
        marks_s.clear()
        if is_watched:
            plain = PlainRun("train(*given)", "<cell>", names)
            with Finder(plain, None, lambda found: None, is_script=False).watching():
                plain.execute()
        else:
            classic.train(*names["given"])
        return statistics.median(torch.tensor(marks_s, dtype=torch.float64).diff().tolist())

    return statistics.median(
        pass_s(is_watched=True) / pass_s(is_watched=False) for _ in range(rounds)
    )


def main() -> None:
    words = [*sys.argv[1:], "--"]
    own, flags = words[: words.index("--")], words[words.index("--") + 1 : -1]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=NAMES)
    parser.add_argument("--steps", type=int, default=400)
    options, rows = parser.parse_args(own), []
    for name in options.names:
        with tempfile.TemporaryDirectory() as folder:
            rows.append(row_of(name, tried(name, options.steps, flags, Path(folder))))
        print(*rows[-1], file=sys.stderr, flush=True)
    titles = ["Script", "Right step", "Same files and output", "Checkpoint loads", "A plain pass"]
    titles += ["Parts over it", "Promised", "Patched", "Pass over promise", "Losses apart"]
    print(markdown(titles, rows))
    sys.path.append(str(FOLDER))
    print(f"A watched pass over a plain one: {watching_cost():.3f}")


if __name__ == "__main__":
    main()
