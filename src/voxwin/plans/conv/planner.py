"""The planner: estimates the cycles of each option for a convolution, and builds the cheapest."""

import operator
from collections.abc import Iterable

from voxwin.plans import costs
from voxwin.plans.conv import direct, winograd
from voxwin.plans.conv.problem import ConvCall, ConvPlan, Option, Problem
from voxwin.plans.conv.rewrites import (
    ChannelsLastRewrite,
    PadAndFoldRewrite,
    PerTapRewrite,
    RewriteOption,
    StrideToChannelsRewrite,
)
from voxwin.plans.plan import SCRATCH_LIMIT, cached


def plan_convolution(call: ConvCall, method: str) -> ConvPlan:
    """``method="direct"`` excludes Winograd."""
    if padded := PadAndFoldRewrite.get_inner_call(call):
        return PadAndFoldRewrite.wrap_plan(call, plan_convolution(padded, method))
    problem = Problem(call)
    min_cycles, options = problem.min_direct_cycles, list[Option]()
    # Winograd's set-up alone would outweigh a small convolution.
    if method == "auto" and min_cycles > costs.WINOGRAD_MIN_CYCLES:
        options += winograd.find_cheapest(problem)
        if options and (staged := ChannelsLastRewrite.get_inner_call(call)):
            options += [
                RewriteOption(ChannelsLastRewrite, call, o)
                for o in winograd.find_cheapest(Problem(staged))
            ]
    if not options or _select_cheapest(options).cycles > min_cycles:
        options += direct.list_options(problem)
    options += _list_single_window_options(call)
    if widened := StrideToChannelsRewrite.get_inner_call(call):
        options.append(
            RewriteOption(
                StrideToChannelsRewrite,
                call,
                _select_cheapest(direct.list_options(Problem(widened))),
            )
        )
    plan = _select_cheapest(options).build()
    # A stride combined with a large dilation can put the taps too far apart for any tile.
    is_dilated_input_gradient = call.form == "input" and any(
        axis.dilation > 1 for axis in call.axes
    )
    if (
        is_dilated_input_gradient
        and isinstance(plan, direct.DirectPlan)
        and plan.kernel.scratch.size > SCRATCH_LIMIT
    ):
        return plan_per_tap(call)
    return plan


def list_all_options(call: ConvCall) -> list[Option]:
    """Every option regardless of cost, for a ``call`` whose border needs no rewrite."""
    problem = Problem(call)
    options = [
        *direct.list_options(problem),
        *_list_single_window_options(call),
        *winograd.list_options(problem),
    ]
    if staged := ChannelsLastRewrite.get_inner_call(call):
        options += [
            RewriteOption(ChannelsLastRewrite, call, o)
            for o in winograd.list_options(Problem(staged))
        ]
    if widened := StrideToChannelsRewrite.get_inner_call(call):
        options += [
            RewriteOption(StrideToChannelsRewrite, call, o)
            for o in direct.list_options(Problem(widened))
        ]
    return options


# Fallback plans, for operand values that the primary plan rejects.


@cached
def plan_direct(call: ConvCall) -> ConvPlan:
    return plan_convolution(call, "direct")


@cached
def plan_smaller_tiles(call: ConvCall, gain: float) -> ConvPlan:
    """For weights too uneven for the error check of tiles with an error gain of ``gain``."""
    problem = Problem(call)
    problem.max_gain = gain / 2
    return _select_cheapest(
        [*winograd.find_cheapest(problem), *direct.list_options(problem)]
    ).build()


@cached
def plan_per_tap(call: ConvCall) -> ConvPlan:
    return PerTapRewrite.wrap_plan(
        call, plan_convolution(PerTapRewrite.get_inner_call(call), "direct")
    )


@cached
def plan_gemm_gradient(call: ConvCall) -> ConvPlan:
    return _select_cheapest(direct.list_strategy_options(direct.Channels, Problem(call))).build()


@cached
def plan_diagonal_gradient(call: ConvCall) -> ConvPlan:
    """The weight gradient between input channel i and output channel i, for the first few i."""
    count = min(call.x_channels, call.y_channels, call.machine.count_lanes(call.itemsize))
    x, y = (
        call.x._replace(is_dense_channels_last=False),
        call.y._replace(is_dense_channels_last=False),
    )
    return plan_direct(call._replace(groups=count, x_channels=1, y_channels=1, x=x, y=y))


def _list_single_window_options(call: ConvCall) -> list[Option]:
    """Options for an input gradient with a single-window axis, whose stride is arbitrary.

    With the stride set to the window size, each position is multiplied only by its own tap, and not
    by the zeros around dy.
    """
    axes = tuple(
        a._replace(stride=max(a.stride, a.window)) if a.count == a.dilation == 1 else a
        for a in call.axes
    )
    applies = call.form == "input" and axes != call.axes
    return [*direct.list_options(Problem(call._replace(axes=axes)))] if applies else []


def _select_cheapest(options: Iterable[Option]) -> Option:
    return min(options, key=operator.attrgetter("cycles"))
