"""A generated kernel as the text of a cell, and that text as a kernel again. Pure parsing.

A C++ cell is the kernel's source. A Triton cell is ``launch = {...}`` and the ``@triton.jit``
functions: Inductor's imports and decorator are taken off, and put back for the build.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

from compile_magic.compiler.inductor.wrapper import Definition, literal
from compile_magic.errors import unknown
from compile_magic.report.model import Scalar

_OPTIONS = ("num_warps", "num_stages")
_TUNERS_OFF = {"coordinate_descent_tuning": False, "combo_tuning_groups": None}
_SIGNATURE = re.compile(r'extern "C"[^(]*?\bkernel\s*\((.*?)\)\s*\{', re.S)


class BuildError(Exception):
    """Code that does not build. ``line`` counts from the first line under the magic."""

    def __init__(self, message: str, line: int | None = None, detail: str = "") -> None:
        super().__init__(message, line, detail)
        self.message, self.line, self.detail = message, line, detail

    def __str__(self) -> str:
        return self.message


class Use(Enum):
    """What the original's text shows that it does with an argument."""

    READS = auto()
    WRITES = auto()
    """Writes and never reads, so what the buffer held before does not matter."""
    MAY_DO_BOTH = auto()
    UNKNOWN = auto()
    """An argument of a template or a user's kernel: an input if the original leaves it as is."""
    SCRATCH = auto()
    """Locks and partial results, which must start as they were given, and end as they may."""


@dataclass(frozen=True)
class Parameter:
    name: str
    use: Use


@dataclass(frozen=True)
class Original:
    """A generated kernel, with all that is needed to build it as the model had it."""

    definition: Definition
    launch: Mapping[str, Scalar] = field(default_factory=dict)
    """The launch configuration that the autotuner chose; empty if that is not known."""
    options: Mapping[str, Any] = field(default_factory=dict)
    """Inductor's options for the C++ compiler."""


@dataclass(frozen=True)
class Module:
    """The text that is built."""

    source: str
    lines: Mapping[int, int] = field(default_factory=dict)
    """For Triton, the cell's line behind each of the source's."""


def _call(definition: Definition) -> ast.Call:
    """The call that builds a kernel. Raises LookupError, saying why, if it cannot build alone."""
    match ast.parse(definition.setup).body:
        case [ast.Assign(value=ast.Call(func=ast.Attribute(attr="cpp_pybinding" | "triton")) as c)]:
            return c
        case []:
            raise LookupError("it is a part of a C++ wrapper; compile without cpp_wrapper")
    raise LookupError("only Triton and C++ kernels can be")


def builder_argument(definition: Definition) -> Any:
    """The types of a C++ kernel's arguments, or the name of a Triton kernel's function."""
    return ast.literal_eval(_call(definition).args[0])


def _function(tree: ast.Module, name: str) -> ast.FunctionDef | None:
    found = (s for s in reversed(tree.body) if isinstance(s, ast.FunctionDef) and s.name == name)
    return next(found, None)


@dataclass(frozen=True)
class _Triton:
    """The parts of a Triton kernel's source."""

    header: list[str]
    body: list[str]
    function: ast.FunctionDef
    decorator: ast.Call

    @property
    def keywords(self) -> dict[str, str]:
        return {k.arg or "": ast.unparse(k.value) for k in self.decorator.keywords}


def _triton(definition: Definition) -> _Triton:
    tree, lines = ast.parse(definition.source), definition.source.split("\n")
    function = _function(tree, builder_argument(definition))
    if function is None or not isinstance(decorator := function.decorator_list[0], ast.Call):
        raise LookupError("its source has a form that this version does not know")
    first = next(s for s in tree.body if not isinstance(s, ast.Import | ast.ImportFrom | ast.Expr))
    start = min(node.lineno for node in (first, *getattr(first, "decorator_list", ()))) - 1
    body = lines[start : decorator.lineno - 1] + lines[decorator.end_lineno :]
    return _Triton(lines[:start], body, function, decorator)


def _names(function: ast.FunctionDef) -> list[str]:
    return [argument.arg for argument in function.args.args]


def _constants(function: ast.FunctionDef) -> list[str]:
    return [a.arg for a in function.args.args if "constexpr" in ast.unparse(a).partition(":")[2]]


def _use(name: str, body: str) -> Use:
    if name.startswith(("ws_ptr", "sem_ptr")):
        return Use.SCRATCH
    if name.startswith("in_ptr"):
        return Use.READS
    if "out_ptr" not in name:
        return Use.UNKNOWN
    stores = re.findall(rf"\bstore\({name}\b|^\s*{name}\[.*?\] = ", body, re.M)
    only_stored = name.startswith("out_ptr") and len(stores) == len(
        re.findall(rf"\b{name}\b", body)
    )
    return Use.WRITES if only_stored else Use.MAY_DO_BOTH


def parameters(definition: Definition) -> list[Parameter]:
    """The kernel's parameters that a launch passes, in order."""
    if definition.language == "triton":
        function = _triton(definition).function
        passed = (name for name in _names(function) if name not in _constants(function))
        body = "\n".join(map(ast.unparse, function.body))
        return [Parameter(name, _use(name, body)) for name in passed]
    if (found := _SIGNATURE.search(definition.source)) is None:
        raise LookupError("its source has a form that this version does not know")
    body = definition.source[found.end() :]
    declared = [text.split() for text in found[1].split(",") if text.strip()]
    return [
        Parameter(words[-1], Use.READS if words[0] == "const" else _use(words[-1], body))
        for words in declared
    ]


