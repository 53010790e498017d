"""The strings that a step is given. Any may be a secret, so a report quotes none."""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Iterator
from typing import Any

import torch

from compile_magic.runtime.user_code import home_of, is_users_class
from compile_magic.state.reach import links, reachable
from compile_magic.step.definition import Step

_MOST = 2000
_PLAIN = ("argparse", "builtins", "collections", "compile_magic", "functools", "types")
_OF_A_SECRET = re.compile("KEY|TOKEN|SECRET|PASS|AUTH|CREDENTIAL", re.IGNORECASE)


def _is_librarys(value: Any) -> bool:
    return not is_users_class(type(value)) and home_of(type(value)).partition(".")[0] not in _PLAIN


def _held(step: Step) -> Iterator[Any]:
    """The values that a step holds, less a library's own, such as a layer's ``padding_mode``."""
    yield from step.inputs
    objects = reachable(
        [*step.inputs, *step.state],
        lambda value: _is_librarys(value) and not isinstance(value, torch.nn.Module),
    )
    librarys = {id(vars(value)) for value in objects if _is_librarys(value)}
    for value in objects:
        if id(value) not in librarys:
            yield from (item for _, key, item in links(value) if not str(key).startswith("__"))


def strings_given(step: Step) -> frozenset[str]:
    """The strings nearest to the step's inputs and state, and the environment's keys and tokens."""
    found = (item for item in _held(step) if isinstance(item, str | bytes) and item)
    texts = (
        t if isinstance(t, str) else t.decode("latin-1") for t in itertools.islice(found, _MOST)
    )
    keys = (text for name, text in os.environ.items() if _OF_A_SECRET.search(name) and text[7:])
    return frozenset((*texts, *keys))
