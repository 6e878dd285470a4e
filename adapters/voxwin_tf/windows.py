"""A tensor to pool and its window geometry, from which each pooling type builds its params."""

from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from voxwin import dtypes, shapes
from voxwin.ops import Averaging, PoolMask, Selection, needs_long_indices
from voxwin.shapes import Bins, Shape
from voxwin_tf import arguments
from voxwin_tf.arguments import DataLayout, TensorLike
from voxwin_tf.deferred import DeferredParams, get_dims
from voxwin_tf.dispatch import apply_op


def prepare_pool_input(input: TensorLike, data_format: str | None) -> tuple[tf.Tensor, DataLayout]:
    x = arguments.as_tensor("input", input)
    dtypes.get_selection_dtypes("input", arguments.get_numpy_dtype(x))
    return arguments.resolve_layout("input", x, data_format)


class WindowSpec(NamedTuple):
    x: tf.Tensor
    channels_last: bool
    build_axes: Callable[[Shape], Any]  # maps spatial sizes to axes
    native_padding: str | None = None

    @staticmethod
    def from_sliding(
        input: TensorLike,
        data_format: str | None,
        ksize: Any,
        strides: Any,
        padding: Any,
        dilations: Any,
        rounding: str,
    ) -> WindowSpec:
        x, layout = prepare_pool_input(input, data_format)
        geometry = *layout.parse_window(ksize, strides, padding, dilations), rounding
        native_padding = arguments.get_native_padding(geometry[2], rounding)
        return WindowSpec(
            x,
            layout.channels_last,
            lambda sizes: shapes.resolve_axes(sizes, *geometry),
            native_padding,
        )

    @staticmethod
    def from_adaptive(input: TensorLike, data_format: str | None, output_size: Any) -> WindowSpec:
        x, layout = prepare_pool_input(input, data_format)
        return WindowSpec(
            x, layout.channels_last, lambda n: shapes.make_adaptive_axes(n, output_size)
        )

    def make_selection_params(
        self, kind: str, border: str | None = None, skip_nan: bool = False
    ) -> DeferredParams:
        if kind == "mode":
            dtypes.get_mode_dtypes("input", arguments.get_numpy_dtype(self.x))
        channels_last = self.channels_last
        needs_int64 = needs_long_indices(
            [Bins(n, n) for n in shapes.split_shape(self.x.shape, channels_last)[2]]
        )
        return self.make_params(
            lambda axes: Selection(axes, kind, channels_last, needs_int64, border, bool(skip_nan))
        )

    def make_averaging_params(
        self, count_padding: bool = False, divisor: int | None = None, border: str | None = None
    ) -> DeferredParams:
        arguments.check_float("input", self.x)
        channels_last = self.channels_last
        return self.make_params(
            lambda axes: Averaging(axes, count_padding, divisor, channels_last, border)
        )

    def make_nan_mask(self, border: str | None) -> PoolMask:
        """Return the mask of the NaN elements of ``x``."""
        arguments.check_float("input", self.x)

        def sum_windows(values: tf.Tensor, border: str | None) -> tf.Tensor:
            values = tf.cast(values, arguments.get_compute_dtype(self.x))
            return apply_op(self.make_averaging_params(False, 1, border), "average", values)

        def fill_masked(y: tf.Tensor, mask: tf.Tensor, value: float) -> tf.Tensor:
            return tf.where(mask, tf.constant(value, y.dtype), y)

        return PoolMask(tf.math.is_nan(self.x), border, sum_windows, fill_masked)

    def make_params(self, factory: Callable[..., Any], *extra_shapes: Shape) -> DeferredParams:
        """Defer ``factory(axes, *extra_shapes)``. It outlives the graph, so must not hold ``x``."""
        build_axes, sizes = (
            self.build_axes,
            shapes.split_shape(get_dims(self.x), self.channels_last)[2],
        )

        def build_params(sizes: Shape, *extra_shapes: Shape) -> Any:
            return factory(build_axes(sizes), *extra_shapes)

        return DeferredParams(
            build_params, sizes, *extra_shapes, native_padding=self.native_padding
        )