def cell_text(original: Original) -> str:
    """The text of a ``%%try_kernel`` cell. Raises LookupError, saying why, if there is none."""
    definition = original.definition
    _call(definition)
    if definition.language == "cpp":
        return definition.source
    settings = ", ".join(f'"{key}": {value!r}' for key, value in original.launch.items())
    hint = "" if settings else "  # empty: Inductor tunes it"
    return f"launch = {{{settings}}}{hint}\n\n" + "\n".join(_triton(definition).body)


def identity(definition: Definition) -> tuple[str, str]:
    """Equal for kernels that can stand in for each other: their arguments' types, and their code.

    The name is left out, since its number shifts when the graph around the kernel changes.
    """
    given = builder_argument(definition)
    if definition.language == "cpp":
        return str(given), definition.source.replace(definition.name, "kernel")
    parts = _triton(definition)
    return parts.keywords["triton_meta"], "\n".join(parts.body).replace(given, "kernel")


def _launch(tree: ast.Module, original: Original, names: list[str]) -> dict[str, Any]:
    for statement in reversed(tree.body):
        if isinstance(statement, ast.Assign) and ast.unparse(statement.targets[0]) == "launch":
            break
    else:
        return dict(original.launch)
    try:
        launch = dict(ast.literal_eval(statement.value))
    except (ValueError, TypeError):
        example = '{"XBLOCK": 256, "num_warps": 4}'
        raise BuildError(f"launch takes plain values, as in {example}", statement.lineno) from None
    known = {*original.launch, *names, *_OPTIONS, "grid"}
    for key, value in launch.items():
        sizes = value if key == "grid" and isinstance(value, tuple | list) else [value]
        if key not in known:
            raise BuildError(unknown("launch setting", str(key), known), statement.lineno)
        if key == "grid" and not (len(sizes) == 3 and all(type(n) is int and n > 0 for n in sizes)):
            raise BuildError("grid takes three counts, as in (8, 1, 1)", statement.lineno)
    return {**original.launch, **launch} if launch else {}


def _decorator(parts: _Triton, launch: Mapping[str, Any]) -> str:
    """Inductor's decorator, with its search for a configuration replaced by ``launch``."""
    if not launch:
        return "@" + ast.unparse(parts.decorator)
    config = {key: value for key, value in launch.items() if key != "grid"}
    meta: dict[str, Any] = dict(_TUNERS_OFF)
    if "grid" in launch:
        meta.update(grid_type="FixedGrid", fixed_grid=list(launch["grid"]))
    keywords = parts.keywords
    shared = (
        f"filename=__file__, triton_meta={keywords['triton_meta']}, "
        f"inductor_meta={keywords['inductor_meta']} | {meta!r}"
    )
    if ast.unparse(parts.decorator.func).endswith("user_autotune"):
        return (
            f"@triton_heuristics.user_autotune(configs=[{config!r}], {shared}, custom_kernel=True)"
        )
    return f"@triton_heuristics.fixed_config(config={config!r}, {shared})"


def _triton_module(original: Original, text: str) -> Module:
    parts = _triton(original.definition)
    name, names = parts.function.name, _names(parts.function)
    try:
        tree = ast.parse(text)
    except SyntaxError as error:
        raise BuildError(f"SyntaxError: {error.msg}", error.lineno) from None
    alike = (
        s for s in reversed(tree.body) if isinstance(s, ast.FunctionDef) and _names(s) == names
    )
    function = _function(tree, name) or next(alike, None)
    if function is None or not function.decorator_list:
        raise BuildError(f"the cell must define {name}, under @triton.jit.")
    if _names(function) != names:
        raise BuildError(
            f"The model calls it with ({', '.join(names)}), so its parameters must stay those. "
            "Define a constant in the body, as NAME: tl.constexpr = 4.",
            function.lineno,
        )
    decorator = _decorator(parts, _launch(tree, original, _constants(parts.function)))
    numbered: list[tuple[int | None, str]] = list(enumerate(text.split("\n"), 1))
    heading = re.sub(r"def\s+\w+", f"def {name}", numbered[function.lineno - 1][1], count=1)
    numbered[function.lineno - 1] = (function.lineno, heading)  # the wrapper asks for this name
    numbered.insert(function.decorator_list[0].lineno - 1, (None, decorator))
    numbered[:0] = [(None, line) for line in parts.header]
    lines = {index: line for index, (line, _) in enumerate(numbered, 1) if line is not None}
    return Module("\n".join(code for _, code in numbered), lines)


def _check_cpp_signature(definition: Definition, text: str) -> None:
    """Check the parameter count, or C++ would convert a size or fail in our hidden bindings."""
    found = _SIGNATURE.search(text)
    if found is None:
        raise BuildError('the cell must define the function extern "C" void kernel(...).')
    types = builder_argument(definition)
    declared = re.sub(r"//.*|/\*.*?\*/", "", found[1])
    if len([part for part in declared.split(",") if part.strip()]) != len(types):
        raise BuildError(
            f"The model calls it with ({', '.join(types)}), so its parameters must stay those.",
            text.count("\n", 0, found.start()) + 1,
        )


def module_of(original: Original, text: str) -> Module:
    """A cell's text, ready to be built. Raises BuildError."""
    if original.definition.language == "triton":
        return _triton_module(original, text)
    _check_cpp_signature(original.definition, text)
    return Module(text)


def redefined(definition: Definition, source: str, builder: Any) -> str:
    """The wrapper's statement that builds ``definition``, for another source."""
    call = _call(definition)
    keywords = "".join(f", {ast.unparse(keyword)}" for keyword in call.keywords)
    return f"{definition.name} = {ast.unparse(call.func)}({builder!r}, {literal(source)}{keywords})"
