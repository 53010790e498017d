"""``--use``: configurations in which an edited kernel takes the original's place."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace

from compile_magic.backends.config import Config
from compile_magic.compiler.inductor.editable import identity
from compile_magic.compiler.inductor.edits import Edit
from compile_magic.errors import SettingsError
from compile_magic.explain.lab import what_is_wrong
from compile_magic.lab.session import LAB


def _edit(name: str) -> Edit:
    attempt = LAB.named(name)
    if attempt.tried.may_do_harm:
        raise SettingsError(
            f"--use {name} would run it in the notebook's own process, which is not safe. "
            f"{what_is_wrong(attempt.tried)} Mend it, and run its %%try_kernel cell again."
        )
    return attempt.edit


def with_edits(configs: Sequence[Config], names: Sequence[str]) -> list[Config]:
    """Each of Inductor's again, with the edits. Those of one kernel each get a variant."""
    rivals: dict[tuple[str, str], list[Edit]] = {}
    for edit in map(_edit, dict.fromkeys(names)):
        rivals.setdefault(identity(edit.original.definition), []).append(edit)
    if not rivals:
        return list(configs)
    inductors = [config for config in configs if config.backend == "inductor"]
    if configs and not inductors:
        raise SettingsError("--use replaces a kernel of Inductor's. Add inductor to --backend.")
    choices = list(itertools.product(*rivals.values()))
    return [*configs, *(replace(c, edits=edits) for c in inductors for edits in choices)]
