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
AHEAD_COLOUR = "#c2410c"
BAR_HEIGHT = 0.38

# The headline's words. Its rows are models, then these layers, then other ops.
LAYERS = {
    "attention": "Attention",
    "rwkv7": "RWKV-7",
    "rwkv7_block": "RWKV-7 block",
    "moe": "Expert layer",
    "head": "Head and loss",
    "knn": "k nearest neighbours",
}
MODELS = {"granite": "Granite", "llama": "Llama", "qwen3": "Qwen3", "gpt2": "GPT-2"}
MODEL_PASSES = {"step": "a fine-tuning step", "token": "decoding a token", "forward": "reading a prompt"}
SIZES = {
    "model": "{layers} layers, {batch} x {length} tokens",
    "attention": "{batch} x {keys} tokens, {heads} heads of {width}",
    "rwkv7": "{batch} x {length} tokens, {heads} heads of {width}",
    "rwkv7_block": "{batch} x {length} tokens, {heads} heads of {width}",
    "moe": "{tokens} tokens, {choices} of {experts} experts",
    "head": "{tokens} tokens, {classes} classes",
    "knn": "{k} of {points} x {features}, {queries} queries",
}
# Libraries that are timed as one of PyTorch's ways.
OWN_NAMES = ("cuDNN", "SonicMoE", "Liger", "fla ", "FlashLib")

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
    time, unit = (microseconds / 1000, "ms") if microseconds >= 999.5 else (microseconds, "us")
    return f"{time:.{(time < 99.95) + (time < 9.995)}f} {unit}"


def title_of(result: Json) -> tuple[str, str]:
    """What was timed, in words, and its sizes."""
    op, shape = result["op"], result["shape"]
    name = result["case"].removesuffix("-step").removesuffix("-decode")
    name = MODELS.get(name, name)
    sizes = SIZES.get(op, " x ".join(f"{{{axis}}}" for axis in shape)).format(**shape)
    if op == "model":
        return f"{name}, {MODEL_PASSES[result['pass']]}", sizes
    work = "with gradients" if result["pass"] == "both" else result["pass"]
    variant = f", {result['variant']}" if op in ("attention", "rwkv7", "moe") else ""
    return f"{LAYERS.get(op, op)}, {work}", f"{name}{variant}: {sizes}"


def best_way_of(result: Json) -> str:
    peer = result["best_peer"]
    call: str = result["peers"][peer]["call"]
    return call if call.startswith(OWN_NAMES) else f"{peer} ({call})"


def draw_headline_row(axes: Axes, row: int, result: Json, remark: str) -> None:
    """The slower of the two fills the width."""
    ours, theirs = result["time_us"], result["peers"][result["best_peer"]]["time_us"]
    is_behind, slower = theirs < ours, max(ours, theirs)
    their_colour = AHEAD_COLOUR if is_behind else THEIR_COLOUR
    for place, time, colour in [(row - 0.19, ours, OUR_COLOUR), (row + 0.19, theirs, their_colour)]:
        axes.barh(place, time / slower, BAR_HEIGHT, color=colour)
        axes.text(1.22, place, time_label_of(time), ha="right", va="center", fontsize=8)
    ratio = f"{slower / min(ours, theirs):.2f}x"
    verdict = f"the peer is ahead, by {ratio}" if is_behind else f"backreel is {ratio} as fast"
    title, sizes = title_of(result)
    axes.text(-0.03, row - 0.19, title, ha="right", va="center", fontweight="bold")
    axes.text(-0.03, row + 0.19, sizes, ha="right", va="center", fontsize=8, color=LINE_COLOUR)
    colour = AHEAD_COLOUR if is_behind else OUR_COLOUR
    axes.text(1.27, row - 0.19, verdict, va="center", fontweight="bold", color=colour)
    axes.text(1.27, row + 0.19, best_way_of(result) + remark, va="center", fontsize=8, color=LINE_COLOUR)


def draw_headline(documents: list[Json]) -> Figure:
    """Each case's first pass beside the best peer. A later file's result replaces an earlier one's."""
    rows: dict[tuple[str, ...], tuple[Json, str]] = {}
    for document in documents:
        for result in document["results"]:
            key = tuple(
                str(result[field]) for field in ("op", "case", "variant", "dtype", "switches", "shape")
            )
            if rows.get(key, (result,))[0]["pass"] == result["pass"]:
                rows[key] = result, document["hardware"]
    if not rows:
        raise ValueError("there are no results to draw")
    hardware = documents[0]["hardware"]
    dtypes = " and ".join(sorted({result["dtype"] for result, _ in rows.values()}))
    height = 0.3 + 0.42 * len(rows)
    figure = Figure(figsize=(9, height))
    axes = figure.add_axes((0.35, 0.3 / height, 0.27, 1 - 0.3 / height))
    order = ["model", *LAYERS]
    ordered = sorted(rows.values(), key=lambda row: [*order, row[0]["op"]].index(row[0]["op"]))
    for row, (result, own_hardware) in enumerate(ordered):
        if "best_peer" not in result:
            raise ValueError(f"no peer was timed on {result['op']} {result['case']}")
        draw_headline_row(axes, row, result, "" if own_hardware == hardware else f", on {own_hardware}")
    axes.set(xlim=(0, 1), ylim=(len(rows) - 0.4, -0.6))
    axes.set_axis_off()
    caption = f"Time in {dtypes} on {hardware}: backreel above, the best peer below. Shorter is faster."
    figure.text(0.5, 0.12 / height, caption, ha="center", color=LINE_COLOUR)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "results", type=Path, nargs="+", help="JSON from compare_with_peers.py or ./dev bench"
    )
    parser.add_argument("chart", type=Path, help="the SVG file to write")
    parser.add_argument(
        "--headline", action="store_true", help="draw times beside the best peer's, from one or more files"
    )
    arguments = parser.parse_args()
    if arguments.chart.suffix == ".json":
        parser.error("the last file is the chart to write, and must not be JSON")
    if len(arguments.results) > 1 and not arguments.headline:
        parser.error("only --headline takes several files of results")
    documents = [json.loads(path.read_bytes()) for path in arguments.results]
    with matplotlib.rc_context(STYLE):
        figure = draw_headline(documents) if arguments.headline else draw(documents[0])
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
