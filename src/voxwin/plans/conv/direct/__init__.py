"""Direct convolution. Each strategy is a choice of what the vector lanes hold."""

from collections.abc import Iterator

from voxwin.plans.conv.direct.channels import Channels
from voxwin.plans.conv.direct.columns import Columns
from voxwin.plans.conv.direct.depthwise import Depthwise
from voxwin.plans.conv.direct.forward import DirectPlan, Forward, list_forward_options
from voxwin.plans.conv.direct.input_tile import list_axis_layouts
from voxwin.plans.conv.direct.positions import Positions
from voxwin.plans.conv.direct.strategy import Strategy
from voxwin.plans.conv.direct.weight_gradient import DirectGradientPlan, WeightGradient
from voxwin.plans.conv.problem import Problem

__all__ = [
    "STRATEGIES",
    "Channels",
    "DirectGradientPlan",
    "DirectPlan",
    "list_options",
    "list_strategy_options",
]

STRATEGIES: tuple[type[Strategy], ...] = (Channels, Depthwise, Positions, Columns)


def list_strategy_options(
    strategy: type[Strategy], problem: Problem
) -> Iterator[Forward | WeightGradient]:
    for axes in list_axis_layouts(problem, strategy.is_planar):
        if problem.call.form == "weight":
            yield WeightGradient(strategy(problem, axes))
        else:
            yield from list_forward_options(strategy(problem, axes))


def list_options(problem: Problem) -> Iterator[Forward | WeightGradient]:
    for strategy in STRATEGIES:
        if strategy.is_applicable(problem):
            yield from list_strategy_options(strategy, problem)
