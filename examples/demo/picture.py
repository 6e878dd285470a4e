"""Slices of the scan and its segmentation, beside the loss curves."""

from pathlib import Path

import brain
import numpy as np
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.patches import Patch

COLORS = ("black", "#d9823b", "#f5efe0")
VIEWS = ("sagittal", "coronal", "axial")
SLICE_FRACTIONS = (0.42, 0.62, 0.55)


def save_figure(
    path: Path, scan: brain.Scan, predicted: np.ndarray, losses: dict[str, np.ndarray]
) -> None:
    figure = Figure(figsize=(14, 8), layout="constrained")
    slices, curves = figure.subfigures(1, 2, width_ratios=(5, 3))
    tissue = {"cmap": ListedColormap(COLORS), "vmin": 0, "vmax": 2, "interpolation": "nearest"}
    rows = {
        "T1": (scan.t1, {"cmap": "gray"}),
        "Template's tissue maps": (scan.labels, tissue),
        "U-Net on voxwin": (predicted, tissue),
    }
    for panels, (name, (volume, style)) in zip(slices.subplots(3, 3), rows.items(), strict=True):
        panels[0].set_ylabel(name)
        for axis, panel in enumerate(panels):
            plane = volume.take(int(SLICE_FRACTIONS[axis] * volume.shape[axis]), axis)
            panel.imshow(plane.T, origin="lower", **style)
            panel.set(xticks=[], yticks=[], title=VIEWS[axis] if name == "T1" else None)
    key = [Patch(fc=c, ec="grey", label=n) for c, n in zip(COLORS, brain.CLASSES, strict=True)]
    slices.legend(handles=key, loc="outside lower center", ncols=3, frameon=False)

    panel = curves.subplots()
    for (name, loss), width in zip(losses.items(), (4, 1.2), strict=True):
        panel.plot(range(1, len(loss) + 1), loss, linewidth=width, label=name)
    panel.set(xlabel="step", ylabel="cross-entropy", title="Training from the same weights")
    panel.set_ylim(bottom=0)
    panel.legend()
    figure.supxlabel(brain.CREDIT.replace("\n", " "), fontsize=8)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)
