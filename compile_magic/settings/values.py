"""Read each kind of value, typed as a flag or passed as a keyword.

A parser raises ValueError with what it expected.
"""

from __future__ import annotations

import ast
import importlib.util
import itertools
import keyword
import math
import os
import re
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from compile_magic.errors import SettingsError, unknown

Backend = str | Callable[..., Any]
MODES = ("default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")
STAGES = ("graph", "post_grad", "wrapper", "ttir", "ttgir", "llir", "ptx", "sass", "asm", "all")
AUTOCAST_DTYPES = {"bf16": "bfloat16", "fp16": "float16"}
PRECISIONS = ("tf32", *AUTOCAST_DTYPES)
MAX_COUNT = 100_000
MAX_SWEEP_POINTS = 32
_BYTES = {"": 1, "b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", 1)
    for suffix, base in (("", 1000), ("b", 1000), ("ib", 1024))
}


def _items(value: Any) -> list[Any]:
    values = value if isinstance(value, list | tuple) else [value]
    parts = [p for v in values for p in (v.split(",") if isinstance(v, str) else [v])]
    parts = [p.strip() if isinstance(p, str) else p for p in parts]
    return [p for i, p in enumerate(parts) if p != "" and p not in parts[:i]]


def parse_backends(value: Any) -> tuple[Backend, ...]:
    items = _items(value)
    if not items or not all(isinstance(item, str) or callable(item) for item in items):
        raise ValueError("a backend's name, such as inductor, or a callable")
    return tuple(items)


def parse_modes(value: Any) -> tuple[str, ...]:
    return tuple(dict.fromkeys(str(item).replace("_", "-") for item in _items(value)))


def parse_stages(value: Any) -> tuple[str, ...]:
    names = tuple(str(item).lower().replace("-", "_") for item in _items(value))
    for name in names:
        if name not in STAGES:
            raise SettingsError(unknown("stage", name, STAGES))
    return names


def literal(text: str) -> Any:
    """Read a value as Python would, or else as plain text."""
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return text


def parse_options(value: Any) -> dict[str, Any]:
    options: dict[str, Any] = {}
    for item in value if isinstance(value, list | tuple) else [value]:
        if isinstance(item, Mapping):
            options.update(item)
            continue
        key, equals, text = str(item).partition("=")
        if not key or not equals:
            raise ValueError("KEY=VALUE, such as max_autotune=True")
        options[key.strip()] = literal(text.strip())
    return {str(key).replace("-", "_"): item for key, item in options.items()}


def parse_precision(value: Any) -> str:
    name = str(value).lower().removeprefix("torch.")
    name = {"bfloat16": "bf16", "float16": "fp16"}.get(name, name)
    if name not in PRECISIONS:
        raise SettingsError(unknown("precision", name, PRECISIONS))
    return name


@dataclass(frozen=True)
class Swept:
    """A variable, and the values to give it."""

    name: str
    values: tuple[Any, ...]


def _listed(text: str) -> list[Any]:
    """Read a list: ``1,8``, ``(1, 2),(3, 4)``, ``relu,gelu``, or ``[1, 8]`` from ``$sizes``."""
    whole = literal(f"[{text}]")
    if not isinstance(whole, list):
        return [literal(word) for word in _items(text)]
    return list(whole[0]) if len(whole) == 1 and isinstance(whole[0], list | tuple) else whole


def parse_sweep(value: Any) -> Swept:
    expected = ValueError("one variable and its values, such as batch=1,8,64")
    if isinstance(value, Mapping):
        if len(value) != 1:
            raise expected
        ((name, values),) = value.items()
    else:
        name, _, values = str(value).partition("=")
    name = str(name).strip().replace("-", "_")
    if isinstance(values, str) and (found := re.search(r"(?<![\w.])\d{1,3}(,0\d\d)+\b", values)):
        whole = found[0].replace(",", "")
        raise SettingsError(
            f"In --sweep a comma parts the values. Did you mean {whole} by {found[0]}? Then write "
            "it with no comma."
        )
    values = _listed(values) if isinstance(values, str) else values
    if not name.isidentifier() or keyword.iskeyword(name) or not isinstance(values, Iterable):
        raise expected
    given = list(itertools.islice(values, MAX_SWEEP_POINTS + 1))
    if len(given) > MAX_SWEEP_POINTS:
        raise SettingsError(f"A sweep takes at most {MAX_SWEEP_POINTS} values. Give fewer.")
    if not given or any(isinstance(item, str) and "=" in item for item in given):
        raise expected
    distinct = {id(item) if callable(item) else repr(item): item for item in given}
    return Swept(name, tuple(distinct.values()))


