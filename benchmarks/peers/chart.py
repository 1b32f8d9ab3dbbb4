"""Draws the reports of `compare --json` as one chart: chart.py OUT.svg REPORT.json..."""

import json
import sys
from pathlib import Path

from matplotlib import pyplot

COLOURS = {"openvino": "#8fa6bd", "llama": "#c9b98f", "vllm": "#a9a9a9", "brim": "#0b7a63"}
NAMES = {"openvino": "OpenVINO GenAI", "llama": "llama.cpp", "vllm": "vLLM", "brim": "brim"}


def draw(axes, report, bits):
    """Each bar is a server's tokens a second over the best peer's."""
    servers = {}
    for server in report["servers"]:
        if server["bits"] == bits:
            servers.setdefault(server["name"].split("-")[0], server)
    width = 0.8 / len(servers)
    for x, workload in enumerate(report["workloads"]):
        rates = {name: s["median"].get(f"{workload}.tok_s", 0) for name, s in servers.items()}
        best = max(rate for name, rate in rates.items() if servers[name]["peer"])
        for i, (name, rate) in enumerate(rates.items()):
            place = x - 0.4 + (i + 0.5) * width
            bar = axes.bar(place, rate / best, width, color=COLOURS[name], label=NAMES[name])
            if name == "brim":
                axes.bar_label(bar, fmt="%.2fx")
    axes.set_xticks(range(len(report["workloads"])), list(report["workloads"]))
    axes.set_title(f"{report['model']}, {bits} bits", loc="left")
    axes.axhline(1, color="black", linewidth=0.5)
    axes.spines[["top", "right"]].set_visible(False)
    axes.margins(y=0.12)


def main():
    reports = [json.loads(Path(path).read_text()) for path in sys.argv[2:]]
    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "brim", "font.size": 9})
    size = 9, 0.4 + 2.4 * len(reports)
    figure, grid = pyplot.subplots(
        len(reports), 2, figsize=size, squeeze=False, layout="constrained"
    )
    for row, report in zip(grid, reports, strict=True):
        row[0].set_ylabel("Tokens/s over the best peer's")
        for axes, bits in zip(row, (16, 8), strict=True):
            draw(axes, report, bits)
    keys = dict(zip(*grid[0][0].get_legend_handles_labels()[::-1], strict=True))
    figure.legend(keys.values(), keys, loc="outside lower center", ncols=len(keys), frameon=False)
    figure.savefig(sys.argv[1], metadata={"Date": None})


if __name__ == "__main__":
    main()
