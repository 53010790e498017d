"""A real IPython shell in this process, and what a user would see of each cell."""

import contextlib
import re
import sys
import textwrap
from dataclasses import dataclass
from unittest.mock import patch

from IPython.core.interactiveshell import InteractiveShell
from IPython.utils.capture import capture_output
from traitlets.config import Config

from compile_magic.report.files import from_dict
from compile_magic.report.model import MIME_TYPE

QUICK = "--backend aot_eager --repeat 3 --no-profile"
"""Flags for a test that needs Dynamo and autograd, but neither kernels nor steady times."""


@dataclass
class Ran:
    value: object
    error: BaseException | None
    text: str
    """Standard output and error, without colours."""
    bundles: list

    @property
    def report(self):
        assert self.error is None, self.text
        (data,) = [bundle[MIME_TYPE] for bundle in self.bundles if MIME_TYPE in bundle]
        return from_dict(data)

    @property
    def variant(self):
        return self.report.variants[0]

    @property
    def notes(self):
        return " ".join(note.text for note in self.report.notes + self.variant.notes)

    @property
    def usage_error(self):
        assert type(self.error).__name__ == "UsageError", self.text
        return str(self.error)


class Shell:
    def __init__(self):
        config = Config()
        config.HistoryManager.hist_file = ":memory:"
        self.ipython = InteractiveShell.instance(config=config)

    def __getitem__(self, name):
        return self.ipython.user_ns[name]

    def __setitem__(self, name, value):
        self.ipython.user_ns[name] = value

    @property
    def names(self):
        """The variables, but for IPython's history."""
        return {name for name in self.ipython.user_ns if not re.fullmatch(r"_+i*\d*", name)}

    def attempt(self, cell, **options):
        cell = textwrap.dedent(cell).removeprefix("\n")
        hook = self.ipython.displayhook
        with capture_output() as seen, patch.object(hook, "write_format_data") as results:
            result = self.ipython.run_cell(cell, store_history=True, **options)
        text = re.sub(r"\x1b\[[\d;]*m", "", seen.stdout + seen.stderr)
        value = result.result
        bundles = [output.data for output in seen.outputs]
        bundles += [call.args[0] for call in results.call_args_list if MIME_TYPE in call.args[0]]
        return Ran(value, result.error_before_exec or result.error_in_exec, text, bundles)

    def run(self, cell, **options):
        ran = self.attempt(cell, **options)
        if ran.error is not None:
            raise AssertionError(ran.text) from ran.error
        return ran

    def bench(self, body, flags=QUICK):
        return self.run(f"%%compile_bench {flags}\n" + textwrap.dedent(body).removeprefix("\n"))

    def refusal(self, body, flags=QUICK):
        cell = f"%%compile_bench {flags}\n" + textwrap.dedent(body).removeprefix("\n")
        return self.attempt(cell).usage_error

    def restart(self):
        """Empty the namespace and the list of runs. Torch's own state stays."""
        import torch

        from compile_magic.benchmark.history import HISTORY
        from compile_magic.compiler.dynamo.isolation import drop_names

        HISTORY.__init__()
        getattr(sys.modules.get("compile_magic.tune.earlier"), "SEARCHES", {}).clear()
        if "torch._dynamo" in sys.modules:  # torch 2.8 raises if a name of its own is gone later
            names = {name for name in self.ipython.user_ns if re.match(r"__.*[^_]$", name)}
            drop_names(self.ipython.user_ns, names, [])
        # IPython's collection takes longer than most tests, and only a GPU's memory needs it.
        with contextlib.nullcontext() if torch.cuda.is_initialized() else patch("gc.collect"):
            self.ipython.reset()
        self.run("%reload_ext compile_magic\nimport torch\nfrom torch import nn")
        self.run("torch.manual_seed(0);")


@contextlib.contextmanager
def fresh_shell():
    shell = Shell()
    shell.restart()
    try:
        yield shell
    finally:
        shell.attempt("%unload_ext compile_magic")
