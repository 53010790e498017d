"""Add calls to a recorder to a cell's top-level code, without changing what it does.

The recorder is a constant of the compiled code, so no name enters the user's namespace. Every
call is still made from the cell's own frame, on its own line, so tracebacks look as usual.
"""

from __future__ import annotations

import ast
import copy
import types
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from compile_magic.step.surroundings import called_name

_PLACEHOLDER = "compile-magic's recorder"
SIMPLE = (ast.Expr, ast.Assign, ast.AugAssign, ast.AnnAssign)
LOOPS = (ast.For, ast.While)
TESTS = (ast.Assert, ast.If)
BLOCKS = (*LOOPS, ast.With, ast.If, ast.Try, ast.Match)
GROWING = ("append", "appendleft", "extend", "insert")
_OWN_SCOPE = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda, ast.GeneratorExp)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
# These use up a generator at once. Any other might keep it, and our hooks, past the cell's end.
_CONSUMERS = ("sum", "list", "tuple", "set", "dict", "max", "min", "all", "any", "sorted", "extend")


@dataclass
class Cell:
    """A parsed cell. Each node has a number, which its copies keep."""

    source: str
    filename: str
    tree: ast.Module
    around: ast.AST | None = None
    """The function or module that its statements were taken from, if they are only a part."""
    nodes: list[ast.AST] = field(default_factory=list)
    parents: dict[int, ast.AST] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for node in ast.walk(self.tree):
            if isinstance(node, ast.stmt | ast.expr):
                vars(node)["number"] = len(self.nodes)
                self.nodes.append(node)
            self.parents.update({id(child): node for child in ast.iter_child_nodes(node)})

    def ancestors(self, node: ast.AST) -> Iterator[ast.AST]:
        """The nodes that hold this one, from the inside out."""
        while parent := self.parents.get(id(node)):
            yield (node := parent)

    def holders(self, numbers: Iterable[int]) -> set[int]:
        """The numbers of these nodes, and of all that hold one."""
        nodes = (self.nodes[key] for key in numbers)
        return {number(up) for node in nodes for up in (node, *self.ancestors(node))} - {-1}

    def repeats(self, node: ast.AST) -> bool:
        """Whether a node is inside a loop or a comprehension."""
        return any(isinstance(up, (*LOOPS, *_COMPREHENSIONS)) for up in self.ancestors(node))

    def text(self, node: ast.AST) -> str:
        return ast.get_source_segment(self.source, node) or ast.unparse(node)


def number(node: ast.AST) -> int:
    return int(vars(node).get("number", -1))


def own_parts(node: ast.AST) -> Iterator[ast.AST]:
    """A node and all inside it, but for the statements that it holds."""
    yield node
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, ast.stmt):
            yield from own_parts(child)


def names_read(node: ast.AST) -> set[str]:
    read = {
        n.id for n in own_parts(node) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Load)
    }
    if isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
        read.add(node.target.id)
    return read


def names_written(node: ast.AST) -> set[str]:
    return {
        n.id for n in own_parts(node) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)
    }


def _unpacked(target: ast.expr) -> Iterator[ast.expr]:
    if isinstance(target, ast.Tuple | ast.List):
        for part in target.elts:
            yield from _unpacked(part)
    else:
        yield target


def names_changed(node: ast.stmt) -> set[str]:
    """Names mutated: ``h`` in ``h[0] = 1``, ``h.a = 2``, ``h.relu_()``, ``h.append(x)``."""
    targets: list[ast.expr] = getattr(node, "targets", None) or [getattr(node, "target", node)]
    if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
        if called_name(node.value).endswith("_") or called_name(node.value) in GROWING:
            targets = [node.value.func]
    bases = set()
    for target in (own for whole in targets for own in _unpacked(whole)):
        inner = target
        while isinstance(inner, ast.Attribute | ast.Subscript | ast.Call):
            inner = inner.func if isinstance(inner, ast.Call) else inner.value
        if inner is not target and isinstance(inner, ast.Name):
            bases.add(inner.id)
    return bases


