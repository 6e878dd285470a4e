"""Train a small 3-D U-Net on a real MRI and segment it, with and without voxwin."""

import argparse
import os
from pathlib import Path

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")

import brain
import picture
import with_pytorch
import with_tensorflow
from comparison import print_table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100, help="training steps in PyTorch")
    parser.add_argument("--voxel", type=int, default=1, choices=[1, 2, 3], help="voxel size in mm")
    parser.add_argument("--out", type=Path, default=Path("out/demo.png"), help="the picture")
    options = parser.parse_args()
    if options.steps < 1:
        parser.error(f"--steps must be at least 1, got {options.steps}")

    scan = brain.load_scan(options.voxel)
    print(f"{brain.CREDIT}\nThe brain spans {scan.t1.shape} voxels of {options.voxel} mm.\n")
    batches = brain.sample_training_batches(scan, options.steps)
    pytorch_run = with_pytorch.run_comparisons(scan, batches)
    rows = pytorch_run.comparisons + with_tensorflow.run_comparisons(
        scan, batches[: max(options.steps // 6, 1)]
    )

    print_table(rows)
    scores = ", ".join(
        f"{name} {dice:.3f}"
        for name, dice in brain.compute_dice_scores(scan, pytorch_run.labels).items()
    )
    print(f"\nDice on the front half of the brain, which training never saw: {scores}")
    picture.save_figure(options.out, scan, pytorch_run.labels, pytorch_run.losses)
    print(f"Saved {options.out}")


if __name__ == "__main__":
    main()
