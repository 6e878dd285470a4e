"""Winograd convolution in all three forms."""

from voxwin.plans.conv.winograd.forward import WinogradPlan
from voxwin.plans.conv.winograd.search import find_cheapest, list_options
from voxwin.plans.conv.winograd.weight_gradient import WinogradGradientPlan

__all__ = ["WinogradGradientPlan", "WinogradPlan", "find_cheapest", "list_options"]
