"""Runs the requested measurements, and writes the tables and the chart."""

import argparse
import concurrent.futures
import hashlib
import multiprocessing
import shutil
import traceback
from collections.abc import Callable, Iterator
from importlib.metadata import version
from pathlib import Path
from types import ModuleType
from typing import Any

from benchmarks.networks import chart, measurement, models, tables, with_keras, with_pytorch
from benchmarks.results import Results

SUITES = {"networks": [*models.TUNED, with_keras.NETWORK], "others": list(models.OTHERS)}
MODES = list(with_pytorch.IMPLEMENTATIONS)
IMPLEMENTATIONS = sorted(
    {*with_pytorch.IMPLEMENTATIONS["inference"], *with_keras.IMPLEMENTATIONS["inference"]}
)
# `others` runs these only on request: `convert` has the kernels of `enable`, and Inductor takes
# minutes to compile.
OPTIONAL_IMPLEMENTATIONS = ("convert", "convert-cl", "inductor")
CACHE = Path("build/bench")


def run_suite(suite: str, options: argparse.Namespace, machine: dict[str, Any]) -> bool:
    """Return whether every implementation ran and gave correct values."""
    results = Results(options.out / suite, machine | {"openvino": version("openvino")})
    succeeded = True
    for network, mode, implementation in _list_selected_runs(suite, options):
        try:
            result = _run_in_subprocess(
                _measure_implementation,
                network,
                mode,
                implementation,
                _prepare_directory(network),
                options.threads,
            )
        except Exception as error:  # One implementation's failure must not abort the run.
            traceback.print_exc()
            result = {"failed": type(error).__name__}
        results.add_result(network, mode, implementation, result)
        succeeded &= "failed" not in result
    networks = [name for name in SUITES[suite] if name in results.values]
    text = tables.format_markdown(results, networks, with_targets=suite == "networks")
    results.path.with_suffix(".md").write_text(text)
    if charted := [name for name in networks if name in models.NETWORKS]:
        chart.draw_chart(results, charted).savefig(results.path.with_suffix(".png"), dpi=100)
    print(f"\n{text}")
    return succeeded


def _list_selected_runs(suite: str, options: argparse.Namespace) -> Iterator[tuple[str, str, str]]:
    for network in SUITES[suite]:
        if options.only not in network:
            continue
        has_layouts = network in models.NETWORKS and len(models.NETWORKS[network].shape) > 3
        for mode, implementations in _get_framework(network).IMPLEMENTATIONS.items():
            selected = options.contenders or [
                name
                for name in implementations
                if suite == "networks" or name not in OPTIONAL_IMPLEMENTATIONS
            ]
            for name in implementations:
                exists = has_layouts or not name.endswith("-cl")
                if exists and name in selected and mode in (options.modes or [mode]):
                    yield network, mode, name


def _get_framework(network: str) -> ModuleType:
    return with_keras if network == with_keras.NETWORK else with_pytorch


def _prepare_directory(network: str) -> Path:
    """The cache directory of a network's files, valid until the code that writes them changes."""
    modules = (models, measurement, _get_framework(network))
    cache_key = [Path(module.__file__).read_text() for module in modules]
    cache_key += [version(name) for name in ("torch", "monai", "keras")]
    directory = (
        CACHE / network.replace(" ", "-") / hashlib.sha256(str(cache_key).encode()).hexdigest()[:8]
    )
    if not (directory / "complete").exists():
        shutil.rmtree(directory.parent, ignore_errors=True)
        directory.mkdir(parents=True)
        _run_in_subprocess(_get_framework(network).prepare_files, network, directory)
        (directory / "complete").touch()
    return directory


def _measure_implementation(
    network: str, mode: str, name: str, directory: Path, threads: int
) -> dict[str, Any]:
    expected = directory / ("training.npy" if mode == "training" else "inference.npy")
    implementation = _get_framework(network).build_implementation(
        network, name, mode, directory, threads
    )
    return measurement.measure_implementation(implementation, expected)


def _run_in_subprocess(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call ``function`` in a new process, so allocators and thread pools do not carry over."""
    context = multiprocessing.get_context("forkserver")
    # The server has done the slow imports and nothing else.
    context.set_forkserver_preload([__name__, "torch._dynamo"])
    with concurrent.futures.ProcessPoolExecutor(1, context) as pool:
        return pool.submit(function, *arguments).result()
