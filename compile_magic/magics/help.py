"""The text that ``?`` shows, and what Tab completes. Both come from the settings."""

from __future__ import annotations

import sys
import textwrap
from collections.abc import Mapping

from compile_magic.settings.flags import Flag, spelling, spellings

COMPILE_BENCH = """\
Does torch.compile make this faster, is the answer still right, and why?

    %%compile_bench --backend inductor
    model = torchvision.models.resnet18().eval()
    x = torch.randn(1, 3, 64, 64)
    with torch.no_grad():
        model(x)

    %compile_bench --mode default,reduce-overhead model(x)

The cell runs once, as ordinary code. Then the lines that are the model's work are repeated,
eager and compiled in turn, and all that the repeats changed is put back. It stands for:

    compiled = torch.compile(model)
    torch.testing.assert_close(compiled(x), model(x))
    %timeit model(x)
    %timeit compiled(x)

$name in a flag's value is that variable. %config CompileMagics sets defaults.
"""

SHOW_KERNELS = """\
Show the kernels that torch.compile generated: Triton on a GPU, C++ on a CPU.

    %show_kernels                      the latest compile, yours or %%compile_bench's
    %show_kernels RUN                  a label, a number, a Report or a saved .json file
    %show_kernels --kernel relu --stage ptx
    %show_kernels --variant max-autotune
    %show_kernels after --diff before

    %%show_kernels
    torch.compile(model)(x)            runs the cell, and shows what that compiled or launched
"""


def docstring(text: str, flags: Mapping[str, Flag]) -> str:
    entries = []
    for name, flag in flags.items():
        ways = ", ".join(spellings({name: flag})) + (f" {flag.metavar}" if flag.metavar else "")
        choices = (
            f" One of: {', '.join(flag.choices)}." if flag.choices and name != "backend" else ""
        )
        entries.append(
            f"  {ways}\n" + textwrap.indent(textwrap.fill(flag.help + choices, 80), " " * 6)
        )
    return f"{text}\nFlags:\n\n" + "\n".join(entries)


def completions(line: str, flags: Mapping[str, Flag], words: list[str]) -> list[str]:
    """The whole words that can end ``line``. ``words`` may stand where no flag's value does."""
    *before, word = line.replace("=", " ").split(" ")
    if word.startswith("-"):
        return [typed for typed in spellings(flags) if typed.startswith(word)]
    previous = next((typed for typed in reversed(before) if typed), "")
    name = next((name for name in flags if spelling(name) == previous), None)
    choices = (
        list(flags[name].choices) if name and name != "diff" and flags[name].metavar else words
    )
    if name == "backend" and "torch._dynamo" in sys.modules:
        choices += sys.modules["torch"].compiler.list_backends()
    last = word.rpartition(",")[2]
    return [choice for choice in dict.fromkeys(choices) if choice.startswith(last)]
