"""A model's name and the size of its input. Importing this imports no torch."""

from __future__ import annotations

from dataclasses import dataclass, fields, replace
from typing import Any

from compile_magic.errors import SettingsError, unknown

FAMILIES = {"hf": "transformers", "timm": "timm", "torchvision": "torchvision"}
"""The package that builds a model, keyed by the prefix of the model's name."""
DTYPES = ("float32", "bfloat16", "float16")
SIZES = {
    "batch_size": "Samples in a batch. Default: 1.",
    "seq_len": "Tokens in a sample of text. Default: 128.",
    "image_size": "An image's height and width. Default: the model's own.",
}
MAX_SIZE = 1_000_000

_ALIASES = {"transformers": "hf", "huggingface": "hf"}
_EXAMPLES = "timm:resnet50, torchvision:resnet18 or hf:google-bert/bert-base-uncased"


def size(name: str, value: Any) -> int:
    text = str(value)
    if not (text.isdecimal() and len(text) < 20 and 1 <= int(text) <= MAX_SIZE):
        flag = "--" + name.replace("_", "-")
        raise SettingsError(
            f"{flag} takes a whole number from 1 to {MAX_SIZE:,}, not {text!r:.40}."
        )
    return int(text)


@dataclass(frozen=True)
class ModelSpec:
    """A named model and the sizes of its input. A size of None means the default."""

    source: str
    name: str
    batch_size: int | None = None
    seq_len: int | None = None
    image_size: int | None = None

    @classmethod
    def parse(cls, text: str) -> ModelSpec:
        source, colon, name = (part.strip() for part in text.partition(":"))
        source = _ALIASES.get(source.lower(), source.lower())
        if not colon or not name:
            raise SettingsError(f"{text!r:.80} does not say whose model it is. Try {_EXAMPLES}.")
        if source not in FAMILIES:
            raise SettingsError(unknown("model source", source[:40], FAMILIES))
        return cls(source, name)

    def sized(self, **sizes: Any) -> ModelSpec:
        """A copy with these sizes in place of its own. A size of None changes nothing."""
        given: dict[str, Any] = {k: size(k, v) for k, v in sizes.items() if v is not None}
        return replace(self, **given)

    def or_sized(self, **defaults: Any) -> ModelSpec:
        """A copy that takes these sizes only where it has none of its own."""
        unset = {field.name for field in fields(self) if getattr(self, field.name) is None}
        return self.sized(**{key: value for key, value in defaults.items() if key in unset})

    def as_line(self) -> str:
        """The name and sizes as one line of a suite's list of models."""
        sizes = ((key.replace("_", "-"), getattr(self, key)) for key in SIZES)
        return " ".join([str(self), *(f"--{key} {value}" for key, value in sizes if value)])

    def __str__(self) -> str:
        return f"{self.source}:{self.name}"


@dataclass(frozen=True, kw_only=True)
class Setup:
    """How every model of a run is built."""

    device: str | None = None
    """The device to build on. None means the accelerator if there is one, or else the CPU."""
    dtype: str = "float32"
    pretrained: bool = False
