"""The lines that load a package. They refuse the inputs that the package itself would misread."""

from __future__ import annotations

import textwrap
from typing import Any

_LINES = """\
import {modules}
from torch._inductor.package import AOTICompiledModel
from torch.utils._pytree import tree_leaves, tree_map_only

# It was built for this kind of processor and this torch, and may crash on an older processor.
loader = torch._C._aoti.AOTIModelPackageLoader({path}, "model", False, 1, {index})
package = AOTICompiledModel(loader)

def exported(*args, **kwargs):
    kwargs = dict(sorted(kwargs.items()))
    given = tree_map_only(torch.Tensor, torch.Tensor.contiguous, (args, kwargs))
    kinds = repr(tree_map_only(torch.Tensor, lambda t: (t.dtype, t.device, t.ndim), given))
    n = [size for t in tree_leaves(given) if torch.is_tensor(t) for size in t.shape]
    if kinds != package.get_metadata()["arguments"] or not ({sizes}):
        raise ValueError(f"The package was not built for {{kinds}}, of sizes {{n}}. Export again.")
{call}"""
_CALL = "return package(*given[0], **given[1])"
_AT_PRECISION = f"""\
before = torch.get_float32_matmul_precision()
try:
    torch.set_float32_matmul_precision("{{precision}}")
    {_CALL}
finally:
    torch.set_float32_matmul_precision(before)"""


def kinds_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
    """What those lines call ``kinds``: all about some arguments but the tensors' sizes."""
    scope: dict[str, Any] = {"given": (args, dict(sorted(kwargs.items())))}
    exec("import torch\nfrom torch.utils._pytree import tree_map_only", scope)
    return str(eval(_LINES.partition("kinds = ")[2].partition("\n")[0], scope))


def loading_lines(path: str, sizes: str, precision: str | None, device_index: int | None) -> str:
    """``sizes`` is a condition on ``n``, and ``precision`` that of float32 products."""
    modules = ["math"] if "math." in sizes else []
    if is_at_home := path.startswith("~"):
        modules.append("os.path")
    call = _CALL if precision in (None, "highest") else _AT_PRECISION.format(precision=precision)
    return _LINES.format(
        modules=", ".join([*modules, "torch"]),
        path=f"os.path.expanduser({path!r})" if is_at_home else repr(path),
        index=-1 if device_index is None else device_index,
        sizes=sizes,
        call=textwrap.indent(call, "    "),
    )
