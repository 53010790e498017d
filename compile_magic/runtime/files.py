"""Replace a file whole or not at all."""

from __future__ import annotations

import os
import shutil
import uuid
from pathlib import Path


def draft_beside(file: Path) -> Path:
    """An unused name in the same folder, from which a rename is atomic."""
    return file.with_name(f".compile-magic-{uuid.uuid4().hex}.tmp")


def write_whole(file: Path, content: bytes) -> None:
    """Write a file atomically. An old one keeps its permissions, and its content on failure."""
    draft = draft_beside(file)
    try:
        with draft.open("xb") as stream:
            stream.write(content)
            stream.flush()
            os.fsync(stream.fileno())
        if file.exists():
            shutil.copymode(file, draft)
        draft.replace(file)
    finally:
        draft.unlink(missing_ok=True)
