"""Runs ``nnUNetv2_predict`` on the MNI brain at 1.5 mm, with mirroring."""

import argparse
import contextlib
import os
import shutil
import subprocess
import sys
import time
import tomllib
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
import psutil
from nilearn import datasets, image

from benchmarks import report
from benchmarks.results import Results

HERE = Path(__file__).absolute().parent
ROOT = HERE.parents[1]
WORK_DIRECTORY = Path("build/bench/nnunet").absolute()
# Command prefixes. The first is the baseline for the others.
IMPLEMENTATIONS = {"pytorch": "", "enable": "voxwin run", "fused": "voxwin run --fuse"}
TARGET, MAX_CHANGED_FRACTION = 3, 1e-4
ARGUMENTS = ["-d", "1", "-c", "3d_fullres", "-f", "0", "-device", "cpu"]


def run_suite(suite: str, options: argparse.Namespace, machine: dict[str, Any]) -> bool:
    """Return whether the labels match those of the native command."""
    python = _prepare_environment(options.nnunet_env)
    case, directory = (
        f"patch {options.patch}, step {options.step:g}",
        WORK_DIRECTORY / f"{options.patch}",
    )
    variables = os.environ | {
        f"nnUNet_{name}": str(directory / name) for name in ("raw", "preprocessed", "results")
    }
    # Use this checkout's build of voxwin. nnUNet_def_n_proc sets nnU-Net's thread count.
    variables["PYTHONPATH"] = os.pathsep.join(str(ROOT / name) for name in ("src", "adapters"))
    variables["nnUNet_def_n_proc"] = str(options.threads)
    _write_inputs(python, directory, options.patch, variables)

    version_command = [
        python,
        "-c",
        "import importlib.metadata as m; print(m.version('torch'), end='')",
    ]
    torch_version = subprocess.check_output(version_command, text=True)
    results = Results(options.out / suite, machine | {"torch": torch_version})
    labels = {
        name: directory / f"{name}-{options.step:g}" / "brain.nii.gz" for name in IMPLEMENTATIONS
    }
    for name, prefix in IMPLEMENTATIONS.items():
        is_native = not prefix
        if name in (options.contenders or IMPLEMENTATIONS) or (
            is_native and not labels[name].exists()
        ):
            shutil.rmtree(labels[name].parent, ignore_errors=True)
            command = [] if is_native else [python, "-m", *prefix.split()]
            command += [python.with_name("nnUNetv2_predict"), *ARGUMENTS]
            command += ["-step_size", str(options.step)]
            command += ["-i", directory / "scans", "-o", labels[name].parent]
            result = _time_command(command, variables, directory / f"{name}.log")
            ours, native = (np.asarray(nibabel.load(labels[n]).dataobj) for n in (name, "pytorch"))
            results.add_result(
                case, "predict", name, result | {"changed": float(np.mean(ours != native))}
            )

    measured = results.get_results(case, "predict")
    text = _format_table(measured)
    results.path.with_suffix(".md").write_text(text)
    print(f"\n{text}")
    return all(result["changed"] < MAX_CHANGED_FRACTION for result in measured.values())


def _prepare_environment(environment: Path | None) -> Path:
    python = (environment or WORK_DIRECTORY / "environment").absolute() / "bin" / "python"
    if not environment:
        dependencies = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"][
            "dependencies"
        ]
        install = ["install", "--quiet", "--requirement", HERE / "requirements.txt", *dependencies]
        subprocess.check_call([sys.executable, "-m", "venv", python.parents[1]])
        subprocess.check_call([python, "-m", "pip", *install])
    return python


def _write_inputs(python: Path, directory: Path, patch: int, variables: dict[str, str]) -> None:
    scan = directory / "scans" / "brain_0000.nii.gz"
    if scan.exists():
        return
    model = directory / "results" / "Dataset001_Brain" / "nnUNetTrainer__nnUNetPlans__3d_fullres"
    subprocess.check_call(
        [python, "-P", HERE / "model_directory.py", model, str(patch)], env=variables
    )
    scan.parent.mkdir(exist_ok=True)
    brain = image.resample_img(datasets.load_mni152_template(), 1.5 * np.eye(3), None, "linear")
    nibabel.Nifti1Image(brain.get_fdata(dtype=np.float32), brain.affine).to_filename(scan)


def _time_command(command: list[Any], variables: dict[str, str], log: Path) -> dict[str, Any]:
    start, peak = time.perf_counter(), 0
    with log.open("w") as file:
        process = subprocess.Popen(command, env=variables, stdout=file, stderr=file)
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):  # A worker may end while it is counted.
                root_process = psutil.Process(process.pid)
                sizes = [
                    each.memory_info()
                    for each in (root_process, *root_process.children(recursive=True))
                ]
                peak = max(peak, sum(size.rss - size.shared for size in sizes))
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(0.25)
    result = {"s": time.perf_counter() - start, "peak MB": peak / 2**20}
    if process.returncode:
        raise SystemExit(f"nnUNetv2_predict failed with status {process.returncode}: see {log}")
    last_line = log.read_text().splitlines()[-1]
    return result | ({"calls": last_line} if last_line.startswith("voxwin") else {})


def _format_table(measured: dict[str, dict[str, Any]]) -> str:
    header = ["Command", "Seconds", "Ratio", "Target", "Peak MB", "Labels changed", "Calls"]
    rows = [header, ["---"] * len(header)]
    ratios = {
        name: measured["pytorch"]["s"] / result["s"]
        for name, result in measured.items()
        if "pytorch" in measured
    }
    targets = {"enable": TARGET, "fused": max(TARGET, ratios.get("enable", 0))}
    for name, result in measured.items():
        ratio, target = ratios.get(name), targets.get(name)
        rows.append(
            [
                f"`{f'{IMPLEMENTATIONS[name]} nnUNetv2_predict'.strip()}`",
                result["s"],
                ratio,
                ratio and target and f"{target:.3g}{'' if ratio >= target else ' missed'}",
                result["peak MB"],
                f"{result['changed']:.1e}" if IMPLEMENTATIONS[name] else "",
                result.get("calls"),
            ]
        )
    return "".join(f"{report.format_row(columns)}\n" for columns in rows)
