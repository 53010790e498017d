"""``--patch``: a unified diff that puts a variant's code into the user's own files."""

from __future__ import annotations

import ast
import collections
import difflib
import io
import os
import textwrap
import tokenize
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from compile_magic.backends.code import Code
from compile_magic.cell.instrument import names_read, names_written
from compile_magic.loop.homes import Home
from compile_magic.loop.places import Scope, spans
from compile_magic.measure.looped import NoPatch
from compile_magic.runtime.user_code import is_users
from compile_magic.step.source import Source

_IMPORTS = (ast.Import, ast.ImportFrom)
_DEFINITIONS = (ast.FunctionDef, ast.ClassDef)


class CannotPatch(Exception):
    def __init__(self, reason: NoPatch) -> None:
        self.reason = reason


@dataclass(frozen=True)
class _Edit:
    scope: Scope
    lines: range
    """Those that are replaced; if there are none, the text goes before its start."""
    text: str


def _top_names(scope: Scope) -> dict[str, ast.stmt]:
    """What a file's top level defines or imports, each with its statement."""
    found: dict[str, ast.stmt] = {}
    for node in scope.module.body:
        if isinstance(node, _IMPORTS):
            found |= {(a.asname or a.name).partition(".")[0]: node for a in node.names}
        elif isinstance(node, _DEFINITIONS):
            found[node.name] = node
    return found


def _start_of(node: ast.stmt, scope: Scope) -> int:
    """A statement's first line, with its decorators and the comment above it."""
    line, rows = [*getattr(node, "decorator_list", []), node][0].lineno, scope.text.split("\n")
    while line > 2 and rows[line - 2].lstrip().startswith("#"):
        line -= 1
    return int(line)


