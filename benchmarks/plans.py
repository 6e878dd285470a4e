"""How well the planner chooses: the time of its plan divided by that of the fastest option."""

import random
import statistics
import time
from collections.abc import Iterator

import numpy as np

from benchmarks.report import Row
from voxwin import primitives, shapes
from voxwin.plans.conv.planner import list_all_options
from voxwin.primitives import conv_executors, gradient_executors
from voxwin.primitives.copies import allocate_dense

CHANNELS = [1, 3, 8, 16, 24, 32, 40, 48, 64, 96, 128, 160, 256, 320]
# The range of multiplications in a random layer, and the number of options that are timed again.
MIN_WORK, MAX_WORK, RETIMED_OPTIONS = 2e7, 3e9, 4


def _generate_layer(rng: random.Random) -> tuple[tuple[int, ...], tuple[int, ...], int, tuple]:
    while True:
        rank, window = rng.choice([1, 2, 2, 3, 3, 3]), rng.choice([1, 2, 3, 3, 3, 3, 5, 7])
        sizes = [rng.randint(5, {1: 9000, 2: 150, 3: 56}[rank]) for _ in range(rank)]
        batch, in_channels, out_channels = (
            rng.choice([1, 1, 2, 8]),
            rng.choice(CHANNELS),
            rng.choice(CHANNELS),
        )
        groups = in_channels if rng.random() < 0.15 else 1
        axes = shapes.resolve_axes(sizes, window, rng.choice([1, 1, 1, 2]), "same")
        weight = (
            in_channels if groups > 1 else out_channels,
            in_channels // groups,
            *[window] * rank,
        )
        work = batch * np.prod(weight) * np.prod([axis.count for axis in axes])
        if MIN_WORK < work * (16 if groups > 1 else 1) < MAX_WORK:
            return (batch, in_channels, *sizes), weight, groups, axes


def _measure_min_ms(plan, x, weight, y, repeats: int) -> float:
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        if plan.call.form == "weight":
            gradient_executors.execute_plan(plan, x, y, weight, None)
        else:
            source, out = (x, y) if plan.call.form == "forward" else (y, x)
            conv_executors.execute_plan(plan, source, weight, None, out, None)
        times.append(1000 * (time.perf_counter() - start))
    return min(times)


def _make_noise(shape: tuple[int, ...], channels_last: bool):
    array = allocate_dense(shape, channels_last, np.dtype(np.float32))
    values = np.random.default_rng(0).standard_normal(100_003, np.float32)
    array[...] = np.resize(values, shape)
    return array


def run_benchmark(seed: int, count: int) -> Iterator[Row]:
    rng, ratios, planning = random.Random(seed), [], []
    for _ in range(count):
        shape, weight_shape, groups, axes = _generate_layer(rng)
        form, channels_last = (
            rng.choice(["forward", "forward", "input", "weight"]),
            rng.random() < 0.5,
        )
        x, weight = _make_noise(shape, channels_last), _make_noise(weight_shape, False)
        y = _make_noise((shape[0], weight_shape[0], *[axis.count for axis in axes]), channels_last)
        start = time.perf_counter()
        chosen = primitives.conv_plan(form, x, weight, y, axes, groups)
        planning.append(1000 * (time.perf_counter() - start))
        plans = [option.build() for option in list_all_options(chosen.call)]
        plans.sort(key=lambda plan: _measure_min_ms(plan, x, weight, y, 2))
        candidates, times = [chosen, *plans[:RETIMED_OPTIONS]], {}
        for _ in range(3):
            for i, plan in enumerate(candidates):
                times[i] = min(times.get(i, np.inf), _measure_min_ms(plan, x, weight, y, 3))
        best = min(times, key=times.__getitem__)
        ratios.append(times[0] / times[best])
        case = f"{shape} by {weight_shape} s{axes[0].stride}{' CL' * channels_last}"
        extra = {"chosen": chosen.description, "planning ms": planning[-1]}
        baseline = candidates[best].description
        yield Row("plans", case, form, times[0], baseline, times[best], None, extra, {})
    print(
        f"Chosen over best: median {statistics.median(ratios):.3f}, "
        f"ninth decile {statistics.quantiles(ratios, n=10)[-1]:.2f}, worst {max(ratios):.2f}. "
        f"Planning: median {statistics.median(planning):.2f} ms, worst {max(planning):.2f} ms."
    )
