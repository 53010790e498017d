"""Charts as SVG images in data URIs, since an untrusted notebook strips inline SVG."""

from __future__ import annotations

import base64
import math
from collections.abc import Sequence

from markupsafe import escape

from compile_magic.render import colours
from compile_magic.render.blocks import Curves, Series
from compile_magic.render.budget import printable
from compile_magic.report import units

STRIP_WIDTH = 400
_MARGIN = 6
_PLOT_WIDTH = STRIP_WIDTH - 2 * _MARGIN
_MOST_DOTS = 60
_GRID = "stroke='#888' stroke-opacity='.25'"


def _image(width: int, height: int, shapes: Sequence[str]) -> str:
    svg = (
        f"<svg xmlns='http://www.w3.org/2000/svg' width='{width}' height='{height}' "
        f"viewBox='0 0 {width} {height}' font-family='system-ui,sans-serif' font-size='11' "
        f"fill='{colours.GREY}'>{''.join(shapes)}</svg>"
    )
    return "data:image/svg+xml;base64," + base64.b64encode(svg.encode()).decode()


def _label(x: float, y: float, text: str, anchor: str = "middle") -> str:
    content = escape(printable(text, 24))
    return f"<text x='{x:.0f}' y='{y:.0f}' text-anchor='{anchor}'>{content}</text>"


def _ticks(end: float) -> list[float]:
    """Return round values from zero up to the end, at most six."""
    power = 10 ** math.floor(math.log10(end / 5))
    step = next(power * factor for factor in (1, 2, 5, 10) if end / (power * factor) < 6)
    return [step * index for index in range(int(end / step) + 1)]


def axis_end_s(every: Sequence[Series]) -> float:
    """End the axis past nearly all samples, so that one stall does not squash the rest."""
    ends = [0.0]
    for series in every:
        ordered, median_s = sorted(series.samples_s), series.median_s or 0
        high_s = ordered[round(0.95 * (len(ordered) - 1))] if ordered else 0
        ends.append(max(median_s, min(high_s, 2 * median_s)))
    return 1.08 * max(ends) or 1.0


def _x(time_s: float, end_s: float) -> float:
    return _MARGIN + _PLOT_WIDTH * min(max(time_s / end_s, 0), 1)


def strip(series: Series, end_s: float) -> str:
    """Draw a bar from zero to the median, under dots for the samples."""
    colour, median = colours.TONES[series.tone], _x(series.median_s or 0, end_s)
    grid = "".join(f"M{_x(tick, end_s):.0f}.5 0v28" for tick in _ticks(end_s))
    ordered = sorted(series.samples_s)
    if len(ordered) > _MOST_DOTS:  # Evenly spaced quantiles keep the shape.
        last = len(ordered) - 1
        ordered = [ordered[round(i * last / (_MOST_DOTS - 1))] for i in range(_MOST_DOTS)]
    # Steps of the golden ratio spread the dots evenly, and the same way each time.
    dots = "".join(
        f"<path d='M{_x(sample, end_s):.1f} {7 + 14 * (index * 0.618 % 1):.0f}h0'/>"
        for index, sample in enumerate(ordered)
    )
    # A wrong answer's bar is hollow: it is a time, but no result.
    paint = "fill='none' stroke-dasharray='3'" if series.tone == "error" else "stroke-opacity='0'"
    shapes = [
        f"<path d='{grid}' {_GRID}/><g fill='{colour}' stroke='{colour}'>",
        f"<path d='M{_MARGIN} 4H{median:.1f}v20H{_MARGIN}z' fill-opacity='.22' {paint}/>",
        f"<g stroke-width='3.5' stroke-linecap='round' stroke-opacity='.55'>{dots}</g>",
        f"<path d='M{median:.1f} 2v24' stroke-width='2'/></g>",
    ]
    return _image(STRIP_WIDTH, 28, shapes)


def time_axis(end_s: float) -> str:
    """Draw the labels that go under the strips."""
    labels = [_label(_MARGIN, 12, "0")]
    for tick in _ticks(end_s)[1:]:
        number, unit = units.seconds(tick).split()
        text, x = f"{float(number.replace(',', '')):g} {unit}", _x(tick, end_s)
        labels.append(_label(x, 12, text, "end" if x > STRIP_WIDTH - 22 else "middle"))
    return _image(STRIP_WIDTH, 16, labels)


def speedup_curves(chart: Curves) -> str:
    """Draw speed-up against a variable's values, evenly spaced, with a line at 1×."""
    width, left, top, bottom = 520, 40, 10, 170
    # The axis follows the medians; an interval that runs past it is cut.
    highest = max(point[1] for curve in chart.curves.values() for point in curve.values())
    end = 1.2 * max(highest, 1)

    def x(index: int) -> float:
        return left + (width - left) * (index + 0.5) / len(chart.values)

    def y(speedup: float) -> float:
        return bottom - (bottom - top) * min(max(speedup / end, 0), 1)

    shapes = []
    for tick in _ticks(end):
        shapes.append(f"<path d='M{left} {y(tick):.1f}H{width}' {_GRID}/>")
        shapes.append(_label(left - 6, y(tick) + 4, f"{tick:g}×", "end"))
    shapes.append(f"<path d='M{left} {y(1):.1f}H{width}' stroke='#888' stroke-dasharray='4'/>")
    shapes.append(_label(width, y(1) - 4, chart.baseline, "end"))
    for index in range(0, len(chart.values), math.ceil(len(chart.values) / 10)):
        shapes.append(_label(x(index), bottom + 15, chart.values[index]))
    shapes.append(_label((left + width) / 2, bottom + 31, chart.variable))
    for colour, curve in zip(colours.CURVES, chart.curves.values(), strict=False):
        # A point that failed leaves a gap in the line.
        line = "".join(
            f"{'L' if index - 1 in curve else 'M'}{x(index):.1f} {y(middle):.1f}"
            for index, (_, middle, _) in curve.items()
        )
        bars = "".join(f"M{x(i):.1f} {y(p[0]):.1f}V{y(p[2]):.1f}" for i, p in curve.items())
        dots = "".join(f"M{x(i):.1f} {y(p[1]):.1f}h0" for i, p in curve.items())
        shapes.append(
            f"<g stroke='{colour}' fill='none' stroke-linecap='round'>"
            f"<path d='{line}' stroke-width='2'/><path d='{bars}'/>"
            f"<path d='{dots}' stroke-width='7'/></g>"
        )
    return _image(width, bottom + 36, shapes)
