"""The modelled efficiency of each network, layer and filter on each of a few machines."""

import argparse
import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import numpy as np
import torch
import voxwin_torch
from voxwin_torch.compiler import backend

import voxwin
from benchmarks import report
from benchmarks.networks import models
from benchmarks.scaling.timeline import Recorder, Timeline, merge_fastest
from voxwin import ndimage, ops
from voxwin.graph import steps

# Each core's speed.
MACHINES = {
    "8": [1] * 8,
    "16": [1] * 16,
    "64": [1] * 64,
    "4 + 4 at 1/3": [1] * 4 + [1 / 3] * 4,
    "8 + 16 at 1/2": [1] * 8 + [1 / 2] * 16,
}
REPEATS = 3
COLUMNS = ["one core, ms", *MACHINES, "serial on 16, ms", "work of the plans for 16", "for 64"]
METHOD = """Modelled, not measured. Each task of the plans for a machine is timed on one thread, and
the times are replayed on its cores as the pool would schedule them. Efficiency is the time on one
core, over the modelled time and the sum of the cores' speeds. Shared caches and memory bandwidth
are left out, and so is all but voxwin's operations in the eager and training rows.
"""
VOLUME = 192, 192, 192
VOLUME_OPERATIONS: dict[str, Callable[[Any], Any]] = {
    "gaussian_filter": lambda x: ndimage.gaussian_filter(x, 2),
    "uniform_filter": lambda x: ndimage.uniform_filter(x, 5),
    "maximum_filter": lambda x: ndimage.maximum_filter(x, 5),
    "median_filter": lambda x: ndimage.median_filter(x, 3),
    "grey_dilation": lambda x: ndimage.grey_dilation(x, footprint=np.tri(5) * np.ones((5, 1, 1))),
    "correlate": lambda x: ndimage.correlate(x, x[:3, :3, :3]),
    "max_pool": lambda x: voxwin.max_pool(x[None, None], 2),
    "avg_pool": lambda x: voxwin.avg_pool(x[None, None], 3, 1),
}

# By the number of cores, every run of a layer.
Runs = dict[int, list[Timeline]]


def run_suite(suite: str, options: argparse.Namespace, machine: dict[str, Any]) -> bool:
    recorder, total_rows, layer_tables = Recorder(), [], []
    for case, call, counts_rest in _list_cases(recorder, options.only):
        layers: dict[str, Runs] = defaultdict(lambda: defaultdict(list))
        total_runs: Runs = defaultdict(list)
        for cores in sorted({1, *map(len, MACHINES.values())}):
            for repeats in zip(
                *[recorder.record_call(call, cores) for _ in range(REPEATS)], strict=True
            ):
                if (name := repeats[0][0]) != "the rest" or counts_rest:
                    total_runs[cores].append(
                        best := merge_fastest([timeline for _, timeline in repeats])
                    )
                    layers[name][cores].append(best)
        total_rows.append(_format_row(case, total_runs))
        print(total_rows[-1], flush=True)
        if len(layers) > 1:
            rows = [_format_row(f"{len(runs[1])} of {name}", runs) for name, runs in layers.items()]
            layer_tables.append(f"## {case}\n\n{_format_table(rows)}")
    path = options.out / f"{suite}.md"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n".join([METHOD, _format_table(total_rows), *layer_tables]))
    print(f"\n{METHOD}\n{_format_table(total_rows)}\nWrote {path}, which has every layer")
    return True


def _list_cases(recorder: Recorder, only: str) -> Iterator[tuple[str, Callable[[], Any], bool]]:
    """Yield each case's name, its call, and whether the time outside its layers counts."""
    for name, network in models.TUNED.items():
        for mode in [mode for mode in ("fused", "eager", "training") if only in f"{name}, {mode}"]:
            torch.manual_seed(0)
            model, x = network.build().train(mode == "training"), torch.randn(network.shape)
            model = torch.compile(model, backend=backend) if mode == "fused" else model
            with _instrument_layers(recorder), voxwin_torch.enable():
                yield (
                    f"{name}, {mode}",
                    functools.partial(_run_step, model, x, mode),
                    mode == "fused",
                )
    volume = np.random.default_rng(0).standard_normal(VOLUME, np.float32)
    for name, function in VOLUME_OPERATIONS.items():
        if only in (case := f"{name} on a volume"):
            yield case, functools.partial(function, volume), True


def _run_step(model: Any, x: torch.Tensor, mode: str) -> None:
    with torch.set_grad_enabled(mode == "training"):
        y = model(x)
    if y.requires_grad:
        y.square().mean().backward()


@contextlib.contextmanager
def _instrument_layers(recorder: Recorder) -> Iterator[None]:
    """A layer is an op of ``ops.TABLE``, or a step of a fused network."""

    def run_op(op: Any, options: Any, operands: Any, *rest: Any) -> Any:
        sizes = [steps.format_shape(each.shape) for each in operands if np.ndim(each) > 2]
        name = f"{op.name} {', '.join(sizes)}"
        return recorder.record_layer(name, original_run, op, options, operands, *rest)

    def bind_step(step: Any, *arguments: Any) -> Any:
        return functools.partial(
            recorder.record_layer, _format_step_name(step), original_bind(step, *arguments)
        )

    original_run, original_bind = ops.OpDef.run, steps.Step.bind
    with (
        mock.patch.object(ops.OpDef, "run", run_op),
        mock.patch.object(steps.Step, "bind", bind_step),
    ):
        yield


@functools.cache
def _format_step_name(step: Any) -> str:
    weight = f" by {steps.format_shape(step.weight.shape)}" if getattr(step, "weight", None) else ""
    return f"{str(step).partition('(')[0]}{weight} to {steps.format_shape(step.out.shape)}"


def _format_row(name: str, runs: Runs) -> str:
    work = {cores: sum(each.work for each in runs[cores]) for cores in runs}
    efficiencies = [
        f"{work[1] / sum(speeds) / sum(t.simulate_time(speeds) for t in runs[len(speeds)]):.0%}"
        for speeds in MACHINES.values()
    ]
    serial, extra = sum(each.serial for each in runs[16]), [work[n] / work[1] for n in (16, 64)]
    return report.format_row([name, 1000 * work[1], *efficiencies, 1000 * serial, *extra])


def _format_table(rows: list[str]) -> str:
    header = [report.format_row(["", *COLUMNS]), report.format_row(["---"] * (1 + len(COLUMNS)))]
    return "\n".join([*header, *rows, ""])