def names_updated(node: ast.stmt) -> set[str]:
    """Names mutated, with ``h`` in ``h += x``, which is in place for a list or a tensor."""
    return names_changed(node) | (names_written(node) if isinstance(node, ast.AugAssign) else set())


def _hook(method: str, node: ast.AST, *args: ast.expr) -> ast.expr:
    function = ast.Attribute(ast.Constant(_PLACEHOLDER), method, ast.Load())
    # Python puts a method's call on its last line, which for a block would be a line of its body.
    ast.copy_location(function, node)
    function.end_lineno, function.end_col_offset = function.lineno, function.col_offset
    call = ast.Call(function, [ast.Constant(number(node)), *args], [])
    return ast.fix_missing_locations(ast.copy_location(call, node))


class _Instrument(ast.NodeTransformer):
    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, _OWN_SCOPE):
            return node
        if isinstance(node, ast.stmt) and not isinstance(node, (*SIMPLE, *BLOCKS, *TESTS)):
            return node
        if not isinstance(node, ast.stmt):
            return super().visit(node)
        before = ast.copy_location(ast.Expr(_hook("before", node)), node)
        if isinstance(node, SIMPLE):
            if node.value is not None:
                node.value = _hook("result", node, self.visit(node.value))
            return [before, node]
        if isinstance(node, ast.Assert):
            node.test = self.visit(node.test)
        if isinstance(node, ast.If | ast.While):
            node.test = _hook("decided", node, self.visit(node.test))
        if isinstance(node, ast.Match):
            node.subject = _hook("subject", node.subject, self.visit(node.subject))
        if isinstance(node, ast.For):
            node.iter = _hook("items", node.iter, node.iter)
        for owner in (node, *getattr(node, "handlers", ()), *getattr(node, "cases", ())):
            for block in ("body", "orelse", "finalbody"):
                if statements := getattr(owner, block, None):
                    setattr(owner, block, self.statements(statements))
        return [before, node]

    def statements(self, body: list[ast.stmt]) -> list[ast.stmt]:
        visited = (self.visit(statement) for statement in body)
        return [s for item in visited for s in (item if isinstance(item, list) else [item])]

    def visit_comprehension(self, node: ast.comprehension) -> ast.comprehension:
        node.iter = _hook("items", node.iter, node.iter)
        return node

    def _argument(self, node: ast.expr) -> ast.expr:
        if isinstance(node, ast.Starred):
            node.value = self._argument(node.value)
            return node
        return _hook("argument", node, self.visit(node))

    def visit_Call(self, node: ast.Call) -> ast.expr:
        if called_name(node) in _CONSUMERS and node.args:
            if isinstance(node.args[0], ast.GeneratorExp):
                self.generic_visit(node.args[0])
        node.func = _hook("callee", node, self.visit(node.func))
        node.args = [self._argument(argument) for argument in node.args]
        for keyword in node.keywords:
            keyword.value = self._argument(keyword.value)
        # An empty **mapping, evaluated last, is the moment just before the call.
        node.keywords.append(ast.copy_location(ast.keyword(None, _hook("ready", node)), node))
        return _hook("returned", node, node)


def _with_recorder(code: types.CodeType, recorder: object) -> types.CodeType:
    def swapped(const: Any) -> Any:
        if isinstance(const, types.CodeType):
            return _with_recorder(const, recorder)
        return recorder if isinstance(const, str) and const == _PLACEHOLDER else const

    return code.replace(co_consts=tuple(map(swapped, code.co_consts)))


def instrumented(cell: Cell, recorder: object, flags: int = 0) -> types.CodeType:
    """The cell's code, reporting to ``recorder``. ``flags`` are those of ``compile``."""
    tree = copy.deepcopy(cell.tree)
    docstring = 0 if ast.get_docstring(tree) is None or len(tree.body) == 1 else 1
    tree.body[docstring:] = _Instrument().statements(tree.body[docstring:])
    code = compile(tree, cell.filename, "exec", flags, dont_inherit=True)
    return _with_recorder(code, recorder)
