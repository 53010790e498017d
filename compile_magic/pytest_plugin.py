"""The ``compile_bench`` fixture. pytest loads this at every start, so it imports little."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from compile_magic.report.model import Report


def _compile_bench(
    target: Callable[..., Any],
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    min_speedup: float | None = None,
    max_graph_breaks: int | None = None,
    max_recompiles: int | None = None,
    **settings: Any,
) -> Report:
    __tracebackhide__ = True
    import warnings

    from compile_magic import bench
    from compile_magic.render.limits import Limits

    limits = Limits.parse(min_speedup, max_graph_breaks, max_recompiles)
    report = bench(target, args, kwargs, **settings)
    for doubt in limits.doubts(report):
        warnings.warn(doubt, stacklevel=2)
    if failures := list(limits.failures(report)):
        pytest.fail("\n\n".join(failures), pytrace=False)
    return report


@pytest.fixture
def compile_bench() -> Callable[..., Report]:
    """Call it as compile_magic.bench(). It fails the test if compiled code is wrong or did not run.

    min_speedup, max_graph_breaks and max_recompiles add limits. It returns the report.
    """
    return _compile_bench
