"""Draws the steps of runs of `python -m convgrad.bench.models --compile --json FILE`. It needs matplotlib."""

import argparse
import json
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from convgrad.bench.models.steps import CHECKPOINTED, SAVES

_BARS = {  # the side, with its label and colour
    "pytorch": ("eager PyTorch", "0.78"),
    "compiled pytorch": ("torch.compile", "0.45"),
    "convgrad's backend": ('torch.compile(backend="convgrad")', "C0"),
}
_PANELS = {"card_seconds": "ms on the card", "seconds": "ms on the clock"}


def draw(rows: list[dict[str, Any]], device: str, path: Path) -> None:
    keys = [key for key in _PANELS if key in rows[0]["pytorch"]]
    figure = Figure(figsize=(2 + 3.6 * len(keys), 1.3 + 0.55 * len(rows)), layout="constrained")
    panels = figure.subplots(1, len(keys), sharex=True, sharey=True, squeeze=False)[0]
    height = 1 / (len(_BARS) + 0.7)
    for panel, key in zip(panels, keys, strict=True):
        for index, (side, (label, colour)) in enumerate(_BARS.items()):
            places = [place + (index - 1) * height for place in range(len(rows))]
            bars = panel.barh(
                places, [row[side][key] * 1e3 for row in rows], height, color=colour, label=label
            )
            panel.bar_label(bars, fmt="%.1f", padding=2, fontsize="x-small")
        panel.set_xlabel(f"{_PANELS[key]}, {device}")
        panel.margins(x=0.08)
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].set_yticks(
        range(len(rows)), [f"{row['model']}\n{row['mode']}" for row in rows], fontsize="small"
    )
    panels[0].set_ylim(len(rows) - 0.5, -0.5)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(path)


def draw_memory(rows: list[dict[str, Any]], device: str, path: Path) -> None:
    figure = Figure(figsize=(1 + 5 * len(rows), 4), layout="constrained")
    for panel, row in zip(figure.subplots(1, len(rows), squeeze=False)[0], rows, strict=True):
        for side, (label, colour) in (_BARS | {"convgrad": ("convgrad.nn.convert", "C1")}).items():
            steps = {name.partition(", ")[2]: row[name] for name in row if name.partition(", ")[0] == side}
            points = {
                name: (each["card_seconds"] * 1e3, each["peak_bytes"] / 2**20)
                for name, each in steps.items()
                if name in ("", CHECKPOINTED, *SAVES)
            }
            if points:
                panel.plot(*zip(*points.values(), strict=True), "o:", color=colour, label=label)
            for name, point in points.items():
                panel.annotate(name, point, (4, 4), textcoords="offset points", fontsize="x-small")
        panel.set(title=row["model"], xlabel=f"ms on the card, {device}", ylabel="peak, MiB", ylim=0)
        panel.spines[["top", "right"]].set_visible(False)
    figure.legend(*panel.get_legend_handles_labels(), loc="outside upper center", ncols=2, frameon=False)
    figure.savefig(path)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m convgrad.bench.models.chart", description=__doc__)
    parser.add_argument("json", type=Path, nargs="+")
    parser.add_argument("chart", type=Path, help="an SVG or PNG file")
    parser.add_argument("--memory", action="store_true", help="peak against time, for runs with --save")
    args = parser.parse_args(argv)
    runs = [json.loads(each.read_text()) for each in args.json]
    rows = [row for run in runs for row in run["steps"]]
    if args.memory:
        rows = [row for row in rows if "peak_bytes" in row.get(f"pytorch, {CHECKPOINTED}", ())]
    else:
        rows = [row for row in rows if row.keys() >= _BARS.keys()]
    if not rows:
        parser.error(f"no step was timed with {'--save on a GPU' if args.memory else '--compile'}")
    (draw_memory if args.memory else draw)(rows, runs[0]["setup"]["device"], args.chart)


if __name__ == "__main__":
    main()
