"""Split a file that Inductor wrote into its kernels and its launches. Pure parsing."""

from __future__ import annotations

import ast
import functools
import itertools
import re
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass, replace

from compile_magic.report.model import Language

_COMMENT = re.compile(r"Source Nodes: \[(.*?)\], Original ATen: \[(.*?)\]")
_LIBRARIES = ("extern_kernels.", "torch.ops.", "aten.", "inductor_ops.", "_quantized.")
_METAL = ("async_compile.metal", "compile_mps_shader")  # the second on older torch
_CACHE_IMPORT = "from torch._inductor.runtime.runtime_utils import cache_dir"
_OWN_FILE = re.compile(r"filename=os\.path\.join\(cache_dir\(\), [^)]*\)")
_METHOD = re.compile(r"\.(run|generated_kernel)$")
_BODY = ("def ", 'extern "C"', "kernel void ")
_NO_KERNEL = re.compile(
    r"aten\.(view|reshape|_unsafe_view|alias|set_|sym_\w+|_assert\w+|view_as_\w+)\b|resize_storage"
)


@dataclass(frozen=True)
class Definition:
    """A generated kernel's code."""

    name: str
    language: Language
    source: str
    setup: str
    """A statement that builds it."""
    text: str = ""
    """How the wrapper defines it: by that statement, or from torch 2.16 on, as plain code."""

    @property
    def is_users(self) -> bool:
        """Whether it is a hand-written Triton kernel, which Inductor only builds and launches."""
        return "@triton_heuristics.user_autotune(" in self.source


@dataclass(frozen=True)
class Launch:
    """A statement that starts a generated kernel or calls a library."""

    line: int
    name: str
    language: Language
    code: str
    names: tuple[str, ...]
    """The variables that it mentions, those that it assigns first."""
    source_nodes: tuple[str, ...]
    aten_ops: tuple[str, ...]
    callee: str = ""
    """The function that it calls, as the wrapper spells it."""
    subgraph: str | None = None
    """For a launch in ``torch.cond`` or a nested region, the wrapper's function that holds it."""
    choices: tuple[str, ...] = ()
    """With ``triton.multi_kernel``, the kernels of which the quickest is run."""
    is_users: bool = False


@dataclass(frozen=True)
class Parsed:
    definitions: dict[str, Definition]
    launches: list[Launch]
    """The wrapper's launches, in the order in which they run."""
    is_native: bool
    """True for the C++ wrapper, whose launches are not Python statements."""


def _definition(statement: ast.stmt, lines: list[str]) -> Definition | None:
    match statement:
        case ast.Assign(targets=[ast.Name(id=name)], value=ast.Call(func=builder, args=args)):
            built_by = ast.unparse(builder)
            texts = [a.value for a in args if isinstance(a, ast.Constant)]
            is_kernel = built_by.startswith("async_compile.") and "multi_kernel" not in built_by
            if not ((is_kernel or built_by in _METAL) and texts and isinstance(texts[-1], str)):
                return None
            language: Language = "metal" if built_by in _METAL else "triton"
            if built_by.startswith(("async_compile.cpp", "async_compile.cuda")):
                language = "cpp"
            source = textwrap.dedent(texts[-1]) if language == "metal" else texts[-1]
            setup = "\n".join(lines[statement.lineno - 1 : statement.end_lineno])
            return Definition(name, language, source.strip("\n") + "\n", setup, setup)
    return None


def _is_kernels_code(statement: ast.stmt) -> bool:
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        return bool(statement.decorator_list)
    return not any(getattr(node, "id", "") == "async_compile" for node in ast.walk(statement))


def _defined_as_code(body: list[ast.stmt], lines: list[str]) -> Iterator[Definition]:
    """The kernels pasted into the wrapper as whole modules, each told where its own file is."""
    starts = [i for i, s in enumerate(body) if lines[s.lineno - 1] == _CACHE_IMPORT]
    for start, end in itertools.pairwise([*starts, len(body) + 1]):
        own = list(itertools.takewhile(_is_kernels_code, body[start + 1 : end - 1]))
        for function in (s for s in own if isinstance(s, ast.FunctionDef)):
            if ast.unparse(function.decorator_list[0]).startswith("triton_heuristics."):
                text = "\n".join(lines[body[start - 1].lineno - 1 : own[-1].end_lineno])
                source = "\n".join(lines[own[0].lineno - 1 : own[-1].end_lineno]) + "\n"
                source = _OWN_FILE.sub("filename=__file__", source)
                name = function.name
                setup = f"{name} = async_compile.triton({name!r}, {literal(source)})"
                yield Definition(name, "triton", source, setup, text)


def literal(source: str) -> str:
    """Source code as a Python string literal that can still be read."""
    is_plain = "'''" not in source and "\r" not in source and source.endswith("\n")
    return f"r'''\n{source}'''" if is_plain else repr(source)


def _choices(statement: ast.stmt) -> tuple[str, tuple[str, ...]] | None:
    match statement:
        case ast.Assign(
            targets=[ast.Name(id=name)],
            value=ast.Call(
                func=ast.Attribute(attr="multi_kernel"), args=[_, ast.List(elts=kernels), *_]
            ),
        ):
            return name, tuple(map(ast.unparse, kernels))
    return None


