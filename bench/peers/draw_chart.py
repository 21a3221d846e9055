#!/usr/bin/env python3
"""Draws saved results as bars: the share of the floor that backreel and its best peer reach on each case."""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

Json = dict[str, Any]

OUR_COLOUR, THEIR_COLOUR, LINE_COLOUR = "#1f6feb", "#b4bac2", "#57606a"
BAR_HEIGHT = 0.38

# Text stays text, and the same results give the same bytes.
STYLE: Any = {"font.size": 9, "svg.fonttype": "none", "svg.hashsalt": "backreel"}


def labels_of(results: list[Json]) -> list[str]:
    """Each case's name, and whatever else tells it from the others."""
    names = [result["case"] for result in results]
    shapes = ["x".join(map(str, result["shape"].values())) for result in results]
    columns = [[result[key] for result in results] for key in ("variant", "dtype", "pass")]
    columns.append([" ".join(result["switches"]) for result in results])
    telling = [names, *(column for column in columns if len(set(column)) > 1)]
    if "custom" in names or len(set(zip(names, shapes, strict=True))) > len(set(names)):
        telling.insert(1, shapes)
    return [", ".join(filter(None, parts)) for parts in zip(*telling, strict=True)]


def peer_label_of(document: Json) -> str:
    names = {result["best_peer"] for result in document["results"] if "best_peer" in result}
    if len(names) != 1:
        return "the best peer"
    (name,) = names
    return f"{name} {document['peer_versions'][name].partition('+')[0]}"


def draw_op(axes: Axes, results: list[Json], peer_label: str) -> None:
    rows = range(len(results))
    compared = [(row, result) for row, result in enumerate(results) if "speedup" in result]
    lift = BAR_HEIGHT / 2 if compared else 0
    ours = [result["share"] for result in results]
    theirs = [result["share"] / result["speedup"] for _, result in compared]
    axes.barh([row - lift for row in rows], ours, BAR_HEIGHT, color=OUR_COLOUR, label="backreel")
    if compared:
        below = [row + lift for row, _ in compared]
        axes.barh(below, theirs, BAR_HEIGHT, color=THEIR_COLOUR, label=peer_label)
        beside_bars = axes.get_yaxis_transform()
        axes.set_title("speed-up", x=1.1, ha="right", loc="right", fontsize=9, color=LINE_COLOUR)
        for row, result in compared:
            axes.text(1.1, row, f"{result['speedup']:.2f}x", transform=beside_bars, ha="right", va="center")

    axes.axvline(1, color=LINE_COLOUR, linewidth=0.8, linestyle="--")
    axes.set_title(results[0]["op"], loc="left", fontweight="bold")
    axes.set_yticks(rows, labels_of(results))
    axes.set_ylim(len(results) - 0.5, -0.5)
    axes.set_xlim(0, 1.02 * max(1, *ours, *theirs))
    axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.tick_params(axis="y", length=0)
    axes.spines[["top", "right", "left"]].set_visible(False)


def draw(document: Json) -> Figure:
    by_op: dict[str, list[Json]] = {}
    for result in document["results"]:
        by_op.setdefault(result["op"], []).append(result)
    if not by_op:
        raise ValueError("there are no results to draw")
    row_counts = [len(results) for results in by_op.values()]
    figure = Figure(figsize=(7.5, 0.6 + 0.6 * len(by_op) + 0.24 * sum(row_counts)), layout="constrained")
    panels = figure.subplots(len(by_op), squeeze=False, height_ratios=row_counts)[:, 0]
    legend: dict[str, Any] = {}
    for axes, results in zip(panels, by_op.values(), strict=True):
        draw_op(axes, results, peer_label_of(document))
        legend |= {bars.get_label(): bars for bars in axes.containers}
    panels[-1].set_xlabel(f"share of the floor's speed, on {document['hardware']}")
    figure.legend(legend.values(), legend.keys(), loc="outside upper center", ncols=2, frameon=False)
    return figure


def time_label_of(microseconds: float) -> str:
    return f"{microseconds / 1000:#.3g} ms" if microseconds >= 1000 else f"{microseconds:.3g} us"


def draw_headline(document: Json) -> Figure:
    """A compact chart of each case's first pass: backreel's time as a part of the best peer's."""
    first_passes: dict[str, Json] = {}
    for result in document["results"]:
        shape = " x ".join(map(str, result["shape"].values()))
        size = result["case"] if result["op"] == "step" else shape
        first_passes.setdefault(f"{result['op']}, {result['dtype']} {size}", result)
    if not first_passes:
        raise ValueError("there are no results to draw")
    figure = Figure(figsize=(7.5, 0.5 + 0.28 * len(first_passes)), layout="constrained")
    axes = figure.subplots()
    rows = range(len(first_passes))
    axes.barh(rows, 1, 2 * BAR_HEIGHT, color=THEIR_COLOUR, label=peer_label_of(document))
    parts = [1 / result["speedup"] for result in first_passes.values()]
    axes.barh(rows, parts, 2 * BAR_HEIGHT, color=OUR_COLOUR, label="backreel")
    for row, result in zip(rows, first_passes.values(), strict=True):
        ours, speedup = result["time_us"], result["speedup"]
        label = f"{speedup:#.3g}x: {time_label_of(ours)} against {time_label_of(ours * speedup)}"
        axes.text(1.03 * max(1, *parts), row, label, va="center")
    axes.set_yticks(rows, list(first_passes))
    axes.set(xlim=(0, max(1, *parts)), ylim=(len(rows) - 0.5, -0.5), xticks=[])
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    axes.set_xlabel(f"time on {document['hardware']}; shorter is faster")
    figure.legend(loc="outside upper center", ncols=2, frameon=False, reverse=True)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="JSON from compare_with_peers.py or ./dev bench")
    parser.add_argument("chart", type=Path, help="the SVG file to write")
    parser.add_argument("--headline", action="store_true", help="draw times beside the peer's, compactly")
    arguments = parser.parse_args()
    with matplotlib.rc_context(STYLE):
        figure = (draw_headline if arguments.headline else draw)(json.loads(arguments.results.read_bytes()))
        figure.savefig(arguments.chart, metadata={"Date": None})


if __name__ == "__main__":
    try:
        main()
    except KeyError as field:
        sys.exit(f"draw_chart: the results lack the field {field}")
    except TypeError as error:
        sys.exit(f"draw_chart: a field of the results has the wrong type: {error}")
    except json.JSONDecodeError as error:
        sys.exit(f"draw_chart: the results are not JSON: {error}")
    except (OSError, ValueError) as error:
        sys.exit(f"draw_chart: {error}")
