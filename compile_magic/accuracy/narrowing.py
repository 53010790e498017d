"""Find the shortest run of items that still has a fault, in a logarithmic number of tries."""

from __future__ import annotations

from collections.abc import Callable, Iterator

Fails = Callable[[range], bool]


def narrowed(count: int, fails: Fails) -> Iterator[range]:
    """Ever shorter runs that were seen to fail. None comes if not even the whole does.

    The end is found by halving. The start is mostly close to it, so it is sought outwards.
    """
    passing, end = 0, count
    while end - passing > 1:
        middle = (passing + end) // 2
        if fails(range(middle)):
            yield range(end := middle)
        else:
            passing = middle
    start, beyond, reach = 0, end, 1
    while beyond - start > 1:
        middle = end - reach if not start and reach < end else (start + beyond) // 2
        if fails(range(middle, end)):
            yield range(start := middle, end)
        else:
            beyond, reach = middle, 2 * reach
    if (start, end) == (0, count) and count and fails(range(count)):
        yield range(count)
