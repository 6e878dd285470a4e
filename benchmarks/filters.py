"""voxwin.ndimage on one thread, against SciPy, scikit-image, SimpleITK and OpenCV."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import cv2
import numpy as np
import SimpleITK as sitk
import skimage.filters
import skimage.morphology
import threadpoolctl
from scipy import ndimage as scipy_ndimage

import voxwin
from benchmarks.report import Row
from benchmarks.timing import measure_median_ms
from voxwin import ndimage

VOLUME, SMALL, TINY, IMAGE = (117, 141, 123), (53, 67, 75), (35, 39, 43), (1013, 1217)
FORTRAN_TARGET = 1 / 1.5
Calls = dict[str, Callable[[], Any]]


class Case(NamedTuple):
    name: str
    x: np.ndarray
    ours: Callable[[np.ndarray], Any]
    baselines: Calls
    target: float


def _make_noise(shape: tuple[int, ...], dtype: str = "float32") -> np.ndarray:
    scale = {"uint8": 256, "int16": 4096}.get(dtype, 1)
    return (scale * np.random.default_rng(0).random(shape)).astype(dtype)


def _build_case(
    function: str,
    x: np.ndarray,
    detail: str,
    target: float,
    baselines: Calls | None = None,
    with_scipy: bool = True,
    **options: Any,
) -> Case:
    """The values are checked against SciPy's, unless it is too slow to be a baseline."""
    ours, baselines = partial(getattr(ndimage, function), **options), baselines or {}
    if with_scipy:
        baselines["SciPy"] = partial(getattr(scipy_ndimage, function), x, **options)
        # SciPy truncates weighted integers after each axis.
        tolerance = 1e-5 if x.dtype.kind == "f" else 3 * (function == "gaussian_filter")
        np.testing.assert_allclose(ours(x), baselines["SciPy"](), rtol=0, atol=tolerance)
    name = f"{function} {detail} {'x'.join(map(str, x.shape))} {x.dtype}".replace("  ", " ")
    return Case(name, x, ours, baselines, target)


