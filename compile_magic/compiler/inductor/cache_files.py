"""The stages below a kernel's source, read from the files that torch's cache holds."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
from pathlib import Path

from compile_magic.compiler.captured import Binary

TRITON_STAGES = {
    "ttir": ("Triton IR", "mlir"),
    "ttgir": ("Triton GPU IR", "mlir"),
    "llir": ("LLVM IR", "llvm"),
    "ptx": ("PTX", "ptx"),
    "sass": ("SASS", "asm"),
}
CPP_STAGES = {"asm": ("Assembly", "asm")}


def _run(*command: str) -> str:
    return subprocess.run(command, capture_output=True, text=True, check=True, timeout=60).stdout


def _file(folder: str, suffix: str) -> Path:
    for path in sorted(Path(folder).glob(f"*.{suffix}")):
        return path
    raise LookupError(f"Triton's cache has no .{suffix} file for it; run with --cold")


def stage_text(binary: Binary, stage: str) -> str:
    """One stage of the binary that ran. Raises LookupError with the reason if it is not there."""
    if binary.path is None:
        raise LookupError("it has no built file, as under Triton's interpreter")
    if not os.path.exists(binary.path):
        raise LookupError("torch's cache no longer holds it; run with --cold")
    if stage == "asm":
        return _assembly(binary.path)
    if stage != "sass":
        return _file(binary.path, stage).read_text()
    import triton

    return _run(triton.knobs.nvidia.nvdisasm.path, "-c", str(_file(binary.path, "cubin")))


def _assembly(library: str) -> str:
    objdump = shutil.which("objdump") or shutil.which("llvm-objdump")
    if objdump is None:
        raise LookupError("objdump is not installed; it comes with binutils")
    functions = _run(objdump, "-d", "-C", "--no-show-raw-insn", library).split("\n\n")
    own = [text for text in functions if re.match(r"\w+ <_?kernel(\._omp_fn\.\d+)?>:", text)]
    if not own:
        raise LookupError("its library has no symbol named kernel")
    return "\n\n".join(own) + "\n"
