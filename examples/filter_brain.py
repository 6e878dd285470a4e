"""Draws the filters of voxwin.ndimage on the MNI brain: `python examples/filter_brain.py FILE`."""

import sys

import numpy as np
from demo.brain import CREDIT
from matplotlib.figure import Figure
from nilearn import datasets

from voxwin import ndimage

AXIAL_SLICE = 88


def make_ball(radius: int) -> np.ndarray:
    return np.square(np.indices([2 * radius + 1] * 3) - radius).sum(axis=0) <= radius**2


def apply_filters() -> dict[str, np.ndarray]:
    t1 = datasets.load_mni152_template().get_fdata(dtype=np.float32)
    noisy = t1 + np.random.default_rng(0).normal(0, 0.1, t1.shape).astype(np.float32)
    white = datasets.load_mni152_wm_template().get_fdata() > 0.5
    return {
        "T1, with noise added": noisy,
        "gaussian_filter, sigma 2": ndimage.gaussian_filter(noisy, 2),
        "median_filter, size 5": ndimage.median_filter(noisy, 5),
        "grey_closing of T1, ball 3": ndimage.grey_closing(t1, footprint=make_ball(3)),
        "gaussian_gradient_magnitude": ndimage.gaussian_gradient_magnitude(noisy, 1.5),
        "gaussian_laplace": ndimage.gaussian_laplace(noisy, 2),
        "White matter": white,
        "its binary_opening, ball 4": ndimage.binary_opening(white, make_ball(4)),
    }


def main(path: str) -> None:
    figure = Figure(figsize=(10, 6.6), layout="constrained")
    for panel, (title, volume) in zip(
        figure.subplots(2, 4).flat, apply_filters().items(), strict=True
    ):
        plane = volume[18:-18, 18:-22, AXIAL_SLICE].T
        low, high = np.percentile(plane.astype(float), (0.2, 99.8))
        panel.imshow(plane, "gray", vmin=low, vmax=high, origin="lower")
        panel.set_title(title, fontsize=10)
        panel.set_axis_off()
    figure.supxlabel(CREDIT, fontsize=8)
    figure.savefig(path, dpi=90)


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "filters.png")
