"""Edit the user's own lines as text, so that their comments and layout stay."""

from __future__ import annotations

import ast
import contextlib
import io
import textwrap
import tokenize
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any


def free_name(name: str, taken: Container[str]) -> str:
    """The name, with a number after it if it is taken."""
    numbered = (f"{name}_{number}" for number in range(2, 10_000))
    return next(n for n in (name, *numbered) if n not in taken)


@dataclass(frozen=True)
class Source:
    """Whole lines of a cell or file, indented as they are there."""

    text: str
    first_line: int = 1

    @classmethod
    def of(cls, whole: str, statements: Sequence[ast.stmt]) -> Source:
        first, last = statements[0].lineno, statements[-1].end_lineno
        return cls("\n".join(whole.split("\n")[first - 1 : last]), first)

    def __str__(self) -> str:
        return textwrap.dedent(self.text)

    @property
    def numbers(self) -> range:
        """Those of its lines."""
        return range(self.first_line, self.first_line + self.text.count("\n") + 1)

    @property
    def indent(self) -> str:
        """That of its first statement."""
        rows = (row for row in self.text.split("\n") if row.strip()[:1] not in ("", "#"))
        return (row := next(rows, ""))[: len(row) - len(row.lstrip())]

    def between(self, first: int, last: int) -> Source:
        rows = self.text.split("\n")[first - self.first_line : last + 1 - self.first_line]
        return Source("\n".join(rows), first)

    def with_rows(self, first: int, last: int, parts: Iterable[Source]) -> Source:
        """A copy with some texts in place of the lines from ``first`` to ``last``."""
        rows = self.text.split("\n")
        rows[first - self.first_line : last + 1 - self.first_line] = (own.text for own in parts)
        return replace(self, text="\n".join(rows))

    def comments(self) -> dict[int, str]:
        """By their line's number."""
        found = {}
        with contextlib.suppress(tokenize.TokenError, SyntaxError):  # its last line may go on
            for token in tokenize.generate_tokens(io.StringIO(self.text).readline):
                if token.type == tokenize.COMMENT:
                    found[token.start[0] + self.first_line - 1] = token.string
        return found

    def with_lines(self, first: Any, last: Any, lines: Sequence[str]) -> Source:
        """A copy with ``lines`` in place of all from the start of one node to another's end."""
        rows = self.text.encode().split(b"\n")  # a node's columns count bytes
        top, bottom = first.lineno - self.first_line, last.end_lineno - self.first_line
        before, after = rows[top][: first.col_offset], rows[bottom][last.end_col_offset :]
        joint = b"; " if before.strip() else b"\n" + before
        rows[top : bottom + 1] = [before + joint.join(map(str.encode, lines)) + after]
        return replace(self, text=b"\n".join(rows).decode())

    def with_expression(self, old: str, new: str) -> Source:
        """A copy with ``new`` wherever the expression ``old`` is read."""
        source, wanted = Source(str(self)), ast.dump(ast.parse(f"({old})", mode="eval").body)
        nodes = (node for node in ast.walk(ast.parse(source.text)) if isinstance(node, ast.expr))
        found = (node for node in nodes if ast.dump(node) == wanted)
        for node in sorted(found, key=lambda node: (-node.lineno, -node.col_offset)):
            source = source.with_lines(node, node, [new])
        return source

    def inside(self, context: str) -> Source:
        return Source(f"with {context}:\n{textwrap.indent(str(self), '    ')}")
