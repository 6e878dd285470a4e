"""Typical convolution layers, each run with every method."""

import numpy as np
import reference

from fuzz.convolution import list_options_by_kind, run_plan
from voxwin import shapes

FORMS = ["forward", "input", "weight"]
# Spatial sizes, channels, groups, window and stride.
LAYERS = {
    "3x3x3": ((13, 14, 19), 20, 1, 3, 1),
    "3x3": ((30, 37), 40, 1, 3, 1),
    "5x5": ((26, 33), 16, 1, 5, 1),
    "one channel": ((13, 14, 19), 1, 1, 3, 1),
    "four channels": ((13, 14, 19), 8, 2, 3, 1),
    "depthwise": ((22, 25), 18, 18, 3, 1),
    "deep": ((14, 17), 80, 1, 3, 1),
    "3x3x3 strided": ((15, 20, 39), 20, 1, 3, 2),
    "4x4 strided": ((37, 45), 16, 1, 4, 2),
    "5x5 strided": ((38, 45), 16, 1, 5, 2),
    "depthwise strided": ((25, 61), 18, 18, 5, 2),
}


class ConvCase:
    """One form of a layer. The window slides over ``first``; ``second`` is the other operand."""

    def __init__(self, layer, form, dtype=np.float32, channels=None):
        sizes, default_channels, self.groups, window, stride = LAYERS[layer]
        channels = channels or default_channels
        self.form, self.dtype, self.channels_last = form, dtype, layer == "depthwise strided"
        self.axes = shapes.resolve_axes(sizes, window, stride, "half")
        self.shape = (2, channels, *sizes)
        self.y_shape = (2, channels, *[axis.count for axis in self.axes])
        self.weight_shape = (channels, channels // self.groups, *[window] * len(sizes))
        rng = np.random.default_rng(0)
        self.first = rng.standard_normal(self.y_shape if form == "input" else self.shape)
        self.second = rng.standard_normal(self.y_shape if form == "weight" else self.weight_shape)

    def compute_reference(self, transform=np.asarray):
        first, second = (transform(a.astype(self.dtype)) for a in (self.first, self.second))
        if self.form == "weight":
            return reference.conv_weight(first, second, self.axes, self.groups)
        function = reference.conv if self.form == "forward" else reference.conv_input
        return function(first, second, None, self.axes, self.groups)

    def run_methods(self):
        """Yield the plan and result of each direct method and each Winograd tile."""
        first, second = self.first.astype(self.dtype), self.second.astype(self.dtype)
        if self.channels_last:
            first = np.moveaxis(np.moveaxis(first, 1, -1).copy(), -1, 1)
        shape = {"forward": self.y_shape, "input": self.shape, "weight": self.weight_shape}
        out = np.empty(shape[self.form], self.dtype)
        x, weight, y = {
            "forward": (first, second, out),
            "input": (out, second, first),
            "weight": (first, out, second),
        }[self.form]
        kinds = list_options_by_kind(self.form, x, weight, y, self.axes, self.groups)
        winograd = kinds.pop("winograd", [])
        kinds.pop("ChannelsLastRewrite", None)
        # The largest tiles have the largest rounding error.
        tiles = sorted({o.tiling.sizes: o for o in winograd}.values(), key=lambda o: o.tiling.gain)
        # Each slice of the input channels adds to the error check's estimates.
        sliced = [
            o
            for o in winograd
            if getattr(o, "on_the_fly", False) and o.in_channels < o.problem.in_channels
        ]
        direct = [options[-1] for options in kinds.values()]
        for option in direct + tiles[:1] + tiles[-3:] + sliced[-1:]:
            out.fill(12345)
            run_plan(plan := option.build(), x, weight, None, y)
            yield plan, out

    def check_max_error(self, baseline_count=1):
        """Accuracy rule 1. The first ``baseline_count`` direct methods replace the native op."""
        expected = self.compute_reference()
        errors = [(plan, np.abs(out - expected).max()) for plan, out in self.run_methods()]
        direct = [error for plan, error in errors if " direct" in str(plan)]
        atol = max(1e-5 * np.abs(expected).max(), 10 * max(direct[:baseline_count]))
        assert [plan for plan, error in errors if error > atol] == []

    def check_local_error(self):
        channel_axes = (0, 1) if self.form == "weight" else 1
        expected, atol = (
            self.compute_reference(),
            1e-4 * self.compute_reference(np.abs).max(axis=channel_axes),
        )
        for plan, out in self.run_methods():
            assert (np.abs(out - expected).max(axis=channel_axes) <= atol).all(), str(plan)
