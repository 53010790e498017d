"""Install the VS Code extension that ships in this package."""

from __future__ import annotations

import os
import shutil
import subprocess
from pathlib import Path

from compile_magic.errors import CompileMagicError

EDITORS = ("code", "code-server", "codium", "cursor")
EXTENSION_ID = "compile-magic.compile-magic-vscode"
VSIX = Path(__file__).parents[1] / "_static" / "compile-magic.vsix"

_TIMEOUT_S = 120
_BY_HAND = f'In the editor, run "Extensions: Install from VSIX..." and choose this file:\n{VSIX}'


def install(editor: str | None = None) -> str:
    """Install through the given command, or the first of ``EDITORS`` on the path.

    Return a message for the user. With no editor at all, it says where the file is.
    """
    if not VSIX.is_file():
        raise CompileMagicError(
            "The VS Code extension has not been built. "
            "In the project's folder, run `npm ci && npm run build`."
        )
    names = EDITORS if editor is None else (os.path.expanduser(editor),)
    found = {name: command for name in names if (command := shutil.which(name))}
    if not found:
        if editor is not None:
            raise CompileMagicError(f"No command {editor!r} was found. {_BY_HAND}")
        return f"None of these commands was found: {', '.join(EDITORS)}. {_BY_HAND}"
    name, *others = found
    _run(name, found[name], "--install-extension", str(VSIX), "--force")
    # In an editor's own terminal, the command can end with status 0 though it failed.
    if EXTENSION_ID not in _run(name, found[name], "--list-extensions"):
        raise CompileMagicError(f"{name} does not list the extension after installing. {_BY_HAND}")
    message = f"Installed the compile-magic extension with {name}. Reload its open windows."
    return f"{message} Not installed with: {', '.join(others)}." if others else message


def _run(name: str, *command: str) -> str:
    try:
        result = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            timeout=_TIMEOUT_S,
        )
    except subprocess.TimeoutExpired as error:
        raise CompileMagicError(f"{name} gave no answer in {_TIMEOUT_S} s. {_BY_HAND}") from error
    except OSError as error:
        raise CompileMagicError(f"Cannot run {name}: {error.strerror}. {_BY_HAND}") from error
    if result.returncode:
        said = "\n".join(result.stdout.strip().splitlines()[-8:])
        raise CompileMagicError(f"{name} could not install the extension:\n{said}\n{_BY_HAND}")
    return result.stdout
