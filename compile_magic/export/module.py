"""``--export PATH.py``: one module with the parts of ``fast`` that a variant's code uses."""

from __future__ import annotations

import ast
import contextlib
import importlib
import inspect
import re
import sys
import types
from dataclasses import replace
from pathlib import Path

import compile_magic
from compile_magic import fast
from compile_magic.backends.choose import runner_for
from compile_magic.backends.config import Config
from compile_magic.benchmark.experiment import Experiment, frozen
from compile_magic.measure.exported import Exported, Problem
from compile_magic.runtime.patching import replaced_item
from compile_magic.runtime.progress import RunStage, Update
from compile_magic.runtime.user_code import OUR_FOLDER

_HEAD = '''\
"""Speed-ups for PyTorch, from compile-magic {version}. This module needs only torch.

It offers: {names}.
"""
'''


def module_text(names: list[str]) -> str:
    """The files that define these functions and all that those import, each after what it needs."""
    imports, sections = dict[str, None](), dict[str, str]()

    def add(name: str) -> None:
        if name in sections:
            return
        source = inspect.getsource(importlib.import_module(name))
        tree = ast.parse(source)
        heads = [node for node in tree.body if isinstance(node, ast.Import | ast.ImportFrom)]
        for node in heads:
            if isinstance(node, ast.ImportFrom) and (node.module or "").startswith(fast.__name__):
                add(node.module or "")
            else:
                imports[ast.unparse(node)] = None
        title = "\n".join(
            f"# {line}".rstrip() for line in (ast.get_docstring(tree) or "").split("\n")
        )
        body = "\n".join(source.split("\n")[heads[-1].end_lineno :])
        sections[name] = f"{title}\n\n{body.strip()}\n"

    for name in names:
        add(getattr(fast, name).__module__)
    lines = sorted(
        imports, key=lambda line: ("__future__" not in line, "torch" in line, line[0] == "f", line)
    )
    head = _HEAD.format(version=compile_magic.__version__, names=", ".join(names))
    return "\n\n".join([f"{head}\n" + "\n".join(lines) + "\n", *sections.values()])


def module(experiment: Experiment, config: Config, folder: Path, so_far: Exported) -> Exported:
    """Leaves the file in ``folder``, as ``export``. The variant is checked again with it."""
    code = runner_for(experiment.prepared, config).code
    called = set(re.findall(r"\.(\w+)\(", "\n".join([*code.lines, code.step or ""])))
    text = module_text(sorted(called & set(fast.__all__) | {"undo"}))
    (folder / "export").write_text(text, encoding="utf-8")
    experiment.progress(Update(RunStage.LOADING_EXPORT, so_far.path))
    library = types.ModuleType(Path(so_far.path).stem)
    with contextlib.ExitStack() as stack:
        stack.enter_context(replaced_item(sys.modules, library.__name__, library))
        exec(compile(text, f"{OUR_FOLDER}{library.__name__}.py", "exec"), vars(library))
        variant = experiment.compile(replace(config, library=library.__name__))
        stack.callback(experiment.drop, variant)
        experiment.check([variant])
        found = frozen(variant)
    if not found.runs:
        message = found.failure.message.partition("\n")[0] if found.failure else ""
        return replace(so_far, problem=Problem.FAILED, message=message)
    return replace(so_far, snippet=found.code.snippet, step=found.code.step, check=found.check)
