"""Times the same calls under several builds of the kernels, interleaved.

    python -m benchmarks.builds python "env PYTHONPATH=build/clang/lib python" \\
        "ci/wine.sh build/env-windows"

Each argument is a command that starts a Python with a build. A ratio is a later build's time over
the first's, as the median of the rounds. This needs only NumPy.
"""

import argparse
import functools
import shlex
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator

import ml_dtypes
import numpy as np

import voxwin
from benchmarks.cases import FIXED, Case
from voxwin import ndimage, ops, shapes
from voxwin.runtime import memory

ROUNDS, SECONDS = 9, 0.01

Call = Callable[[], object]


@functools.lru_cache(maxsize=4)
def make_noise(
    shape: tuple[int, ...], dtype: str = "float32", channels_last: bool = False
) -> np.ndarray:
    """Values from 0 to 100, in channels-last memory order if ``channels_last``."""
    array = memory.empty((shape[0], *shape[2:], shape[1]) if channels_last else shape, dtype)
    array[...] = np.resize(np.random.default_rng(0).random(100_003) * 100, array.shape)
    return memory.view_channels_first(array, channels_last)


def bind_operator(
    case: Case, channels_last: bool, gradients: bool = False, dtype: str = ""
) -> Call:
    x = make_noise(case.shape, dtype or case.dtype, channels_last)
    if not case.out_channels:
        return lambda: getattr(voxwin, case.op)(x, case.window, case.stride, case.pad)
    weight = np.random.default_rng(0).standard_normal(case.weight_shape).astype(x.dtype)
    window = case.stride, case.pad
    forward = functools.partial(getattr(voxwin, case.op), x, weight, None, *window)
    if not gradients:
        return lambda: forward(groups=case.groups)
    params = ops.Convolution.from_geometry(
        shapes.conv_info(x.shape, weight.shape, *window, groups=case.groups)
    )
    dy = make_noise(forward(groups=case.groups).shape, case.dtype, channels_last)
    return lambda: (
        ops.TABLE["conv_input"].run(params, (dy, weight, None)),
        ops.TABLE["conv_weight"].run(params, (x, dy)),
    )


def bind_pointwise(name: str, channels_last: bool) -> Call:
    x = make_noise((1, 32, 40, 40, 40), last=channels_last)
    if name == "norm":
        params = ops.Normalization((shapes.Bins(40, 1),) * 3, 32, 32)
        return lambda: ops.TABLE["norm"].run(params, (x, None, None))
    resampling = ops.Resampling((shapes.Bins(40, 80),) * 3, name)
    return lambda: ops.TABLE["resample"].run(resampling, (x,))


def bind_filter(name: str, size: int, dtype: str) -> Call:
    volume = make_noise((75, 91, 83), dtype)
    return lambda: getattr(ndimage, f"{name}_filter")(volume, size)


def list_calls() -> Iterator[tuple[str, Callable[[], Call]]]:
    for channels_last, layout in (True, "channels-last"), (False, "channels-first"):
        for case in FIXED:
            yield f"{case} {layout}", functools.partial(bind_operator, case, channels_last)
            if case.op == "conv" and channels_last:
                yield (
                    f"{case} gradients",
                    functools.partial(bind_operator, case, channels_last, True),
                )
        for name in "norm", "nearest", "linear":
            yield f"{name} {layout}", functools.partial(bind_pointwise, name, channels_last)
    for dtype in "float16", ml_dtypes.bfloat16.__name__:
        yield f"{FIXED[1]} {dtype}", functools.partial(bind_operator, FIXED[1], True, dtype=dtype)
    filters = {"gaussian": [2], "uniform": [9], "maximum": [3, 31], "median": [3, 5]}
    for dtype in "float32", "uint8":
        for name, sizes in filters.items():
            for size in sizes:
                yield f"{name} {size} {dtype}", functools.partial(bind_filter, name, size, dtype)
    yield "median 11 uint8", functools.partial(bind_filter, "median", 11, "uint8")


def serve_timings() -> None:
    """For each call name on stdin, print its minimum time over ``SECONDS``."""
    prepare = functools.lru_cache(maxsize=1)(lambda name: dict(list_calls())[name]())
    for line in sys.stdin:
        call, times = prepare(line.strip()), [0.0]
        call()
        while sum(times) < SECONDS:
            start = time.perf_counter()
            call()
            times.append(time.perf_counter() - start)
        print(min(times[1:]), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.builds", description=__doc__)
    parser.add_argument("commands", nargs="+")
    parser.add_argument("--only", default="", help="keep the calls whose name has this text")
    options = parser.parse_args()
    program = ["-c", "from benchmarks import builds; builds.serve_timings()"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    builds = [subprocess.Popen(shlex.split(text) + program, **pipes) for text in options.commands]

    def request_timing(build: subprocess.Popen[str], name: str) -> float:
        print(name, file=build.stdin, flush=True)
        return float(build.stdout.readline())

    table = []
    for name in (name for name, _ in list_calls() if options.only in name):
        times = np.array([[request_timing(build, name) for build in builds] for _ in range(ROUNDS)])
        first = np.median(times[:, 0])
        table.append(np.median(times[:, 1:] / times[:, :1], axis=0))
        print(name, f"{1000 * first:.2f} ms", *(f"{r:.2f}" for r in table[-1]), sep=" | ")
    for summary in statistics.geometric_mean, max:
        print(summary.__name__, "", *(f"{summary(c):.2f}" for c in np.transpose(table)), sep=" | ")
    for build in builds:
        build.communicate()


if __name__ == "__main__":
    main()
