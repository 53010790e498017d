"""The last commit installs from its git URL and as a wheel, and runs the README's example."""

from __future__ import annotations

import json
import os
import re
import site
import subprocess
import sys
import venv
from pathlib import Path

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.long]

ROOT = Path(__file__).parents[1]

RUN_CELLS = """
import json, sys
from IPython import InteractiveShell

shell = InteractiveShell.instance()
for cell in json.loads(sys.argv[1]):
    shell.run_cell(cell, store_history=True).raise_error()
assert sys.modules["compile_magic"].__file__.startswith(sys.prefix)
"""


def output_of(*command: object, cwd: Path) -> str:
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    environment["IPYTHONDIR"] = str(cwd / "ipython")
    done = subprocess.run(
        list(map(str, command)), cwd=cwd, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def installed(requirement: str, home: Path, cache: Path) -> Path:
    """A new environment with that package. It borrows this one's others, torch among them."""
    venv.create(home, symlinks=True)
    pip = sys.executable, "-m", "pip", "--python", home, "--cache-dir", cache
    output_of(*pip, "install", "--no-deps", requirement, cwd=home)
    (packages,) = home.glob("lib/python*/site-packages")
    # Python does not follow the .pth files in these, so an editable checkout stays out of sight.
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    return home


def check(home: Path) -> None:
    cells = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.S)[:3]
    shown = output_of(home / "bin/python", "-c", RUN_CELLS, json.dumps(cells), cwd=home)
    assert "outputs match" in shown
    assert "cpp_fused" in shown
    assert "suite" in output_of(home / "bin/compile-magic", "--help", cwd=home)
    built = [path.name for path in home.glob("lib/python*/site-packages/compile_magic/_static/*")]
    assert {"viewer.js", "compile-magic.vsix"} <= set(built)
    assert list(home.glob("share/jupyter/labextensions/compile-magic-jupyterlab/static/*.js"))


def test_a_git_url_and_a_wheel_install_and_run_the_readmes_example(tmp_path: Path) -> None:
    if not (ROOT / ".git").exists():
        pytest.skip("this is no git checkout")
    commit = output_of("git", "-C", ROOT, "rev-parse", "HEAD", cwd=tmp_path).strip()
    cache = tmp_path / "cache"
    check(installed(f"git+{ROOT.as_uri()}@{commit}", tmp_path / "from-git", cache))
    # pip keeps the wheel that it builds from a commit, which saves building it again.
    (wheel,) = cache.rglob("compile_magic-*.whl")
    check(installed(str(wheel), tmp_path / "from-wheel", cache))
