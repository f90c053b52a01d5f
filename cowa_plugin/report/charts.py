"""Draw the report's charts. Each is returned as an SVG data URL."""

import base64
import io
import math
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from cowa_plugin.errors import escape_control_characters
from cowa_plugin.records.analysis import Analysis

Curves = Mapping[str, Mapping[str, Sequence[float]]]
"""The y values, by panel title and then by line label."""

_STYLE: Any = {
    "svg.fonttype": "none",  # The browser renders the text, so any language works.
    "svg.hashsalt": "cowa",
    "text.parse_math": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
}
_LINE_STYLES = ("-", "--", ":", "-.")
_LEGEND_COLUMN_COUNT = 5


class _Layer(NamedTuple):
    """The points of one legend entry in a scatter plot."""

    name: str
    mask: np.ndarray
    color: str
    marker: str = "o"


@contextmanager
def _use_style() -> Iterator[None]:
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph|.*constrained_layout")
        yield


def _to_data_url(figure: Figure, **options: Any) -> str:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="svg", metadata={"Date": None, "Creator": None}, **options)
    return "data:image/svg+xml;base64," + base64.b64encode(buffer.getvalue()).decode()


def _draw_panels(
    curves: Curves, line_labels: Sequence[str], draw_line: Callable[..., Any], **axis_labels: str
) -> str:
    """Draw one panel per key of `curves`. A line's index in `line_labels` sets its color and style."""
    column_count = min(3, len(curves))
    row_count = math.ceil(len(curves) / column_count)
    with _use_style():
        figure = Figure(figsize=(3 * column_count + 2, 2.3 * row_count), layout="constrained")
        lines = {}
        for panel_number, (title, panel) in enumerate(curves.items(), 1):
            axes = figure.add_subplot(
                row_count, column_count, panel_number, title=escape_control_characters(title), **axis_labels
            )
            for name, values in panel.items():
                index = line_labels.index(name)
                (lines[name],) = draw_line(
                    axes, values, color=f"C{index % 10}", linestyle=_LINE_STYLES[index // 10 % 4]
                )
        # The leading space stops matplotlib from omitting labels that start with an underscore.
        figure.legend(
            lines.values(),
            [f" {escape_control_characters(name)}" for name in lines],
            loc="outside right upper",
        )
        return _to_data_url(figure)


def draw_learning_curves(curves: Curves, line_labels: Sequence[str], ylabel: str, first_epoch: int) -> str:
    def draw_line(axes: Axes, values: Sequence[float], **style: Any) -> Any:
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        return axes.plot(np.arange(len(values)) + first_epoch, values, marker=".", markersize=4, **style)

    return _draw_panels(curves, line_labels, draw_line, xlabel="epoch", ylabel=ylabel)


def draw_risk_coverage(curves: Curves, line_labels: Sequence[str]) -> str:
    def draw_line(axes: Axes, values: Sequence[float], **style: Any) -> Any:
        return axes.plot(np.arange(1, len(values) + 1) * 100 / len(values), values, **style)

    return _draw_panels(curves, line_labels, draw_line, xlabel="coverage in %", ylabel="error in %")


def draw_tsne(analysis: Analysis, classes: Sequence[str]) -> str:
    """Plot the features before and after adaptation, by domain and, if labeled, by true target class."""
    is_target = np.arange(len(analysis.labels)) >= analysis.source_count
    colorings = {"domain": [_Layer("source", ~is_target, "C0"), _Layer("target", is_target, "C1")]}
    if class_layers := _build_class_layers(np.array(analysis.labels), is_target, classes):
        colorings["class"] = class_layers
    legend_heights = [0.17 * math.ceil(len(layers) / _LEGEND_COLUMN_COUNT) for layers in colorings.values()]
    heights = [3.6 + height for height in legend_heights]
    with _use_style():
        figure = Figure(figsize=(9, sum(heights)), layout="constrained")
        subfigures = figure.subfigures(len(colorings), 1, squeeze=False, height_ratios=heights)[:, 0]
        for subfigure, (coloring, layers) in zip(subfigures, colorings.items(), strict=True):
            layers = [layer for layer in layers if layer.mask.any()]
            for axes, stage in zip(subfigure.subplots(1, 2), ("before", "after"), strict=True):
                coordinates = np.array(getattr(analysis, stage).points)
                handles = [  # Rasterized markers make the SVG much smaller.
                    axes.scatter(*coordinates[mask].T, 12, color, marker=marker, lw=0, rasterized=True)
                    for _, mask, color, marker in layers
                ]
                axes.set(title=f"{stage}, by {coloring}", xticks=[], yticks=[])
                axes.spines[:].set(visible=True, color="0.8")
            names = [f" {_shorten_name(layer.name, 20)}" for layer in layers]
            options = {"ncols": _LEGEND_COLUMN_COUNT, "frameon": False, "markerscale": 2, "labelspacing": 0.3}
            subfigure.legend(handles, names, loc="outside lower center", handletextpad=0, **options)
        return _to_data_url(figure, dpi=130)


def _build_class_layers(labels: np.ndarray, is_target: np.ndarray, classes: Sequence[str]) -> list[_Layer]:
    """Give each of the largest target classes its own combination of color and marker."""
    has_class = is_target & (labels >= 0)
    class_sizes = Counter(labels[has_class].tolist())
    styles = [
        (f"C{index}", marker) for marker in "os^DvP*X" for index in range(10) if index != 7
    ]  # C7 is gray.
    shown_labels = sorted(label for label, _ in class_sizes.most_common(len(styles)))
    if not shown_labels:
        return []
    return [
        _Layer("source", ~is_target, "0.85"),
        _Layer("unknown", is_target & ~has_class, "black"),
        _Layer(
            f"{len(class_sizes) - len(styles)} smaller classes",
            has_class & ~np.isin(labels, shown_labels),
            "0.5",
        ),
        *(
            _Layer(
                classes[label] if label < len(classes) else str(label), is_target & (labels == label), *style
            )
            for label, style in zip(shown_labels, styles, strict=False)
        ),
    ]


def _shorten_name(name: str, max_length: int) -> str:
    name = escape_control_characters(name)
    return name if len(name) <= max_length else f"{name[: max_length - 1]}…"


def draw_confusion_matrix(counts: np.ndarray, classes: Sequence[str]) -> str:
    """Plot `counts` normalized by row (true class). Classes without images have no row."""
    names = [_shorten_name(name, 30) for name in classes]
    row_indices = counts.sum(1).nonzero()[0]
    percentages = 100 * counts[row_indices] / counts[row_indices].sum(1, keepdims=True)
    with _use_style():
        size = (2.8 + 0.17 * max(10, len(names)), 1.8 + 0.17 * max(10, len(row_indices)))
        figure = Figure(figsize=size, layout="constrained")
        axes = figure.add_subplot(xlabel="predicted", ylabel="true")
        image = axes.imshow(percentages, cmap="Blues", vmin=0, vmax=100, interpolation="none", aspect="auto")
        axes.set_xticks(range(len(names)), names, rotation=90)
        axes.set_yticks(range(len(row_indices)), [names[index] for index in row_indices])
        figure.colorbar(image, label="% of the true class")
        return _to_data_url(figure)
