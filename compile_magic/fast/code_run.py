"""The code that a graphed function runs, and the names by which that may reach Python's state."""

from __future__ import annotations

import dis
import itertools
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any

_THIS_LIBRARY = __name__.removesuffix(".code_run")
_LOOK_UP_ANY_NAME = frozenset(("getattr", "vars", "__dict__", "__getattribute__", "attrgetter"))


def _is_this_library(module: Any) -> bool:
    return f"{module}.".startswith(f"{_THIS_LIBRARY}.")


def is_trusted(module: Any) -> bool:
    """Whether a module of this name is torch's, Python's or ours, whose own state is no input."""
    top = str(module).partition(".")[0]
    is_pythons = top in sys.stdlib_module_names and top != "__main__"
    return is_pythons or top == "torch" or _is_this_library(module)


def _strings_in(constants: Iterable[Any]) -> Iterator[str]:
    for value in constants:
        if isinstance(value, str):
            yield value
        elif isinstance(value, tuple | frozenset):
            yield from _strings_in(value)


def _globals_used_by(code: types.CodeType) -> set[str]:
    """Not its attributes' names: ``outputs.loss`` does not read a global that is called so."""
    if "globals" in code.co_names:
        return {*code.co_names, *_strings_in(code.co_consts)}
    steps = dis.get_instructions(code)
    return {step.argval for step in steps if step.opname.endswith(("_GLOBAL", "_NAME"))}


def _loads_a_method(step: dis.Instruction) -> bool:
    if step.opname == "LOAD_ATTR" and sys.version_info >= (3, 12):
        return bool((step.arg or 0) & 1)
    return step.opname == "LOAD_METHOD"


def _values_named_by(code: types.CodeType) -> set[str]:
    """Its names and strings, but for methods: in code that calls ``opt.step()``, ``opt.step``."""
    pairs = itertools.pairwise([None, *dis.get_instructions(code)])
    named = [(owner, step) for owner, step in pairs if step and step.opcode in dis.hasname]
    uses = [((owner and owner.argval, step.argval), _loads_a_method(step)) for owner, step in named]
    methods = {use for use, is_called in uses if is_called and isinstance(use[0], str)}
    values = (use[1] for use, is_called in uses if not (is_called or use in methods))
    return {*values, *_strings_in(code.co_consts)}


def _sets_requires_grad(code: types.CodeType) -> bool:
    stored = (step.argval for step in dis.get_instructions(code) if step.opname == "STORE_ATTR")
    return "requires_grad_" in code.co_names or "requires_grad" in stored


class CodeRun:
    """The code that a function has been seen to run, and so the names that it may look up."""

    def __init__(self) -> None:
        self.codes: dict[int, types.CodeType] = {}
        self.names: set[str] = set()
        self.own_names: set[str] = set()
        """Those in code that is not trusted, but for the methods that it only calls."""
        self._our_names: set[str] = set()
        """The same in this library's code, which reads the settings of other libraries' objects."""
        self.scopes: dict[int, tuple[dict[str, Any], set[str]]] = {}
        """Each module's variables, and those of them that are named."""
        self.whole_kinds: set[type] = set()
        """The types of which any attribute may be read, by a name that is worked out."""
        self.may_thaw_weights = False
        """Whether it may train weights that are frozen between its calls, as a GAN's update may."""
        self._looking_up: set[int] = set()

    @property
    def size(self) -> int:
        return len(self.codes) + len(self.whole_kinds)

    @property
    def reads_rates(self) -> bool:
        """Whether it may look at a learning rate, other than in an optimizer of torch's."""
        return "lr" in self.own_names

    def may_read(self, owner: Any, name: str) -> bool:
        """A plain object's ``step`` or ``eps`` is read neither by ``opt.step()`` nor by torch."""
        if name not in self.names:
            return False
        if name in self.own_names or name in self._our_names:
            return True
        is_a_number = type(vars(owner)[name]) in (int, float)
        return not is_a_number or any(is_trusted(k.__module__) for k in type(owner).__mro__[:-1])

    def add(self, frame: types.FrameType) -> None:
        code, scope = frame.f_code, frame.f_globals
        if id(code) not in self.codes:
            self.codes[id(code)] = code
            self.names |= {*code.co_names, *_strings_in(code.co_consts)}
            if _is_this_library(module := scope.get("__name__")):
                self._our_names |= _values_named_by(code)
            if is_trusted(module):
                read = {name for name in code.co_names if name.startswith("_global_")}  # hooks
            else:
                read = _globals_used_by(code)
                self.own_names |= _values_named_by(code)
                self.may_thaw_weights |= _sets_requires_grad(code)
                self._looking_up.update([id(code)] if _LOOK_UP_ANY_NAME & {*code.co_names} else [])
            if read:
                self.scopes.setdefault(id(scope), (scope, set()))[1].update(read)
        if id(code) in self._looking_up:
            at_hand = (*frame.f_locals.values(), *map(scope.get, code.co_names))
            self.whole_kinds.update(map(type, at_hand))
