"""Type the lab's magics as a user does."""

from unittest.mock import patch


def opened(shell, line):
    """The cell that ``%edit_kernel`` offers."""
    with patch.object(shell.ipython, "set_next_input") as offer:
        shell.run(f"%edit_kernel {line}")
    return offer.call_args.args[0]


def generated(report):
    return [kernel for kernel in report.variants[0].kernels if kernel.language != "extern"]


def tried(shell, name, kernel, body, flags="--repeat 12"):
    return shell.run(f"%%try_kernel {name} --replaces {kernel} {flags}\n{body}").report


def replacing(text, old, new):
    assert old in text
    return text.replace(old, new)
