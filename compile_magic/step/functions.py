"""Make a function of the user's own statements, which keep their file and lines."""

from __future__ import annotations

import ast
import types
from collections.abc import Sequence
from typing import Any


def code_of(
    name: str, parameters: Sequence[str], body: list[ast.stmt], filename: str
) -> types.CodeType:
    definition: Any = ast.parse(f"def {name}({', '.join(parameters)}): pass").body[0]
    ast.increment_lineno(definition, body[0].lineno - 1)
    definition.body, definition.end_lineno = body, max(s.end_lineno or 0 for s in body)
    module = ast.fix_missing_locations(ast.Module([definition], []))
    consts = compile(module, filename, "exec", dont_inherit=True).co_consts
    return next(const for const in consts if isinstance(const, types.CodeType))
