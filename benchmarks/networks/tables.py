"""The networks' ratios and their targets, and the underlying times and memory."""

import statistics
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from benchmarks import report
from benchmarks.networks import with_keras, with_pytorch
from benchmarks.results import Results

PYTORCH, ENABLE, CONVERT = ((name, f"{name}-cl") for name in ("pytorch", "enable", "convert"))
FLOAT32_BASELINES = (*PYTORCH, "inductor", "ort", "openvino")
FUSED = ("fused",)


class Comparison(NamedTuple):
    """Compares each side's fastest implementation: baseline / ours for time, inverse for memory."""

    title: str
    mode: str
    ours: tuple[str, ...]
    baselines: tuple[str, ...]
    target: float | None = None
    memory: bool = False


PYTORCH_COMPARISONS = [
    *(
        Comparison(f"{title}, {mode}, over PyTorch", mode, ours, PYTORCH, target)
        for mode, target in (("inference", 4), ("training", 3.3), ("autocast", 1.8))
        for title, ours in (("`enable()`", ENABLE), ("`convert`", CONVERT))
    ),
    *(
        Comparison(f"`enable()`, {mode}, both {layout}", mode, (ours,), (baseline,))
        for mode in with_pytorch.IMPLEMENTATIONS
        for layout, ours, baseline in zip(
            ("channels-first", "channels-last"), ENABLE, PYTORCH, strict=True
        )
    ),
    Comparison("Fused, over PyTorch", "inference", FUSED, PYTORCH),
    Comparison(
        "Fused, over the fastest float32 baseline", "inference", FUSED, FLOAT32_BASELINES, 2.5
    ),
    Comparison("Fused, over OpenVINO in bfloat16", "inference", FUSED, ("openvino-bf16",), 1.2),
    *(
        Comparison(f"Peak memory of {title}, {mode}", mode, ours, PYTORCH, target, memory=True)
        for title, mode, ours, target in (
            ("`enable()`", "inference", ENABLE, 1.1),
            ("`enable()`", "training", ENABLE, 1.1),
            ("`convert`", "inference", CONVERT, 1.1),
            ("`convert`", "training", CONVERT, 1.1),
            ("fused", "inference", FUSED, 0.6),
        )
    ),
]
KERAS_COMPARISONS = [
    Comparison("`convert`, inference, over TensorFlow", "inference", CONVERT, ("tensorflow",), 3),
    Comparison("`convert`, training, over TensorFlow", "training", CONVERT, ("tensorflow",), 3),
    Comparison("`fuse`, over TensorFlow", "inference", FUSED, ("tensorflow",), 4),
]


def find_fastest(measured: dict[str, Any], names: Iterable[str]) -> dict[str, Any] | None:
    timed = [measured[name] for name in names if "ms" in measured.get(name, {})]
    return min(timed, key=lambda result: result["ms"], default=None)


def format_markdown(results: Results, networks: Sequence[str], with_targets: bool) -> str:
    in_keras = [name for name in networks if name == with_keras.NETWORK]
    in_pytorch = [name for name in networks if name not in in_keras]
    parts = []
    for names, comparisons, framework in (
        (in_pytorch, PYTORCH_COMPARISONS, with_pytorch),
        (in_keras, KERAS_COMPARISONS, with_keras),
    ):
        rows = [
            _format_ratios(results, names, comparison, with_targets) for comparison in comparisons
        ]
        parts.append(_format_table(["Ratio", *names, "Geometric mean", "Target"], rows))
        for field in ("ms", "peak MB"):
            for mode, implementations in framework.IMPLEMENTATIONS.items():
                rows = [
                    [
                        name,
                        *(
                            _format_result(results.get_results(n, mode).get(name), field)
                            for n in names
                        ),
                    ]
                    for name in implementations
                ]
                parts.append(_format_table([f"{mode.capitalize()}, {field}", *names], rows))
    parts.append("\\* voxwin fell back to the native op for some of the calls.\n")
    return "\n".join(filter(None, parts))


def _format_ratios(
    results: Results, networks: Sequence[str], comparison: Comparison, with_target: bool
) -> list[str]:
    ratios, columns = [], []
    for network in networks:
        measured = results.get_results(network, comparison.mode)
        ours, baseline = (
            find_fastest(measured, comparison.ours),
            find_fastest(measured, comparison.baselines),
        )
        if ours and baseline:
            memory = comparison.memory
            ratios.append(
                ours["peak MB"] / baseline["peak MB"] if memory else baseline["ms"] / ours["ms"]
            )
        columns.append(
            f"{ratios[-1]:.2f}{_format_fallback_mark(ours)}" if ours and baseline else ""
        )
    if not ratios or len(ratios) < len(networks):
        return [comparison.title, *columns, "", ""]
    mean, target = statistics.geometric_mean(ratios), ""
    if with_target and comparison.target:
        meets_target = mean <= comparison.target if comparison.memory else mean >= comparison.target
        target = f"{comparison.target:g}{'' if meets_target else ' missed'}"
    return [comparison.title, *columns, f"{mean:.2f}", target]


def _format_result(result: dict[str, Any] | None, field: str) -> str:
    if result is None:
        return ""
    return "failed" if "failed" in result else f"{result[field]:.0f}{_format_fallback_mark(result)}"


def _format_fallback_mark(result: dict[str, Any]) -> str:
    return "\\*" if result.get("left") else ""


def _format_table(header: list[str], rows: list[list[str]]) -> str:
    rows = [row for row in rows if any(row[1:])]
    lines = [header, ["---"] * len(header), *rows] if rows else []
    return "".join(f"{report.format_row(columns)}\n" for columns in lines)
