"""Plans for convolution: its direct strategies, Winograd's method, and rewrites of the call."""

from voxwin.plans.conv.planner import plan_convolution
from voxwin.plans.conv.problem import ConvCall, ConvPlan, Operand

__all__ = ["ConvCall", "ConvPlan", "Operand", "plan_convolution"]
