"""Put the user's edit of a kernel in the original's place, in one variant alone.

A kernel is a global of its wrapper's module. The variant gets modules of its own, in which that
global is set as they are loaded: before a CUDA graph records it, and with no change to any file.
"""

from __future__ import annotations

import contextlib
import difflib
import functools
import sys
import types
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest.mock import patch

from compile_magic.compiler.capture import present_or_new
from compile_magic.compiler.captured import Capture, Graph, Wrapper
from compile_magic.compiler.inductor import editable
from compile_magic.compiler.inductor.editable import Original
from compile_magic.compiler.inductor.first_launch import FirstLaunch
from compile_magic.compiler.inductor.probe import EDITED
from compile_magic.compiler.inductor.wrapper import Definition, parse


@dataclass(frozen=True, kw_only=True, eq=False)
class Edit:
    """A cell of ``%%try_kernel``."""

    name: str
    original: Original
    text: str
    folder: str
    """The folder in which the edit is built, apart from torch's cache."""

    @functools.cached_property
    def source(self) -> str:
        """The edited kernel's source, as a report shows it."""
        return editable.module_of(self.original, self.text).source.strip("\n") + "\n"

    @functools.cached_property
    def _identity(self) -> tuple[str, str]:
        return editable.identity(self.original.definition)

    def replaces(self, definition: Definition) -> bool:
        try:
            return editable.identity(definition) == self._identity
        except LookupError:
            return False


class EditDoesNotFit(Exception):
    """The variant would have been timed without the edit that it is named after."""


def _fitting(code: str, edits: Sequence[Edit]) -> list[tuple[Definition, Edit]]:
    """Pair a wrapper's kernels with edits. Not a multi-kernel's choices, which it holds itself."""
    try:
        parsed = parse(code)
    except (KeyError, SyntaxError):  # torch loads single kernels in the same way
        return []
    called = {launch.name for launch in parsed.launches if not launch.choices}
    return [
        (definition, edit)
        for definition in parsed.definitions.values()
        for edit in edits
        if definition.name in called and edit.replaces(definition)
    ]


def _show_edit(wrapper: Wrapper, definition: Definition, edit: Edit) -> None:
    """Make our record of a wrapper say what runs."""
    builder = editable.builder_argument(edit.original.definition)
    setup = editable.redefined(definition, edit.source, builder)
    above, _, below = wrapper.code.partition(definition.text)
    wrapper.code = above + setup + below
    if wrapper.provenance is not None:
        start, added = above.count("\n"), setup.count("\n") - definition.text.count("\n")
        wrapper.provenance = {
            line + added * (line > start): origin for line, origin in wrapper.provenance.items()
        }


def _difference(before: Definition, now: Definition) -> str:
    (old_types, old), (new_types, new) = editable.identity(before), editable.identity(now)
    changes = difflib.unified_diff(old.split("\n"), new.split("\n"), lineterm="", n=0)
    added = [line[1:].strip() for line in list(changes)[2:] if line.startswith("+")]
    if old == new and old_types != new_types:
        return "It takes other types or alignments now."
    return f"It now has the line `{added[0][:200]}`" if added else "It has fewer lines now."


