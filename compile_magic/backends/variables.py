"""The variables that a variant's code runs with: the user's own, and any that it has to invent."""

from __future__ import annotations

import ast
import contextlib
import keyword
import re
import types
from typing import Any

import torch

from compile_magic.compiler.dynamo.frames import original
from compile_magic.step.prepare import PreparedStep
from compile_magic.step.source import free_name

_PATH = re.compile(r"[^\W\d]\w*(\.[^\W\d]\w*|\[[^\[\]()]+\])*")


class CodeNames:
    """Gives the text for an object, and sees to it that the text leads there in ``scope``."""

    def __init__(self, prepared: PreparedStep) -> None:
        self._prepared, self._users = prepared, prepared.step.names
        objects = {id(value): value for value in prepared.guard.objects}
        self._unlisted = {name: objects[key] for key, name in prepared.names.items()}
        """Also those in closures, and modules that are known by their class alone."""
        self.scope: dict[str, Any] = {}
        self.imports: dict[str, None] = {}

    def _leads_to(self, text: str, value: Any) -> bool:
        if not _PATH.fullmatch(text):
            return False
        names = re.findall(r"(?<![.\w'\"])[^\W\d]\w*", text)
        for tables in ((self._users,), (self._unlisted, self._users)):
            found = {n: t[n] for t in (*reversed(tables), self.scope) for n in names if n in t}
            with contextlib.suppress(
                NameError, AttributeError, LookupError, TypeError, SyntaxError
            ):
                held = original(eval(text, dict(found)))
                if held is value or (isinstance(held, types.MethodType) and held == value):
                    self.scope.update(found)
                    return True
        return False

    def path_to(self, value: Any, typed: str = "") -> str | None:
        """A variable, or attributes and items of one. ``typed`` is how the step reaches it."""
        known = self._prepared.names.get(id(value), "")
        variables = (n for n, held in self._users.items() if held is value and n[0] != "_")
        for text in (as_python(typed), as_python(known), *variables):
            if self._leads_to(text, value):
                return text
        return None

    def new(self, like: str, value: Any) -> str:
        """A variable that the user does not have."""
        name = free_name(
            re.sub(r"\W+|^(?=\d)", "_", like.strip("<>")),
            {*self._users, *self.scope, *keyword.kwlist},
        )
        self.scope[name] = value
        return name

    def name(self, value: Any, typed: str = "") -> str:
        """As ``path_to``. What no variable holds gets a name for the user to fill in."""
        like = typed if typed.isidentifier() else getattr(value, "__name__", "model")
        return self.path_to(value, typed) or self.new(like, value)

    def enclosed(self) -> tuple[str, ...]:
        """The names given so far that only a closure which the step calls has."""
        codes = (getattr(call.callee, "__code__", None) for call in self._prepared.step.calls)
        free = {name for code in codes for name in getattr(code, "co_freevars", ())}
        return tuple(name for name in self.scope if name in free and name not in self._users)

    def literal(self, value: Any) -> str:
        """The text for an argument."""
        if isinstance(value, dict):
            items = (f"{self.literal(key)}: {self.literal(item)}" for key, item in value.items())
            return "{" + ", ".join(items) + "}"
        if isinstance(value, str) and repr(value) == f"'{value}'" and '"' not in value:
            return f'"{value}"'
        with contextlib.suppress(ValueError, SyntaxError):
            ast.literal_eval(repr(value))
            return repr(value)
        return self.name(value)

    def module(self, module: types.ModuleType) -> str:
        """The name of a module, which the code imports without replacing a variable."""
        package, _, name = module.__name__.rpartition(".")
        if module is torch and self._users.get(name) is torch:
            self.scope[name] = torch
            return name
        held = self._users.get(name, module)
        is_same = isinstance(held, types.ModuleType) and held.__name__ == module.__name__
        alias = name if is_same else free_name(f"{name}_library", self._users)
        line = f"from {package} import {name}" if package else f"import {name}"
        self.imports[line if is_same else f"{line} as {alias}"] = None
        self.scope[alias] = module
        return alias


def as_python(name: str) -> str:
    """``named_modules`` names the items of a list ``layers.0``, which is not Python."""
    return re.sub(r"\.(\d+)\b", r"[\1]", name)
