"""The MNI152 brain that ships with nilearn, and training patches cut from it."""

from typing import NamedTuple

import numpy as np
from nilearn import datasets

CREDIT = (
    "Data: the ICBM 152 (2009a) T1 template and tissue maps, by Fonov, Collins and colleagues,\n"
    "McConnell Brain Imaging Centre, Montreal Neurological Institute, as shipped with nilearn."
)
CLASSES = ("other", "grey matter", "white matter")
PATCH = 32
BATCH = 2


class Scan(NamedTuple):
    """Axes run left to right, back to front and bottom to top."""

    t1: np.ndarray
    labels: np.ndarray

    @property
    def middle(self) -> int:
        """Training uses only the voxels behind this coronal index."""
        return max(self.t1.shape[1] // 2, PATCH)


def load_scan(voxel: int) -> Scan:
    t1, grey, white = (
        template().get_fdata(dtype=np.float32)[::voxel, ::voxel, ::voxel]
        for template in (
            datasets.load_mni152_template,
            datasets.load_mni152_gm_template,
            datasets.load_mni152_wm_template,
        )
    )
    labels = np.argmax([1 - grey - white, grey, white], axis=0)
    box = tuple(slice(indices.min(), indices.max() + 1) for indices in np.nonzero(t1))
    inside = t1[t1 > 0]
    standard = np.ascontiguousarray((t1[box] - inside.mean()) / inside.std())
    return Scan(standard, labels[box])


def sample_training_batches(scan: Scan, steps: int) -> list[tuple[np.ndarray, np.ndarray]]:
    """Images and labels, each ``(BATCH, PATCH, PATCH, PATCH)``."""
    start_limits = np.array(scan.t1[:, : scan.middle].shape) - PATCH + 1
    batches = []
    for corners in np.random.default_rng(0).integers(start_limits, size=(steps, BATCH, 3)):
        boxes = [tuple(slice(start, start + PATCH) for start in corner) for corner in corners]
        batches.append(tuple(np.stack([volume[box] for box in boxes]) for volume in scan))
    return batches


def compute_dice_scores(scan: Scan, predicted: np.ndarray) -> dict[str, float]:
    """The Dice score of each tissue against the template's map, in front of ``scan.middle``."""
    scores = {}
    for label, name in enumerate(CLASSES[1:], 1):
        ours, truth = (labels[:, scan.middle :] == label for labels in (predicted, scan.labels))
        scores[name] = 2 * (ours & truth).sum() / (ours.sum() + truth.sum())
    return scores
