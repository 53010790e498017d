"""Read a list of models: one a line, with optional sizes, and comments after ``#``."""

from __future__ import annotations

import os
import re
from pathlib import Path

from compile_magic.errors import SettingsError, unknown
from compile_magic.models.spec import SIZES, ModelSpec

SHIPPED = Path(__file__).with_name("models.txt")
MAX_BYTES = 1_000_000
MAX_MODELS = 2000

_FORM = "A line reads: timm:resnet50 --batch-size 32"


def _entry(line: str) -> ModelSpec:
    words = re.sub(r"\s*:\s*", ":", line).replace("=", " ").split()
    name, *rest = [word.strip("\"',;") for word in words]
    if len(rest) % 2 or any(":" in word for word in rest) or re.search("[,;]", name):
        raise SettingsError(f"It is not one model and its sizes. {_FORM}")
    sizes = {}
    for flag, value in zip(rest[::2], rest[1::2], strict=True):
        key = flag.lstrip("-–—").replace("-", "_").lower()
        if key not in SIZES:
            raise SettingsError(unknown("size", flag, ("--" + s.replace("_", "-") for s in SIZES)))
        sizes[key] = value
    return ModelSpec.parse(name).sized(**sizes)


def _text(file: Path) -> str:
    try:
        with file.open("rb") as stream:
            content = stream.read(MAX_BYTES + 1)
    except OSError as error:
        advice = "Give a list's path, or a name such as timm:resnet50."
        raise SettingsError(f"Cannot read {file}: {error.strerror}. {advice}") from None
    if len(content) > MAX_BYTES:
        raise SettingsError(f"{file} is over the limit of 1 MB for a list. Check the path.")
    if b"\0" in content:
        raise SettingsError(f"{file} is not UTF-8 text; it may be UTF-16. Save it as UTF-8.")
    # Names are ASCII, so a comment in another encoding does no harm.
    return content.decode("utf-8-sig", errors="replace")


def read_list(path: str | os.PathLike[str]) -> list[ModelSpec]:
    """Read the models that a file lists, each once, in the file's order."""
    file, specs = Path(path).expanduser(), []
    for number, line in enumerate(_text(file).splitlines(), 1):
        # Pasting and joining files leave invisible marks inside the text.
        line = re.sub("[\ufeff\u200b\x1a]", "", line).partition("#")[0].strip().strip(",;").strip()
        try:
            specs += [_entry(line)] if line else []
        except SettingsError as error:
            raise SettingsError(f"{file}, line {number}: {error}") from None
    if not specs:
        raise SettingsError(f"{file} names no model. {_FORM}")
    if len(specs := list(dict.fromkeys(specs))) > MAX_MODELS:
        raise SettingsError(f"{file} is over the limit of {MAX_MODELS:,} models. Split it.")
    return specs
