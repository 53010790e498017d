"""Figures as people read them."""

from __future__ import annotations


def _three_digits(value: float) -> str:
    return (
        f"{value:,.0f}" if value >= 99.95 else f"{value:.1f}" if value >= 9.995 else f"{value:.2f}"
    )


def seconds(value_s: float) -> str:
    """``0.0121`` reads ``12.1 ms``."""
    for unit, size in (("s", 1.0), ("ms", 1e-3), ("µs", 1e-6)):
        if value_s >= size * 0.9995:
            return f"{_three_digits(value_s / size)} {unit}"
    return f"{value_s * 1e9:.0f} ns"


def size(value_bytes: float) -> str:
    """``1_500_000`` reads ``1.50 MB``."""
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if value_bytes >= scale * 0.9995:
            return f"{_three_digits(value_bytes / scale)} {unit}"
    return f"{value_bytes:.0f} B"


def count(number: int, noun: str, plural: str | None = None) -> str:
    """``count(2, "kernel")`` reads ``2 kernels``."""
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def place(file: str | None, line: int | None) -> str:
    """Format a file and a line as ``In [3], line 10``."""
    if file is None:
        return "an unknown line"
    return file if line is None else f"{file}, line {line}"


def percent(fraction: float) -> str:
    """Format a fraction to two figures, as ``0.12%``; mere rounding reads ``under 0.001%``."""
    if fraction < 1e-5:
        return "under 0.001%" if fraction else "0%"
    return f"{fraction * 100:.2g}%" if fraction < 0.99 else f"{fraction:.0%}"