def parse_count(least: int) -> Callable[[Any], int]:
    def parse(value: Any) -> int:
        number = literal(value) if isinstance(value, str) else value
        if type(number) is not int or not least <= number <= MAX_COUNT:
            raise ValueError(f"a whole number from {least} to {MAX_COUNT:,}")
        return number

    return parse


def parse_number(*, zero: bool) -> Callable[[Any], float]:
    def parse(value: Any) -> float:
        number = literal(value) if isinstance(value, str) else value
        usable = isinstance(number, int | float) and not isinstance(number, bool)
        if not usable or not math.isfinite(number) or number < 0 or (number == 0 and not zero):
            raise ValueError("a number, 0 or more" if zero else "a number above 0")
        return float(number)

    return parse


def parse_text(value: Any) -> str:
    text = os.fspath(value) if isinstance(value, os.PathLike) else str(value)
    if not text.strip():
        raise ValueError("some text")
    return str(text)


def parse_identifier(value: Any) -> str:
    if not str(value).isidentifier() or keyword.iskeyword(str(value)):
        raise ValueError("a variable's name, such as fast_model")
    return str(value)


def parse_texts(value: Any) -> tuple[str, ...]:
    return tuple(parse_text(item) for item in _items(value))


def _amount(value: Any) -> tuple[float, str]:
    """``1.5 GB`` as its number and its unit, in lower case."""
    found = re.fullmatch(r"\s*([\d_]*\.?\d+(?:e[-+]?\d+)?)\s*([a-z%]*)\s*", str(value).lower())
    return (float(found[1]), found[2]) if found else (math.nan, "")


def parse_fraction(value: Any) -> float:
    number, unit = _amount(value)
    fraction = number / 100 if unit == "%" else number
    if unit not in ("", "%") or not 0 < fraction < 1:
        raise ValueError("a fraction below 1 or a percentage, such as 0.01 or 1%")
    return fraction


@dataclass(frozen=True)
class MemoryLimit:
    """A limit on peak memory: either a size in bytes or a share of eager's peak."""

    size_bytes: float | None = None
    share_of_eager: float | None = None

    def in_bytes(self, eager_bytes: int) -> int:
        return int(self.size_bytes or (self.share_of_eager or 1) * eager_bytes)


def parse_memory(value: Any) -> MemoryLimit:
    number, unit = _amount(value)
    if unit == "%" and number > 0:
        return MemoryLimit(share_of_eager=number / 100)
    size_bytes = number * _BYTES.get(unit, math.nan)
    if not 0 < size_bytes < math.inf or (not unit and number < 1e6):  # 20 could be GB or percent
        raise ValueError("a size with its unit or a share of eager's peak, such as 20GB or 80%")
    return MemoryLimit(size_bytes=size_bytes)


def parse_patch(value: Any) -> str:
    if (path := parse_text(value)).lower().endswith((".py", ".ipynb")):
        raise ValueError("a path for the diff, such as fast.diff")
    return path


def parse_export(value: Any) -> str:
    path = parse_text(value)
    name, _, suffix = os.path.basename(path).rpartition(".")
    if suffix.lower() not in ("pt2", "bin", "onnx") and suffix != "py":
        raise ValueError(
            "a path that ends in .py for a module, .pt2 for a package, .onnx, or .bin for the "
            "caches"
        )
    needs = ("onnx", "onnxscript", "onnxruntime") if suffix.lower() == "onnx" else ()
    if missing := [name for name in needs if importlib.util.find_spec(name) is None]:
        raise SettingsError(
            f"An ONNX file needs the extra onnx. Run: pip install {' '.join(missing)}"
        )
    is_taken = name in (*sys.stdlib_module_names, "torch", "compile_magic") or keyword.iskeyword(
        name
    )
    if suffix == "py" and (is_taken or not name.isidentifier()):
        raise ValueError("a name that Python can import and has no module of, such as speedups.py")
    return path


def parse_implementations(value: Any) -> tuple[str | Callable[..., Any], ...]:
    items = value if isinstance(value, list | tuple) else [value]
    if not all(callable(item) or (isinstance(item, str) and item.strip()) for item in items):
        raise ValueError("a function or a module")
    return tuple(item for index, item in enumerate(items) if item not in items[:index])
