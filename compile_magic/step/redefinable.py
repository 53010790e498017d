"""Which of the user's functions and methods the code to paste can define again."""

from __future__ import annotations

import ast
import functools
import inspect
import re
import textwrap
import types
from collections.abc import Sequence
from typing import Any

from compile_magic.runtime.user_code import is_users
from compile_magic.state.reach import names_in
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


def function_with(code: types.CodeType, step: Step, objects: Sequence[Any]) -> Any:
    """The function or method that has this code, if a new definition would be the one called."""
    functions = [own for own in objects if type(own) is types.FunctionType]
    function = next((own for own in functions if own.__code__ is code), None)
    if function is None or source_of(function) is None:
        return None
    name, texts = function.__name__, [step.code]
    texts += (" ".join(names_in(own.__code__)) for own in functions if own is not function)
    is_held = any(
        (type(own) is functools.partial and getattr(own.func, "__func__", own.func) is function)
        or (type(own) is types.MethodType and own.__func__ is function)
        for own in objects
    )
    if is_held or not any(re.search(rf"\b{name}\b", text) for text in texts):
        return None
    if function.__globals__.get(name) is function:  # unless a loop defines it again at each pass
        return function if inspect.getsource(code).startswith("def ") else None
    owners = (own for own in objects if inspect.getattr_static(type(own), name, None) is function)
    method = next((types.MethodType(function, own) for own in owners), None)
    return method if class_of(method) else None