def _list_weighted_cases() -> Iterator[Case]:
    for dtype, sigmas in ("float32", (1, 2, 5, 8)), ("float64", (2,)), ("int16", (2,)):
        image = sitk.GetImageFromArray(x := _make_noise(VOLUME, dtype))
        for sigma in sigmas:
            baselines = {"SimpleITK": partial(sitk.SmoothingRecursiveGaussian, image, [sigma] * 3)}
            target = 6 if sigma < 5 else 4
            yield _build_case(
                "gaussian_filter", x, f"sigma {sigma}", target, baselines, sigma=sigma
            )
    image = sitk.GetImageFromArray(x := _make_noise(VOLUME))
    yield _build_case("gaussian_filter", x, "sigma 2 order 0,1,0", 6, sigma=2, order=(0, 1, 0))
    for function, baseline_call in (
        ("gaussian_gradient_magnitude", sitk.GradientMagnitudeRecursiveGaussian),
        ("gaussian_laplace", sitk.LaplacianRecursiveGaussian),
    ):
        yield _build_case(
            function, x, "sigma 2", 6, {"SimpleITK": partial(baseline_call, image, 2)}, sigma=2
        )
    yield _build_case(
        "sobel", x, "", 6, {"scikit-image": partial(skimage.filters.sobel, x, axis=2)}
    )
    yield _build_case("laplace", x, "", 6, {"scikit-image": partial(skimage.filters.laplace, x)})
    for size in 3, 9, 31:
        baselines = {"SimpleITK": partial(sitk.BoxMean, image, [size // 2] * 3)}
        yield _build_case("uniform_filter", x, f"k{size}", 6, baselines, size=size)


def _list_large_box_cases() -> Iterator[Case]:
    x = _make_noise(VOLUME)
    for function in "maximum_filter", "uniform_filter":
        for size in 15, 47, 131:
            yield _build_case(function, x, f"k{size}", 10, size=size)


def _list_morphology_cases() -> Iterator[Case]:
    # Blobs, as in a segmentation: the baselines' times depend on the mask.
    smooth = ndimage.gaussian_filter(_make_noise(VOLUME), 4)
    for radius, shape in (1, VOLUME), (3, SMALL), (7, TINY), (15, TINY):
        ball, detail = skimage.morphology.ball(radius, dtype=bool), f"ball {radius}"
        # SciPy's table of offsets takes gigabytes for the largest ball.
        with_scipy, element = radius < 15, ([radius] * 3, sitk.sitkBall)
        for dtype in "float32", "uint8":
            image = sitk.GetImageFromArray(x := _make_noise(shape, dtype))
            baselines: Calls = {"SimpleITK": partial(sitk.GrayscaleErode, image, *element)}
            yield _build_case("grey_erosion", x, detail, 20, baselines, with_scipy, footprint=ball)
        x = (smooth > np.median(smooth))[tuple(map(slice, VOLUME if radius < 7 else SMALL))].copy()
        image = sitk.GetImageFromArray(x.view(np.uint8))
        for name, baseline_call in ("erosion", sitk.BinaryErode), ("dilation", sitk.BinaryDilate):
            by_distance = getattr(skimage.morphology, f"isotropic_{name}")
            baselines = {"SimpleITK": partial(baseline_call, image, *element)}
            if radius > 3:
                baselines["scikit-image"] = partial(by_distance, x, radius)
            yield _build_case(f"binary_{name}", x, detail, 4, baselines, radius < 7, structure=ball)


def _list_rank_cases() -> Iterator[Case]:
    for size, shape in (3, SMALL), (5, TINY):
        image = sitk.GetImageFromArray(x := _make_noise(shape))
        baselines: Calls = {"SimpleITK": partial(sitk.Median, image, [size // 2] * 3)}
        yield _build_case("median_filter", x, f"k{size}", 20, baselines, size=size)
        yield _build_case("percentile_filter", x, f"20% k{size}", 20, percentile=20, size=size)
    for size, dtype in (9, "uint8"), (15, "uint8"), (9, "int16"), (15, "int16"):
        image = sitk.GetImageFromArray(x := _make_noise(TINY, dtype))
        baselines = {"SimpleITK": partial(sitk.Rank, image, 0.5, [size // 2] * 3)}
        if dtype == "uint8":
            baselines["scikit-image"] = partial(skimage.filters.rank.median, x, np.ones([size] * 3))
        yield _build_case("median_filter", x, f"k{size}", 2, baselines, False, size=size)
    for size in 101, 1001:
        yield _build_case(
            "median_filter", _make_noise((500_009,), "float64"), f"k{size}", 1, size=size
        )
    x = _make_noise(IMAGE, "uint8")
    for size in 3, 5, 9, 21, 51:
        baselines = {"OpenCV": partial(cv2.medianBlur, x, size)}
        case = _build_case(
            "median_filter", x, f"k{size}", 0.7, baselines, False, size=size, mode="nearest"
        )
        np.testing.assert_array_equal(case.ours(x), baselines["OpenCV"]())
        yield case


def _compute_numpy_mode(labels: np.ndarray) -> np.ndarray:
    """The mode of each 2x2x2 block, by counting the occurrences of each of its elements."""
    elements = [labels[z::2, y::2, x::2] for z, y, x in np.ndindex(2, 2, 2)]
    elements = np.sort(elements, axis=0)
    counts = sum((elements == element).view(np.uint8) for element in elements)
    return np.take_along_axis(elements, np.argmax(counts, axis=0)[None], 0)[0]


def _list_mode_cases() -> Iterator[Case]:
    labels = _make_noise((118, 142, 122), "uint8") % 5
    ours = partial(voxwin.mode_pool, window=(2, 2, 2))
    np.testing.assert_array_equal(ours(labels), _compute_numpy_mode(labels))
    baselines: Calls = {"NumPy": partial(_compute_numpy_mode, labels)}
    yield Case("mode_pool k2 118x142x122 uint8", labels, ours, baselines, 5)


def _list_fortran_cases() -> Iterator[Case]:
    x, ball = _make_noise(VOLUME), skimage.morphology.ball(3)
    for name, volume, call in (
        ("gaussian_filter sigma 2", x, partial(ndimage.gaussian_filter, sigma=2)),
        ("laplace", x, ndimage.laplace),
        ("maximum_filter k5", x, partial(ndimage.maximum_filter, size=5)),
        ("median_filter k3", x, partial(ndimage.median_filter, size=3)),
        ("grey_erosion ball 3", x, partial(ndimage.grey_erosion, footprint=ball)),
        ("binary_dilation ball 3", x > 0.99, partial(ndimage.binary_dilation, structure=ball)),
    ):
        baselines: Calls = {"C order": partial(call, volume)}
        yield Case(
            f"{name}, Fortran order", np.asfortranarray(volume), call, baselines, FORTRAN_TARGET
        )


def run_benchmark(only: str = "") -> Iterator[Row]:
    sitk.ProcessObject.SetGlobalDefaultNumberOfThreads(1)
    cv2.setNumThreads(1)
    with threadpoolctl.threadpool_limits(1):
        for cases in (
            _list_weighted_cases,
            _list_large_box_cases,
            _list_morphology_cases,
            _list_rank_cases,
            _list_mode_cases,
            _list_fortran_cases,
        ):
            for name, x, ours, baselines, target in cases():
                if only in name:
                    times = measure_median_ms({"voxwin": partial(ours, x), **baselines}, 0.03)
                    baseline = min(baselines, key=times.__getitem__)
                    ms = times["voxwin"], baseline, times[baseline]
                    yield Row("filter", name, "forward", *ms, target, {}, times)
