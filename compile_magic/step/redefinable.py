"""Which of the user's functions and methods the code to paste can define again."""

from __future__ import annotations

import ast
import inspect
import re
import textwrap
import types
from collections.abc import Sequence
from typing import Any

from compile_magic.runtime.user_code import is_users
from compile_magic.state.reach import Variables, links, names_in
from compile_magic.step.definition import Step


def source_of(function: Any) -> ast.FunctionDef | None:
    """The syntax tree of a plain function of the user's, with its own line numbers."""
    if not isinstance(function, types.FunctionType) or function.__closure__:
        return None
    code = function.__code__
    if not is_users(code.co_filename) or code.co_flags & inspect.CO_GENERATOR:
        return None
    try:
        node = ast.parse(textwrap.dedent(inspect.getsource(code))).body[0]
    except (OSError, SyntaxError):
        return None
    is_plain = isinstance(node, ast.FunctionDef) and not node.decorator_list
    is_same = is_plain and getattr(node, "name", None) == code.co_name
    ast.increment_lineno(node, code.co_firstlineno - 1)
    return node if is_same and isinstance(node, ast.FunctionDef) else None


def source_of_callee(callee: Any) -> ast.FunctionDef | None:
    """The same for a function or a bound method."""
    return source_of(getattr(callee, "__func__", callee))


def class_of(method: Any) -> type | None:
    """The class that defines a method, if that has its name among the user's variables."""
    if not isinstance(method, types.MethodType) or isinstance(method.__self__, type):
        return None
    function: Any = method.__func__
    name, kinds = function.__name__, type(method.__self__).__mro__
    kind = next((own for own in kinds if vars(own).get(name) is function), None)
    if kind is None or function.__globals__.get(kind.__name__) is not kind:
        return None
    # Outside the class, a private name such as ``self.__steps`` would be another.
    is_private = any(own.startswith(f"_{kind.__name__}__") for own in names_in(function.__code__))
    return None if is_private or name.startswith("__") else kind


def is_defined_by(step: Step, code: types.CodeType) -> bool:
    """Whether its ``def`` is among the step's own lines, as a closure's in a loop is."""
    is_same_file = any(line.filename == code.co_filename for line in step.lines)
    return is_same_file and step.source is not None and code.co_firstlineno in step.source.numbers


def _is_found_only_by_name(
    function: types.FunctionType, step: Step, objects: Sequence[Any]
) -> bool:
    """Whether no alias, list, partial or bound method of the step's holds it."""
    name, words = function.__name__, set(re.findall(r"\w+", step.code))
    typed = {own for own in words if step.names.get(own) is function}
    is_read = any(own is function for own in step.state)
    return (typed == {name} or not is_read) and all(
        key == name and isinstance(holder, Variables | type)
        for holder in objects
        for _, key, item in links(holder)
        if item is function
    )


def function_with(code: types.CodeType, step: Step, objects: Sequence[Any]) -> Any:
    """The function or method that has this code, if a new definition would be the one called."""
    functions = (own for own in objects if type(own) is types.FunctionType)
    function = next((own for own in functions if own.__code__ is code), None)
    if not (function and source_of(function) and _is_found_only_by_name(function, step, objects)):
        return None
    name = function.__name__
    if function.__qualname__ == name and is_defined_by(step, code):
        return function
    if function.__globals__.get(name) is function:  # unless a loop defines it again at each pass
        return function if inspect.getsource(code).startswith("def ") else None
    owners = (own for own in objects if inspect.getattr_static(type(own), name, None) is function)
    method = next((types.MethodType(function, own) for own in owners), None)
    return method if class_of(method) else None
