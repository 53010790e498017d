"""Take ``%time`` and ``%%time`` off the code under them, and say which lines they were on."""

from __future__ import annotations

import ast
import contextlib
from collections.abc import Callable


def _code_under_time(node: ast.AST) -> str | None:
    match node:
        case ast.Call(
            func=ast.Attribute(attr="run_line_magic" | "run_cell_magic"),
            args=[ast.Constant(value="time"), *_, ast.Constant(value=str(code))],
        ):
            return code
    return None


def untimed(text: str, transform: Callable[[str], str]) -> tuple[str, list[range]]:
    """Strip ``%time`` from transformed code, keeping line numbers; also return the timed lines."""
    lines, spans = text.split("\n"), []
    with contextlib.suppress(SyntaxError):  # it is reported when the cell runs
        for node in ast.walk(ast.parse(text)):
            if not isinstance(node, ast.Call) or (code := _code_under_time(node)) is None:
                continue
            if len(node.args) == 3:  # the cell magic
                blank = code[: len(code) - len(code.lstrip())].count("\n")
                head = "\n".join(lines[: node.lineno - 1] + ["#%%time"] + [""] * blank)
                text, inner = untimed(f"{head}\n{transform(code)}", transform)
                return text, [range(node.lineno, text.count("\n") + 2), *inner]
            ast.parse(code)
            start = lines[node.lineno - 1].encode()[: node.col_offset].decode()
            lines[node.lineno - 1] = start + code
            spans.append(range(node.lineno, node.lineno + 1))
        return "\n".join(lines), spans
    return text, []
