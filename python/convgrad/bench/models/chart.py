"""Draws the steps of runs of `python -m convgrad.bench.models --compile --json FILE`. It needs matplotlib."""

import argparse
import json
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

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


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m convgrad.bench.models.chart", description=__doc__)
    parser.add_argument("json", type=Path, nargs="+")
    parser.add_argument("chart", type=Path, help="an SVG or PNG file")
    args = parser.parse_args(argv)
    runs = [json.loads(each.read_text()) for each in args.json]
    rows = [row for run in runs for row in run["steps"] if row.keys() >= _BARS.keys()]
    if not rows:
        parser.error("no step was timed with --compile")
    draw(rows, runs[0]["setup"]["device"], args.chart)


if __name__ == "__main__":
    main()
