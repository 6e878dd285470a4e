"""Writes a suite's data, and the table and plot that are drawn from it."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from matplotlib.figure import Figure

# A result within this factor of the memory floor meets its target, whatever its ratio.
NEAR_FLOOR = 1.3


class Row(NamedTuple):
    kind: str
    case: str
    mode: str
    ms: float
    baseline: str
    baseline_ms: float
    target: float | None
    extra: dict[str, Any]
    times: dict[str, float]

    @property
    def ratio(self) -> float:
        return self.baseline_ms / self.ms

    @property
    def meets_target(self) -> bool:
        return self.ratio >= (self.target or 0) or self.extra.get("over floor", 9) <= NEAR_FLOOR

    def to_columns(self) -> dict[str, Any]:
        return {
            "case": self.case,
            "mode": self.mode,
            "voxwin ms": self.ms,
            "baseline ms": self.baseline_ms,
            "baseline": self.baseline,
            "ratio": self.ratio,
            "target": self.target and f"{self.target:g}{'' if self.meets_target else ' missed'}",
            **self.extra,
        }


def format_row(values: Any) -> str:
    columns = [
        f"{v:.0f}"
        if isinstance(v, float) and v >= 100
        else f"{v:.3g}"
        if isinstance(v, float)
        else v or ""
        for v in values
    ]
    return f"| {' | '.join(columns)} |"


def format_table(rows: list[Row]) -> str:
    header = list(rows[0].to_columns())
    return "\n".join(
        [
            format_row(header),
            format_row(["---"] * len(header)),
            *[format_row(row.to_columns().values()) for row in rows],
        ]
    )


def write_report(rows: list[Row], stem: Path, machine: dict[str, Any]) -> None:
    stem.parent.mkdir(parents=True, exist_ok=True)
    stem.with_suffix(".json").write_text(
        json.dumps({"machine": machine, "rows": [row._asdict() for row in rows]}, indent=1)
    )
    stem.with_suffix(".md").write_text(format_table(rows) + "\n")
    _plot_ratios(rows).savefig(stem.with_suffix(".png"), dpi=100)


def _plot_ratios(rows: list[Row]) -> Figure:
    cases = list(dict.fromkeys(row.case for row in rows))
    figure = Figure((9, 1.2 + 0.26 * len(cases)), layout="constrained")
    axes = figure.subplots()
    for is_forward, color, shift in ((True, "#1f6fb2", -0.2), (False, "#e08a1e", 0.2)):
        chosen = [row for row in rows if (row.mode in ("forward", "inference")) == is_forward]
        offsets = [cases.index(row.case) + shift for row in chosen]
        label = "forward" if is_forward else "training step"
        axes.barh(
            offsets, [row.ratio - 1 for row in chosen], 0.38, left=1, color=color, label=label
        )
        axes.plot(
            [row.target for row in chosen], offsets, "k|", label=None if is_forward else "target"
        )
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(
        xscale="log",
        xlabel="the fastest baseline's time over voxwin's",
        ylim=(len(cases) - 0.5, -0.5),
    )
    axes.set_yticks(range(len(cases)), cases, fontsize=8)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.xaxis.set_minor_formatter(lambda x, _: f"{x:g}x" if f"{x:e}"[0] in "235" else "")
    figure.legend(loc="outside upper right", ncols=3, frameon=False)
    return figure
