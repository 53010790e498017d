"""Installing the extension where that goes wrong. ``browser/test_vscode.py`` really installs it."""

import json
import sys
import zipfile
from pathlib import Path

import pytest

import compile_magic
from compile_magic.cli import vscode
from compile_magic.errors import CompileMagicError
from compile_magic.report.model import MIME_TYPE

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="the editors are shell scripts")


@pytest.fixture
def commands(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> Path:
    """An empty folder that is the whole PATH."""
    monkeypatch.setenv("PATH", str(tmp_path))
    return tmp_path


def add_editor(path: Path, script: str) -> None:
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)


def test_the_packed_extension_matches_the_python_package() -> None:
    manifest = json.loads(zipfile.ZipFile(vscode.VSIX).read("extension/package.json"))
    assert f"{manifest['publisher']}.{manifest['name']}" == vscode.EXTENSION_ID
    assert compile_magic.__version__.startswith(manifest["version"])
    assert manifest["contributes"]["notebookRenderer"][0]["mimeTypes"] == [MIME_TYPE]


@pytest.mark.usefixtures("commands")
def test_with_no_editor_it_says_where_the_file_is() -> None:
    assert vscode.install().endswith(f"choose this file:\n{vscode.VSIX}")
    with pytest.raises(CompileMagicError, match=r"No command 'cursor'.*Install from VSIX"):
        vscode.install("cursor")


def test_the_first_editor_is_used_and_the_others_are_named(commands: Path) -> None:
    add_editor(commands / "codium", f"echo {vscode.EXTENSION_ID}")
    add_editor(commands / "cursor", "exit 1")
    assert vscode.install().endswith("codium. Reload its open windows. Not installed with: cursor.")


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("echo 'not compatible with 1.70' >&2; exit 1", "could not install.*\nnot compatible"),
        ("echo another.extension", "does not list the extension"),
    ],
)
def test_a_failure_is_never_reported_as_success(commands: Path, script: str, message: str) -> None:
    add_editor(commands / "code", script)
    with pytest.raises(CompileMagicError, match=message):
        vscode.install()


def test_a_missing_build_names_its_command(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(vscode, "VSIX", tmp_path / "absent.vsix")
    with pytest.raises(CompileMagicError, match="npm run build"):
        vscode.install()
