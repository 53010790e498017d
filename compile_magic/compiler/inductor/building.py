"""Build one kernel by itself, as a wrapper would: the original, or an edit of it."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any
from unittest.mock import patch

import torch

from compile_magic.compiler.inductor import editable
from compile_magic.compiler.inductor.editable import BuildError, Module, Original
from compile_magic.compiler.inductor.options import option_patch
from compile_magic.errors import first_line

_CELL = "cell"
_CPP_ERROR = re.compile(r"^(.*?):(\d+):(?:\d+:)? (?:fatal )?error: (.*)", re.M)


def cpp_options(given: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that reach the C++ compiler: this process's, under those of one compile."""
    from torch._inductor import config

    options = {**config.get_config_copy(), **given}
    plain = (str, int, float, tuple, type(None))
    return {k: v for k, v in options.items() if k.startswith("cpp.") and isinstance(v, plain)}


@contextlib.contextmanager
def _apart(original: Original, folder: str) -> Iterator[None]:
    """For a block, send Inductor's files to ``folder``. Triton keeps its cache, keyed by hash."""
    from torch._inductor.cpu_vec_isa import pick_vec_isa
    from torch._inductor.runtime.cache_dir_utils import triton_cache_dir

    places = {"TORCHINDUCTOR_CACHE_DIR": folder}
    if original.definition.language == "cpp":
        pick_vec_isa()  # its trial programs take seconds, but for those in the usual cache
    else:
        index = re.search(r"DeviceProperties\(type='\w+', index=(\d+)", original.definition.source)
        places["TRITON_CACHE_DIR"] = triton_cache_dir(int(index[1]) if index else 0)
    with patch.dict(os.environ, places):
        yield


def _built(original: Original, source: str) -> Any:
    from torch._inductor.async_compile import AsyncCompile

    builder, given = AsyncCompile(), editable.builder_argument(original.definition)
    try:
        if original.definition.language == "cpp":
            return builder.cpp_pybinding(given, source)
        return builder.triton(given, source)
    finally:
        builder.wait({})


def _configured(original: Original) -> contextlib.AbstractContextManager[Any]:
    return option_patch({**original.options, "compile_threads": 1})


def build_original(original: Original, folder: str) -> Any:
    """Build the unedited kernel. For C++ it is the library that the model ran, if cached."""
    with _configured(original):
        if original.definition.language == "cpp":
            return _built(original, "\n" + original.definition.source)
        return build_edit(original, editable.cell_text(original), folder)


def build_edit(original: Original, text: str, folder: str) -> Any:
    """Build an edited kernel. Raises BuildError, with the line of ``text`` if it is known."""
    module = editable.module_of(original, text)
    is_cpp = original.definition.language == "cpp"
    source = f'#line 1 "{_CELL}"\n{text}\n#line 1 "bindings"\n' if is_cpp else module.source
    with _configured(original), _apart(original, folder):
        try:
            return _built(original, source)
        except Exception as error:
            if is_cpp:
                raise _cpp_error(error, text) from None
            raise triton_error(error, module, folder) from None


def _cpp_error(error: Exception, text: str) -> BuildError:
    output = str(error).split("\nOutput:\n", 1)[-1]  # without the command, which comes first
    if (first := _CPP_ERROR.search(output)) is None:
        return BuildError(re.sub(r"\S+\.so: ", "", first_line(error)), None, output)
    # An error inside a template is in a header, under the line of the cell that led there.
    led = re.findall(rf"^{_CELL}:(\d+):\d+:\s+required from here", output[: first.start()], re.M)
    line = int(first[2]) if first[1] == _CELL else int(led[-1]) if led else None
    if line is None and text.count("{") > text.count("}"):  # the bindings that follow then fail
        return BuildError("a brace is not closed", text.rstrip().count("\n") + 1, output)
    if line is None and first[1] == "bindings":
        line = text.count("\n", 0, max(text.find('extern "C"'), 0)) + 1
        return BuildError(f"{first[3]}. The parameters must keep their types.", line, output)
    return BuildError(first[3], line, output)


def triton_error(error: BaseException, module: Module, folder: str) -> BuildError:
    """Triton's error at the cell's line. Triton counts from the ``def`` that it was reading."""
    lines = module.source.split("\n")
    message, line = first_line(error), None
    for frame in traceback.extract_tb(error.__traceback__):
        if frame.filename.startswith(folder):
            line = module.lines.get(frame.lineno or 0, line)
    cause: BaseException | None = error
    while cause is not None:
        source, node = getattr(cause, "src", None), getattr(cause, "node", None)
        if isinstance(source, str) and (head := source.partition("\n")[0]) in lines:
            line = module.lines.get(lines.index(head) + getattr(node, "lineno", 1), line)
        said = getattr(cause, "error_message", None) if node else first_line(cause)
        message, cause = said or message, cause.__cause__
    return BuildError(message, line, str(error))


def launcher(kernel: Any, arguments: Sequence[Any], device: torch.device) -> Callable[[], object]:
    """A function that launches the kernel on these arguments, on the stream current now."""
    if not hasattr(kernel, "run"):
        return functools.partial(kernel, *arguments)
    from torch._dynamo.device_interface import get_interface_for_device

    interface: Any = get_interface_for_device(device.type)
    stream = None if device.type == "cpu" else interface.get_raw_stream(device.index or 0)
    return functools.partial(kernel.run, *arguments, stream=stream)
