"""The hashable params of each family of ops.

The first field is ``axes``, and the others are plain values. With ``channels_last``, data has
shape ``(N, *spatial, C)``. Params never contain strides.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from voxwin import shapes
from voxwin.shapes import Axis, Bins, Geometry, Shape, Size

METHODS = ("auto", "direct")
KINDS = ("max", "min", "median", "mode")
# "repeat" is nearest upsampling by integer factors, whose indices are exact at any size.
RESAMPLING_MODES = ("nearest", "nearest-exact", "repeat", "linear")
# The memory order of one sample's patches, outermost first: c channel, k tap, g dst position.
PATCH_ORDERS = {"pytorch": "ckg", "tensorflow": "gkc", "openvino": "kcg", "theano": "cgk"}


class Convolution(NamedTuple):
    """The params of ``conv``, ``conv_input``, ``conv_weight`` and ``conv_bias``."""

    axes: tuple[Axis, ...]
    channels: int
    out_channels: int
    groups: int = 1
    border: str = "zeros"
    method: str = "auto"
    channels_last: bool = False
    window_first: bool = False  # the weight is (*window, in / groups, out), as in TensorFlow
    promotes: bool = False  # operands may differ in dtype, and the result has the widest float

    @staticmethod
    def from_geometry(info: Geometry, **fields: Any) -> Convolution:
        sizes = info.axes, info.channels, info.out_channels, info.groups
        return Convolution(*sizes, channels_last=info.channels_last, **fields)

    def check(self) -> None:
        shapes.check_border(self.border, self.axes)
        shapes.check_choice("method", self.method, METHODS)
        if isinstance(self.groups, int):
            shapes.check_integer("groups", self.groups)
        for count in self.channels, self.out_channels:
            if isinstance(count, int) and count % self.groups:
                raise ValueError(f"groups={self.groups} does not divide {count} channels")


class Selection(NamedTuple):
    """The params of ``select``, ``select_with_indices`` and the ops that move values by index.

    An index is within its window if the axes are ``Axis`` with no border, and otherwise arbitrary.
    """

    axes: tuple[Any, ...]
    kind: str = "max"
    channels_last: bool = False
    long_indices: bool = True  # the indices that a selection returns are int64, not int32
    border: str | None = None  # None ignores the padding
    skip_nan: bool = False

    def check(self) -> None:
        shapes.check_choice("kind", self.kind, KINDS)
        if self.border is not None:
            _check_pool_border(self.border, self.axes)

    def allow_any_index(self) -> Selection:
        """The params for indices that a user may have moved outside their windows."""
        axes = tuple([Bins(axis.size, axis.count) for axis in self.axes])
        return self._replace(axes=axes, border=None)


class Averaging(NamedTuple):
    """The params of ``average`` and ``spread``. The axes are ``Axis`` or ``Bins``."""

    axes: tuple[Any, ...]
    count_include_pad: bool = False
    divisor: int | None = None  # replaces each window's element count
    channels_last: bool = False
    border: str | None = None  # if set, padding is counted regardless of count_include_pad

    def check(self) -> None:
        if self.border is not None:
            _check_pool_border(self.border, self.axes)
        if self.divisor == 0:
            raise ValueError("divisor_override must not be 0")


class Patches(NamedTuple):
    """The params of ``unfold`` and ``fold``. ``channels`` and ``channels_last`` describe src."""

    axes: tuple[Axis, ...]
    channels: int
    order: str = "pytorch"
    flat: bool = False  # dst positions are stored as one axis, as it always is in Theano's order
    border: str = "zeros"
    channels_last: bool = False

    @staticmethod
    def from_geometry(info: Geometry, order: str | None = None, **fields: Any) -> Patches:
        """``order`` defaults to TensorFlow's if src is channels-last, and else to PyTorch's."""
        order = order or ("tensorflow" if info.channels_last else "pytorch")
        return Patches(info.axes, info.channels, order, channels_last=info.channels_last, **fields)

    def check(self) -> None:
        shapes.check_choice("order", self.order, tuple(PATCH_ORDERS))
        shapes.check_border(self.border, self.axes)

    def get_layout(self) -> tuple[Shape, Shape, tuple[int, ...]]:
        """The storage layout of one sample's patches.

        Returns their shape, that shape split into one axis per window axis and dst axis, and the
        permutation from a batch of the latter to (N, C, *window, *dst).
        """
        window, dst_sizes = [axis.window for axis in self.axes], [axis.count for axis in self.axes]
        sizes: dict[str, list[Size]] = {"c": [self.channels], "k": window, "g": dst_sizes}
        split_shape: list[Size] = []
        dims = {}
        for letter in PATCH_ORDERS[self.order]:
            dims[letter] = range(len(split_shape) + 1, len(split_shape) + 1 + len(sizes[letter]))
            split_shape += sizes[letter]
        tap_count = math.prod(window)
        dst_shape = (
            [shapes.multiply_sizes(*dst_sizes)]
            if self.flat or self.order == "theano"
            else dst_sizes
        )
        if self.order == "theano":
            stored_shape = (self.channels, *dst_shape, tap_count)
        else:
            depth = shapes.multiply_sizes(self.channels, tap_count)
            stored_shape = (
                (*dst_shape, depth) if self.order == "tensorflow" else (depth, *dst_shape)
            )
        return stored_shape, tuple(split_shape), (0, *dims["c"], *dims["k"], *dims["g"])


class Broadcast(NamedTuple):
    """The params of ``bias_add``: per axis, the size of x and that of the bias (equal, or 1)."""

    axes: tuple[Bins, ...]

    def check(self) -> None:
        shapes.get_bias_shape([axis.size for axis in self.axes], [axis.count for axis in self.axes])


class Normalization(NamedTuple):
    """The params of the ``norm`` family, with 0 to 3 axes, each ``Bins(size, 1)``.

    The channels of a group share their statistics. Instance norm has a group for each channel, and
    batch norm also reduces across the batch.
    """

    axes: tuple[Bins, ...]
    channels: int
    groups: int
    across_batch: bool = False
    eps: float = 1e-5
    channels_last: bool = False

    @staticmethod
    def from_shape(
        shape: Sequence[Size],
        groups: int | None = None,
        across_batch: bool = False,
        eps: float = 1e-5,
        channels_last: bool = False,
    ) -> Normalization:
        """The params for data of ``shape``. By default each channel is a group."""
        channels, sizes = (shape[-1], shape[1:-1]) if channels_last else (shape[1], shape[2:])
        axes = tuple([Bins(size, 1) for size in sizes])
        count = channels if groups is None else groups
        return Normalization(axes, channels, count, across_batch, float(eps), channels_last)

    def check(self) -> None:
        _check_bins(self.axes, 0)
        if isinstance(self.channels, int) and isinstance(self.groups, int):
            is_divisible = self.groups > 0 and self.channels % self.groups == 0
            if not is_divisible and (self.channels, self.groups) != (0, 0):
                raise ValueError(f"groups={self.groups} does not divide {self.channels} channels")


class Resampling(NamedTuple):
    """The params of ``resample`` (each axis's size to its count) and ``resample_transpose``."""

    axes: tuple[Bins, ...]
    mode: str = "nearest"
    align_corners: bool = False
    scales: tuple[float, ...] = ()  # the factor that replaces count / size on each axis, or 0
    # PyTorch has two kernels for the nearest modes, which round differently. The vectorized one
    # uses float32, and in mode "nearest" ignores the factor if a size is unchanged or doubled.
    vectorized: bool = True
    channels_last: bool = False

    @staticmethod
    def from_factors(
        sizes: Sequence[Size], factors: Sequence[int], linear: bool, channels_last: bool = False
    ) -> Resampling:
        """The params for upsampling by integer ``factors``."""
        axes = tuple(
            [
                Bins(size, shapes.multiply_sizes(size, factor))
                for size, factor in zip(sizes, factors, strict=True)
            ]
        )
        mode, scales = "linear" if linear else "repeat", tuple(map(float, factors))
        return Resampling(axes, mode, scales=scales, channels_last=channels_last)

    def check(self) -> None:
        _check_bins(self.axes, 1)
        shapes.check_choice("mode", self.mode, RESAMPLING_MODES)
        if self.align_corners and self.mode != "linear":
            raise ValueError(f"align_corners needs mode 'linear', got {self.mode!r}")
        if len(self.scales) not in (0, len(self.axes)):
            raise ValueError(f"scales must have {len(self.axes)} factors, got {self.scales}")
        for axis in self.axes:
            if isinstance(axis.size, int) and isinstance(axis.count, int) and axis.size < 1:
                raise ValueError(f"an axis to resample must have size >= 1, got {axis.size}")


type OpParams = (
    Convolution | Selection | Averaging | Patches | Broadcast | Normalization | Resampling
)


def _check_pool_border(border: str, axes: Sequence[Any]) -> None:
    if any([isinstance(axis, Bins) for axis in axes]):
        raise ValueError(f"adaptive pooling has no padding for border {border!r}")
    shapes.check_border(border, axes)
    for i, axis in enumerate(axes):
        if all([isinstance(size, int) for size in (axis.size, axis.before, axis.after)]):
            max_padding = max(1024 * axis.size, 2**16)  # A pool reads its whole border.
            if max(axis.before, axis.after) > max_padding:
                raise ValueError(
                    f"padding on axis {i} must be at most {max_padding} with a border, "
                    f"got ({axis.before}, {axis.after})"
                )


def _check_bins(axes: Sequence[Any], min_rank: int) -> None:
    if not min_rank <= len(axes) <= 3 or not all([isinstance(axis, Bins) for axis in axes]):
        raise ValueError(f"axes must be {min_rank} to 3 Bins, got {axes}")


def needs_long_indices(axes: Sequence[Any]) -> bool:
    """Whether a flat index over these axes may overflow int32."""
    spatial_size = shapes.multiply_sizes(*[axis.size for axis in axes])
    return spatial_size is None or bool(spatial_size > shapes.MAX_INT32)


def get_flat_fields(params_type: type[OpParams]) -> list[tuple[str, Any]]:
    """The name and type of each value that :func:`flatten_params` returns."""
    return [("axes", list[int]), ("bins", bool), *list(params_type.__annotations__.items())[1:]]


def flatten_params(params: OpParams) -> tuple[Any, ...]:
    """Convert ``params`` to a list of ints followed by plain values."""
    numbers = [number for axis in params.axes for number in axis]
    return numbers, all([isinstance(axis, Bins) for axis in params.axes]), *params[1:]


def unflatten_params(
    params_type: type[OpParams], numbers: Sequence[Any], bins: bool, *rest: Any
) -> OpParams:
    """The inverse of :func:`flatten_params`."""
    axis: Any = Bins if bins else Axis
    width = len(axis._fields)
    min_rank = int(params_type is not Normalization)
    if len(numbers) not in range(min_rank * width, 4 * width, width):
        raise ValueError(f"axes must be {min_rank} to 3 groups of {width} numbers, got {numbers}")
    axes = tuple([axis(*numbers[i : i + width]) for i in range(0, len(numbers), width)])
    values: list[Any] = [tuple(value) if isinstance(value, list) else value for value in rest]
    return params_type(axes, *values)
