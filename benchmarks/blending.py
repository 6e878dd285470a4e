"""``map_patches`` against MONAI's sliding window, with a model that takes no time."""

import functools
from collections.abc import Iterator

import torch
from monai.data.utils import compute_importance_map
from monai.inferers import sliding_window_inference

import voxwin
from benchmarks.report import Row
from benchmarks.timing import measure_median_ms

CLASSES, BATCH, TARGET = 25, 4, 3
# The input's size, the window, and the layout of the model's results.
CASES = [
    ((160, 176, 144), (96, 96, 96), torch.contiguous_format),
    ((160, 176, 144), (96, 96, 96), torch.channels_last_3d),
    ((101, 123, 95), (64, 64, 64), torch.contiguous_format),
    ((101, 123, 95), (32, 32, 32), torch.contiguous_format),
    ((1500, 1300), (256, 256), torch.contiguous_format),
]


def run_benchmark() -> Iterator[Row]:
    for size, window, layout in CASES:
        for mode in "constant", "gaussian":
            yield _measure_case(size, window, layout, mode)


def _measure_case(
    size: tuple[int, ...], window: tuple[int, ...], layout: torch.memory_format, mode: str
) -> Row:
    x = torch.zeros(1, 1, *size)
    scores = torch.rand(BATCH, CLASSES, *window).contiguous(memory_format=layout)

    def model(patches: torch.Tensor) -> torch.Tensor:
        return scores[: len(patches)]

    weights = compute_importance_map(window, mode).numpy() if mode == "gaussian" else None
    baseline_call = functools.partial(
        sliding_window_inference, x, window, BATCH, overlap=0.5, mode=mode
    )
    ours = functools.partial(
        voxwin.map_patches, model, x, window, batch_size=BATCH, weights=weights
    )
    torch.testing.assert_close(ours(), baseline_call(lambda patches: model(patches).clone()))
    # MONAI weights results in place, so reused ones would decay to slow denormals. Zeros cannot.
    scores.zero_()
    times = measure_median_ms({"voxwin": ours, "MONAI": functools.partial(baseline_call, model)})
    name = f"{'x'.join(map(str, size))} k{window[0]} {mode}"
    name += "" if layout == torch.contiguous_format else ", channels-last results"
    return Row(
        "blending", name, "forward", times["voxwin"], "MONAI", times["MONAI"], TARGET, {}, times
    )