def launch_call(statement: ast.stmt) -> ast.Call | None:
    """The call that a statement consists of."""
    if isinstance(statement, ast.Expr | ast.Assign) and isinstance(statement.value, ast.Call):
        return statement.value
    return None


def _comment_above(lines: list[str], line: int) -> tuple[tuple[str, ...], tuple[str, ...]]:
    for text in reversed(lines[max(line - 8, 0) : line - 1]):
        if found := _COMMENT.search(text):
            nodes, ops = (tuple(filter(None, part.split(", "))) for part in found.groups())
            return nodes, tuple(op.removeprefix("aten.") for op in ops)
        if any(start in text for start in (".run(", "generated_kernel", *_LIBRARIES[:2])):
            if "assert_" not in text:
                break
    return (), ()


class _Reader:
    def __init__(self, code: str) -> None:
        self.lines = code.split("\n")
        tree = ast.parse(code)
        found = [_definition(statement, self.lines) for statement in tree.body]
        found += _defined_as_code(tree.body, self.lines)
        self.definitions = {d.name: d for d in found if d is not None}
        self.choices = dict(filter(None, map(_choices, tree.body)))
        classes = [statement for statement in tree.body if isinstance(statement, ast.ClassDef)]
        self.functions = {
            function.name: function
            for body in (tree.body, *(owner.body for owner in classes))
            for function in body
            if isinstance(function, ast.FunctionDef)
        }

    def launches(self, body: list[ast.stmt], subgraph: str | None = None) -> Iterator[Launch]:
        for statement in body:
            for block in ("body", "orelse"):
                yield from self.launches(getattr(statement, block, []), subgraph)
            if (call := launch_call(statement)) is None:
                continue
            callee = re.sub(r"self\.partitions\[(\d+)\]", r"partition_\1", ast.unparse(call.func))
            if callee in self.functions:
                inner = subgraph if callee.startswith("partition_") else callee
                yield from self.launches(self.functions[callee].body, inner)
                continue
            choices = self.choices.get(callee.removesuffix(".run"), ())
            if named := self._name(choices[0] if choices else callee):
                variables = (n.id for n in ast.walk(statement) if isinstance(n, ast.Name))
                code = self.lines[statement.lineno - 1].strip()
                comment = _comment_above(self.lines, statement.lineno)
                yield Launch(
                    statement.lineno,
                    *named,
                    code,
                    tuple(variables),
                    *comment,
                    callee,
                    subgraph,
                    choices,
                    named[0] in self.definitions and self.definitions[named[0]].is_users,
                )

    def _name(self, callee: str) -> tuple[str, Language] | None:
        if definition := self.definitions.get(_METHOD.sub("", callee)):
            return definition.name, definition.language
        if callee.startswith(_LIBRARIES) and not _NO_KERNEL.search(callee):
            return callee.removeprefix("torch.ops.").removesuffix(".default"), "extern"
        if re.fullmatch(r"\w+\.copy_", callee):
            return "aten.copy_", "extern"
        return None


def _native(code: str, definitions: dict[str, Definition]) -> Parsed:
    """Parse a C++ wrapper, by searching its text for kernels and calls."""
    definitions = dict(definitions)
    for found in re.finditer(r'^extern "C"\s+void\s+(cpp_\w+)\(.*?^}\n', code, re.M | re.S):
        definitions[found[1]] = Definition(found[1], "cpp", found[0], "")
    for found in re.finditer(r"async_compile\.triton\('(\w+)', '''\n(.*?)'''", code, re.S):
        definitions.setdefault(found[1], Definition(found[1], "triton", found[2], ""))
    launches, lines = [], code.split("\n")
    start = max((i for i, text in enumerate(lines) if "inductor_entry_impl(" in text), default=0)
    start = min(
        (i for i, text in enumerate(lines) if "void inductor_entry_impl" in text), default=start
    )
    for number, text in enumerate(lines[start:], start + 1):
        generated = re.match(r"\s+(?:call_)?(\w+)\(", text)
        library = re.search(r"aoti_torch_(?:cpu|cuda|xpu)_(?!guard|stream)(\w+?)(?:_out)?\(", text)
        if generated and (definition := definitions.get(generated[1])):
            name, language = definition.name, definition.language
        elif library:
            name, language = f"aten.{library[1]}", "extern"
        else:
            continue
        names = tuple(re.findall(r"\bbuf\d+", text))
        launch = Launch(number, name, language, text.strip(), names, *_comment_above(lines, number))
        launches.append(
            replace(launch, is_users=name in definitions and definitions[name].is_users)
        )
    return Parsed(definitions, launches, is_native=True)


@functools.lru_cache(maxsize=16)
def parse(code: str) -> Parsed:
    reader = _Reader(code)
    if "CppWrapperCodeCache" in code:
        return _native(code, reader.definitions)
    launches = list(reader.launches(reader.functions["call"].body))
    return Parsed(reader.definitions, launches, is_native=False)


def body_line(definition: Definition) -> int:
    """The line where a kernel's imports and decorators end."""
    lines = definition.source.split("\n")
    starts = (i for i, text in enumerate(lines, 1) if text.startswith(_BODY))
    own = (i for i, text in enumerate(lines, 1) if text.startswith(f"def {definition.name}"))
    return next(own, next(starts, 1))
