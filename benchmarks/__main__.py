"""Times voxwin against its baselines, and writes each suite's data, table and plot."""

import argparse
import importlib
import platform
from importlib.metadata import version
from pathlib import Path

import tensorflow as tf
import torch

import voxwin
from benchmarks import accuracy, blending, cases, drop_ins, operators, plans, report, sweep
from benchmarks.networks import suite as networks
from benchmarks.nnunet import suite as nnunet
from benchmarks.scaling import suite as scaling
from voxwin.runtime import isa


def main() -> None:
    suites = {
        "operators": lambda: operators.run_benchmark(
            c for c in cases.FIXED if options.only in f"{c.kind} {c}"
        ),
        # Only this suite needs the imaging libraries.
        "filters": lambda: importlib.import_module("benchmarks.filters").run_benchmark(
            options.only
        ),
        "blending": blending.run_benchmark,
        "drop-ins": drop_ins.benchmark_drop_ins,
        "tiny": drop_ins.benchmark_tiny_calls,
        "accuracy": accuracy.run_benchmark,
        "fresh": lambda: operators.run_benchmark(
            c
            for c in cases.generate_cases(options.seed, options.count)
            if options.only in f"{c.kind} {c}"
        ),
        "plans": lambda: plans.run_benchmark(options.seed, options.count),
        "sweep": lambda: sweep.run_benchmark(options.seed, options.count, options.only),
    }
    # These run each implementation in its own process, and add to their stored results.
    standalone_suites = {
        "networks": networks.run_suite,
        "others": networks.run_suite,
        "nnunet": nnunet.run_suite,
    }
    # This suite models other machines, and also writes its own tables.
    standalone_suites["scaling"] = scaling.run_suite
    names = [*standalone_suites, *suites]
    optional_suites = ("nnunet", "scaling", "fresh", "plans", "sweep")
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument(
        "suites",
        nargs="*",
        help=f"any of {', '.join(names)}; by default all but {', '.join(optional_suites)}",
    )
    parser.add_argument("--seed", type=int, default=0, help="the seed of the random shapes")
    parser.add_argument("--count", type=int, default=76, help="the number of random shapes")
    parser.add_argument(
        "--only", default="", help="keep the cases whose kind or name has this text"
    )
    parser.add_argument("--threads", type=int, default=voxwin.get_num_threads())
    parser.add_argument("--out", type=Path, default=Path("out/bench"))
    network_group = parser.add_argument_group("networks, others, nnunet")
    network_group.add_argument(
        "--contenders",
        nargs="+",
        choices=networks.IMPLEMENTATIONS,
        metavar="NAME",
        help="any of %(choices)s",
    )
    network_group.add_argument("--modes", nargs="+", choices=networks.MODES)
    network_group.add_argument("--nnunet-env", type=Path, help="an environment that has nnunetv2")
    network_group.add_argument(
        "--patch", type=int, default=96, help="nnU-Net's patch size, a multiple of 16"
    )
    network_group.add_argument(
        "--step", type=float, default=0.5, help="the patch step, as a fraction of --patch"
    )
    options = parser.parse_args()
    if unknown := set(options.suites) - set(names):
        parser.error(f"no suite is named {', '.join(unknown)}")

    voxwin.set_num_threads(options.threads)
    torch.set_num_threads(options.threads)
    tf.config.threading.set_intra_op_parallelism_threads(options.threads)
    machine = {"platform": platform.platform(), "isa": isa.NAME, "threads": options.threads}
    machine |= {
        "tensorflow": tf.__version__,
        **{name: version(name) for name in ("torch", "onnxruntime", "scipy")},
    }
    failed = []
    for name in options.suites or [name for name in names if name not in optional_suites]:
        if name in standalone_suites:
            if not standalone_suites[name](name, options, machine):
                failed.append(name)
            continue
        rows = []
        for row in suites[name]():
            rows.append(row)
            print(report.format_row(row.to_columns().values()), flush=True)
        if name in ("fresh", "sweep"):
            rows.sort(
                key=lambda row: (row.meets_target, not row.target, row.ratio / (row.target or 1))
            )
            print(f"\nWorst first:\n{report.format_table(rows)}")
        report.write_report(rows, options.out / name, machine)
        print(f"Wrote {options.out / name}.json, .md and .png\n")
    if failed:
        raise SystemExit(
            f"An implementation failed or gave wrong values in suites: {', '.join(failed)}"
        )


if __name__ == "__main__":
    main()
