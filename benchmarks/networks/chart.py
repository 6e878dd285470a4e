"""A bar chart of each network's inference time, for voxwin and every baseline."""

import math
from collections.abc import Sequence

from matplotlib.figure import Figure

from benchmarks.networks import models, tables
from benchmarks.results import Results

BASELINE, ROUNDED, EAGER, FUSED = "#9aa3ad", "#d3d8dd", "#6fa8d6", "#1f6fb2"
BARS = {
    "PyTorch": (tables.PYTORCH, BASELINE),
    "ONNX Runtime": (("ort",), BASELINE),
    "Inductor, frozen": (("inductor",), BASELINE),
    "OpenVINO": (("openvino",), BASELINE),
    "OpenVINO in bfloat16": (("openvino-bf16",), ROUNDED),
    "voxwin, enable()": (tables.ENABLE, EAGER),
    "voxwin, fused": (tables.FUSED, FUSED),
}


def draw_chart(results: Results, networks: Sequence[str]) -> Figure:
    measured = [results.get_results(network, "inference") for network in networks]
    bars = {
        k: bar for k, bar in BARS.items() if any(tables.find_fastest(m, bar[0]) for m in measured)
    }
    rows = math.ceil(len(networks) / 5)
    columns = math.ceil(len(networks) / rows)
    figure = Figure((max(2 + 1.8 * columns, 7), 0.4 + 2.6 * rows), layout="constrained")
    panels = figure.subplots(rows, columns, sharey=True, squeeze=False).ravel()
    for axes in panels[len(networks) :]:
        axes.remove()
    for axes, network, implementations in zip(panels, networks, measured, strict=False):
        for index, (names, color) in enumerate(bars.values()):
            if best := tables.find_fastest(implementations, names):
                axes.bar_label(axes.barh(index, best["ms"], color=color), fmt="%.0f", padding=2)
        size = "\N{MULTIPLICATION SIGN}".join(map(str, models.NETWORKS[network].shape[2:]))
        axes.set_title(f"{network}\n{size}", fontsize=10, loc="left")
        axes.set(xticks=[], xmargin=0.3, ylim=(len(bars) - 0.4, -0.6))
        axes.set_yticks(range(len(bars)), list(bars))
        axes.tick_params(length=0)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.supxlabel(
        f"Milliseconds for one inference on {results.machine['threads']} threads,"
        " in float32 unless named. Shorter is better.",
        fontsize=10,
    )
    return figure