def _indented_as(text: str, line: int, scope: Scope) -> str:
    row = scope.text.split("\n")[line - 1]
    indent = row[: len(row) - len(row.lstrip())]
    if "\t" in indent:
        rows = ((len(r) - len(r.lstrip(" ")), r.lstrip(" ")) for r in text.split("\n"))
        text = "\n".join("\t" * (width // 4) + " " * (width % 4) + rest for width, rest in rows)
    return textwrap.indent(text, indent)


def _imports(code: Code, text: str, scope: Scope) -> Iterator[_Edit]:
    """Those that some text needs and its file lacks. They go after the file's first imports."""
    used = {node.id for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Name)}
    wanted = dict.fromkeys(["import torch", *code.imports])
    lines = [line for line in wanted if line.split()[-1] in used - _top_names(scope).keys()]
    body = scope.module.body
    start = next((i for i, node in enumerate(body) if isinstance(node, _IMPORTS)), None)
    if start is None:
        after = (
            spans(body[0]).stop if ast.get_docstring(scope.module) else _start_of(body[0], scope)
        )
    else:
        end = next((i for i in range(start, len(body)) if not isinstance(body[i], _IMPORTS)), 0)
        after = spans(body[end - 1]).stop
    if lines:
        yield _Edit(scope, range(after, after), "\n".join(lines))


def _in_its_class(definition: str, scope: Scope) -> _Edit | None:
    """The edit for a function that is then made a method, as by ``Agent.update = update``."""
    match ast.parse(definition).body:
        case [
            ast.FunctionDef(name=name) as new,
            ast.Assign(targets=[ast.Attribute(value=ast.Name(id=kind), attr=method)]),
        ]:
            members = getattr(_top_names(scope).get(kind), "body", ())
            old = next((own for own in members if getattr(own, "name", "") == method), None)
            if old is None:
                raise CannotPatch(NoPatch.NO_PLACE)
            text = Source.of(definition, [new]).text.replace(f"def {name}(", f"def {method}(", 1)
            return _Edit(scope, spans(old), _indented_as(text, old.lineno, scope))
    return None


def _at_the_top(code: Code, scope: Scope, near: int) -> tuple[list[_Edit], list[str]]:
    """The edits for what must be global since a function reads it, and the lines that are left."""
    known = _top_names(scope)
    edits, blocks, own = [], [], set[str]()
    for text in code.definitions:
        node = ast.parse(text).body[0]
        name = getattr(node, "name", "")
        if method := _in_its_class(text, scope):
            edits.append(method)
        elif isinstance(old := known.get(name), ast.FunctionDef):
            edits.append(_Edit(scope, spans(old), text))
        elif name or names_read(node) <= known.keys():
            blocks.append(text)
            own |= {name} | names_written(node)
        else:
            raise CannotPatch(NoPatch.NO_PLACE)
    modules = {line.split()[-1] for line in code.imports} | {"torch"}
    names = {line: names_read(ast.parse(line).body[0]) for line in code.lines}
    lines = [line for line in code.lines if names[line] <= {*known, *own, *modules}]
    if blocks or lines:
        holder = next(node for node in scope.module.body if near in spans(node))
        needed = (known[name] for line in lines for name in names[line] if name in known)
        last = max(needed, key=lambda node: node.lineno, default=None)
        text = "\n\n\n".join(filter(None, [*blocks, "\n".join(lines)]))
        if last is None or last.lineno < holder.lineno:
            line, text = _start_of(holder, scope), f"{text}\n\n"
        else:
            line, text = spans(last).stop, f"\n\n{text}"
        edits.append(_Edit(scope, range(line, line), text))
    return edits, [line for line in code.lines if line not in lines]


def _edits(code: Code, home: Home, scope: Scope, source: Source | None) -> Iterator[_Edit]:
    """``scope`` holds the step, whose lines are ``source``."""
    own, rest = list[_Edit](), [*code.definitions, *code.lines]
    redefines = any(getattr(ast.parse(d).body[0], "name", "") in _top_names(scope) for d in rest)
    if scope.is_function or redefines or any(_in_its_class(d, scope) for d in code.definitions):
        own, rest = _at_the_top(code, scope, scope.node.lineno if scope.is_function else home.line)
    if code.step is not None:
        if source is None:
            raise CannotPatch(NoPatch.NO_PLACE)
        first = source.first_line
        own.append(_Edit(scope, source.numbers, _indented_as(code.step, first, scope)))
    texts = collections.defaultdict(list, {scope.filename: [textwrap.dedent(e.text) for e in own]})
    if rest:
        assigned = {name for text in rest for name in names_written(ast.parse(text).body[0])}
        own_names = {n for node in home.scope.statements for n in names_written(node)}
        arguments = {n.arg for n in ast.walk(home.scope.node) if isinstance(n, ast.arg)}
        if home.scope.is_function and assigned - own_names - arguments:
            raise CannotPatch(NoPatch.NO_PLACE)  # it would hide a global
        statement = next(node for node in home.scope.statements if node.lineno == home.line)
        line, text = _start_of(statement, home.scope), "\n".join(rest)
        own.insert(
            0, _Edit(home.scope, range(line, line), _indented_as(text, home.line, home.scope))
        )
        texts[home.scope.filename].append(text)
    for where in {scope.filename: scope, home.scope.filename: home.scope}.values():
        yield from _imports(code, "\n".join(texts[where.filename]), where)
    yield from own


def _diff(scope: Scope, edits: list[_Edit], folder: str) -> bytes:
    if not os.path.isfile(scope.filename) or not is_users(scope.filename):
        raise CannotPatch(NoPatch.NOT_A_FILE)
    content = Path(scope.filename).read_bytes()
    encoding = tokenize.detect_encoding(io.BytesIO(content).readline)[0]
    if content.decode(encoding).splitlines() != scope.text.splitlines():
        raise CannotPatch(NoPatch.FILE_CHANGED)
    old = content.splitlines(keepends=True)
    new, end = list(old), "\r\n" if old[0].endswith(b"\r\n") else "\n"
    mark = content[:3] if encoding == "utf-8-sig" else b""
    new[0], encoding = new[0].removeprefix(mark), encoding.removesuffix("-sig")
    in_order = sorted(edits, key=lambda edit: (edit.lines.start, len(edit.lines)))
    for edit in reversed(in_order):
        if edit.lines.start > len(new) and not new[-1].endswith(b"\n"):
            new[-1] += end.encode()
        rows = [(row + end).encode(encoding) for row in edit.text.split("\n")]
        new[edit.lines.start - 1 : edit.lines.stop - 1] = rows
    new[0] = mark + new[0]
    try:
        ast.parse(b"".join(new))
    except SyntaxError:
        raise CannotPatch(NoPatch.NO_PLACE) from None
    path = os.fsencode(os.path.relpath(scope.filename, folder).replace(os.sep, "/"))
    path += b"\t" if b" " in path else b""
    lines = difflib.diff_bytes(difflib.unified_diff, old, new, b"a/" + path, b"b/" + path)
    no_end = b"\n\\ No newline at end of file\n"
    return b"".join(line if line.endswith(b"\n") else line + no_end for line in lines)


def patch_for(code: Code, home: Home, scope: Scope, source: Source | None, folder: str) -> bytes:
    """Raises CannotPatch. The diff's paths start from ``folder``."""
    files: dict[str, list[_Edit]] = collections.defaultdict(list)
    for edit in _edits(code, home, scope, source):
        files[edit.scope.filename].append(edit)
    return b"".join(_diff(edits[0].scope, edits, folder) for edits in files.values())
