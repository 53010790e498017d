"""Write each kernel of a run as a file of its own."""

from __future__ import annotations

import re
from pathlib import Path

from compile_magic.compiler.inductor.standalone import file_text
from compile_magic.errors import ReportError
from compile_magic.explain.notes import warning
from compile_magic.explain.run import Run
from compile_magic.report.model import Note
from compile_magic.report.units import count
from compile_magic.runtime.files import write_whole

_MOST_NAME_CHARS = 100


def _files(run: Run, bare: dict[str, str]) -> dict[str, str]:
    """Each kernel's text by file name. ``bare`` gets the reason for each that cannot run alone."""
    files, report = {}, run.report
    for index, kernel in enumerate(report.variants[0].kernels if report.variants else []):
        stem = f"{index + 1:03}_" + re.sub(r"\W", "_", kernel.name, flags=re.A)[:_MOST_NAME_CHARS]
        launched = run.artifacts[index].launched if run.artifacts else None
        try:
            if kernel.language == "metal" or (kernel.is_users and launched is None):
                raise LookupError("only what Inductor builds for a CPU or a CUDA GPU gets a script")
            if launched is None:
                raise LookupError("a saved report holds no sample inputs")
            files[f"{stem}.py"] = file_text(launched)
        except LookupError as reason:
            if kernel.language != "extern" and kernel.source_id is not None:
                name = f"{stem}.{'py' if kernel.language == 'triton' else kernel.language}"
                files[name], bare[name] = report.sources[kernel.source_id], str(reason)
    return files


def write_kernels(run: Run, folder: str) -> list[Note]:
    """Write the kernels to a folder, made if need be. Files of the same name are replaced whole."""
    bare: dict[str, str] = {}
    files, path = _files(run, bare), Path(folder).expanduser()
    if not files:
        raise ReportError("This run has no kernels to save. Inductor is the backend that has.")
    try:
        path.mkdir(parents=True, exist_ok=True)
        for name, text in files.items():
            write_whole(path / name, text.encode())
    except OSError as error:
        raise ReportError(
            f"Cannot write to {folder}: {error.strerror}. Give --save a folder that you can write."
        ) from None
    notes = [Note(text=f"Wrote {count(len(files), 'file')} to {folder}.")]
    if bare:
        name, reason = next(iter(bare.items()))
        text = f"Source alone, which does not run by itself, is in {count(len(bare), 'file')}"
        notes.append(warning(f"{text}, such as {name}: {reason}."))
    return notes
