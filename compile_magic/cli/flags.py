"""The magic's flags, and those that describe a named model, for argparse."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Collection
from typing import Any

from compile_magic.models.spec import DTYPES, SIZES, Setup
from compile_magic.settings import Settings
from compile_magic.settings.flags import flags_of, spelling

_SHORT_DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}


def add_settings(parser: argparse.ArgumentParser, *, without: Collection[str]) -> None:
    group = parser.add_argument_group("as in %%compile_bench")
    for name, flag in flags_of(Settings).items():
        if name in without:
            continue
        how: dict[str, Any] = {
            "action": "append" if flag.repeatable or flag.if_repeated else "store"
        }
        if flag.metavar is None:
            how = {"action": argparse.BooleanOptionalAction if flag.negatable else "store_true"}
        else:
            how["metavar"] = flag.metavar
        choices = f" Such as: {', '.join(flag.choices)}." if flag.choices else ""
        ways = [spelling(name), *([f"-{flag.short}"] if flag.short else [])]
        group.add_argument(
            *ways, default=None, help=(flag.help + choices).replace("%", "%%"), **how
        )


def typed_settings(arguments: argparse.Namespace) -> dict[str, Any]:
    """The settings that were given on the command line, ready for ``Settings.parse``."""
    given = {}
    for name, flag in flags_of(Settings).items():
        if (value := getattr(arguments, name, None)) is None:
            continue
        if flag.if_repeated and len(value) > 1:
            print(f"compile-magic: {flag.if_repeated}", file=sys.stderr)
        given[name] = value[-1] if flag.if_repeated else value
    return given


def add_model_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("for a named model")
    group.add_argument("--device", help="Such as cpu or cuda:1. Default: the GPU, if there is one.")
    group.add_argument(
        "--dtype",
        type=lambda text: _SHORT_DTYPES.get(text, text),
        choices=DTYPES,
        help="Of the weights and inputs. Default: float32.",
    )
    for name, text in SIZES.items():
        group.add_argument(spelling(name), metavar="N", help=text)
    group.add_argument(
        "--pretrained",
        action="store_true",
        help="Download the weights. Without it, or with no network, they are random.",
    )


def model_flags_given(arguments: argparse.Namespace) -> list[str]:
    names = ("device", "dtype", *SIZES, "pretrained")
    return [spelling(name) for name in names if getattr(arguments, name)]


def setup_of(arguments: argparse.Namespace) -> Setup:
    dtype = arguments.dtype or "float32"
    return Setup(device=arguments.device, dtype=dtype, pretrained=arguments.pretrained)


def sizes_of(arguments: argparse.Namespace) -> dict[str, Any]:
    return {name: getattr(arguments, name) for name in SIZES}