class KernelSwap:
    """One variant's edits. With none, it does nothing."""

    def __init__(self, edits: Sequence[Edit], capture: Capture, *, is_kept: bool) -> None:
        self._edits, self._capture, self._is_kept = edits, capture, is_kept
        self._kernels: dict[Edit, Any] = {}
        self._modules: list[types.ModuleType] = []
        self._places: dict[str, list[tuple[Definition, Edit]]] = {}
        """The kernels that were replaced and their edits, by the wrapper's key."""
        self._launched: set[Edit] = set()

    def build(self) -> None:
        """Build the edits. Do so before compiling, or a cache entry takes their binary along."""
        for edit in self._edits:
            from compile_magic.compiler.inductor.building import build_edit

            self._kernels[edit] = build_edit(edit.original, edit.text, edit.folder)

    def backend(self, options: dict[str, Any], dynamic: bool | None) -> Any:
        """Inductor with the edits, for ``--keep``. Dynamo shares code between equal backends."""
        import torch

        inductor = torch._TorchCompileInductorWrapper(None, options, dynamic)

        def inductor_with_edits(graph: Any, inputs: Any) -> Any:
            with present_or_new() as made, self._loading(only_backward=False):
                compiled = inductor(graph, inputs)
            # The kept module may compile again in any later cell, for %show_kernels to find. Under
            # torch's key, that record would be taken for the user's own compile of the same code.
            for wrapper in self._show_edits(made.graphs[-1:]):
                wrapper.path = wrapper.path.removesuffix(".py") + f"{EDITED}.py"
            return compiled

        inductor_with_edits.reset = inductor.reset  # type: ignore[attr-defined]
        return inductor_with_edits

    def active(self) -> contextlib.AbstractContextManager[None]:
        if not self._edits:
            return contextlib.nullcontext()
        # Nothing isolates the user's own functions from a kept variant. Its backend sees to its
        # forward passes; a backward pass is compiled later, when it first runs.
        return self._loading(only_backward=self._is_kept)

    @contextlib.contextmanager
    def _loading(self, *, only_backward: bool) -> Iterator[None]:
        """Load wrappers with the edits. Torch lists them only here, so no other run gets them."""
        from torch._inductor.codecache import PyCodeCache

        usual = PyCodeCache.load_by_key_path

        def load(key: str, path: str, linemap: Any = None, attrs: Any = None, **more: Any) -> Any:
            code = Path(path).read_text(encoding="utf-8", errors="replace")
            is_ours = not only_backward or Wrapper(path, code, "", False).is_backward
            if not (places := _fitting(code, self._edits) if is_ours else []):
                return usual(key, path, linemap, attrs, **more)
            module = usual(key, path, linemap, attrs or {}, **more)  # with None, it is shared
            if sys.modules.get(module.__name__) is module:
                del sys.modules[module.__name__]
            for definition, edit in places if module not in self._modules else ():
                noted = functools.partial(self._note_launch, edit)
                FirstLaunch(vars(module), definition.name, self._kernels[edit], noted)
            vars(module)[EDITED] = True
            self._modules.append(module)
            self._places[key] = places
            return module

        PyCodeCache.modules.extend(self._modules)
        try:
            with patch.object(PyCodeCache, "load_by_key_path", staticmethod(load)):
                yield
        finally:
            PyCodeCache.modules[:] = [m for m in PyCodeCache.modules if m not in self._modules]
            self._show_edits(self._capture.graphs)

    def _note_launch(self, edit: Edit, arguments: object) -> None:
        self._launched.add(edit)

    def _show_edits(self, graphs: Sequence[Graph]) -> list[Wrapper]:
        """Write the edits into our records of these graphs. Returns the wrappers with edits."""
        wrappers = [w for graph in graphs for w in graph.wrappers if w.key in self._places]
        for wrapper in wrappers:
            for definition, edit in self._places[wrapper.key]:
                if definition.text in wrapper.code:
                    _show_edit(wrapper, definition, edit)
        return wrappers

    def confirm(self) -> None:
        """Raise EditDoesNotFit unless each edit has launched. Call it after the first steps."""
        for edit in self._edits:
            if edit not in self._launched:
                name = edit.original.definition.name
                raise EditDoesNotFit(f"{edit.name} cannot take {name}'s place.\n{self._why(edit)}")

    def _why(self, edit: Edit) -> str:
        before = edit.original.definition
        parsed = [parse(w.code) for graph in self._capture.graphs for w in graph.wrappers]
        definitions = [definition for each in parsed for definition in each.definitions.values()]
        again = "Open the kernel of this run with %edit_kernel, and make the edit again."
        if any(edit is placed for places in self._places.values() for _, placed in places):
            return "That kernel was compiled, but this step never launches it."
        if any(each.is_native for each in parsed):
            return "With cpp_wrapper, the kernels are linked into the wrapper. Leave it out."
        if any(map(edit.replaces, definitions)):
            return "With triton.multi_kernel, Inductor picks the kernel itself. Leave it out."
        stem = before.name.rpartition("_")[0]
        alike = [d for d in definitions if d.name.rpartition("_")[0] == stem]
        for now in sorted(alike, key=lambda definition: definition.name != before.name):
            changed = "Its code has changed, as it does with shapes, dtypes, threads and options."
            return f"{changed} {_difference(before, now)}\n{again}"
        return "This step compiles to no such kernel. Use it with the cell that it came from."

    def close(self) -> None:
        self._modules, self._kernels = [], {}
