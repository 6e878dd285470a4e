"""The operands and results of ops: the shape of each, and the view that a primitive indexes."""

from typing import Any

from voxwin import shapes
from voxwin.dtypes import DType, OpDTypes
from voxwin.ops.op_def import INT32, INT64, Role, View
from voxwin.ops.params import Convolution, Patches, Selection, needs_long_indices
from voxwin.shapes import Shape, Size


def _get_identity_view(params: Any, first_shape: Shape) -> View:
    return None, None


def _get_channels_first_view(params: Any, first_shape: Shape) -> View:
    rank = len(params.axes)
    return None, (0, rank + 1, *range(1, rank + 1)) if params.channels_last else None


def _get_channel_axis(params: Any) -> int:
    return len(params.axes) + 1 if params.channels_last else 1


def _get_channel_count(params: Any, first_shape: Shape) -> Size:
    return first_shape[-1] if params.channels_last else first_shape[min(1, len(first_shape) - 1)]


def _make_data_role(side: str, channels: str | None = None) -> Role:
    """A src or dst role. ``channels`` names a params field; by default operand 0's are used."""

    def get_shape(params: Any, first_shape: Shape) -> Shape:
        sizes = [axis.size if side == "src" else axis.count for axis in params.axes]
        channel_count = (
            getattr(params, channels) if channels else _get_channel_count(params, first_shape)
        )
        return shapes.join_shape(first_shape[0], channel_count, sizes, params.channels_last)

    return Role("x", side, get_shape, _get_channels_first_view, _get_channel_axis)


def _get_unconstrained_shape(params: Convolution, first_shape: Shape) -> Shape:
    rank = len(params.axes) + 2
    return first_shape if len(first_shape) == rank else (None,) * rank


def _get_weight_shape(params: Convolution, first_shape: Shape) -> Shape:
    window = [axis.window for axis in params.axes]
    group_channels = None if params.channels is None else params.channels // params.groups
    if params.window_first:
        return (*window, group_channels, params.out_channels)
    return (params.out_channels, group_channels, *window)


def _get_weight_view(params: Convolution, first_shape: Shape) -> View:
    rank = len(params.axes)
    return None, (rank + 1, rank, *range(rank)) if params.window_first else None


def _get_weight_channel_axis(params: Convolution) -> int:
    return len(params.axes) + 1 if params.window_first else 0


def _get_patches_view(params: Patches, first_shape: Shape) -> View:
    _, split_shape, order = params.get_layout()
    return (first_shape[0], *split_shape), order


def _get_index_dtype(params: Selection, types: OpDTypes) -> DType:
    if not params.long_indices and needs_long_indices(params.axes):
        sizes = tuple([axis.size for axis in params.axes])
        raise ValueError(f"indices into spatial sizes {sizes} may exceed int32 and need int64")
    return INT64 if params.long_indices else INT32


SRC, DST = _make_data_role("src"), _make_data_role("dst")
INDICES = DST._replace(name="indices", holds_indices=True)
MASK = SRC._replace(name="mask")
SELECTED_INDICES = INDICES._replace(dtype=_get_index_dtype)

INPUT, OUTPUT = _make_data_role("src", "channels"), _make_data_role("dst", "out_channels")
INPUT_OR_OUTPUT = OUTPUT._replace(shape=_get_unconstrained_shape)
WEIGHT = Role("weight", "weight", _get_weight_shape, _get_weight_view, _get_weight_channel_axis)
BIAS = Role(
    "bias",
    "bias",
    lambda p, first_shape: (_get_channel_count(p, first_shape),),
    _get_identity_view,
    lambda p: 0,
)
INPUT_BIAS = BIAS._replace(shape=lambda p, first_shape: (p.channels,), optional=True)
OUTPUT_BIAS = BIAS._replace(shape=lambda p, first_shape: (p.out_channels,), optional=True)

PATCHES = Role(
    "patches",
    "patches",
    lambda p, first_shape: (first_shape[0], *p.get_layout()[0]),
    _get_patches_view,
    _get_channel_axis,
)

ADDEND = Role(
    "x", "src", lambda p, _: tuple([a.size for a in p.axes]), _get_identity_view, lambda p: 1
)
BROADCAST_BIAS = BIAS._replace(shape=lambda p, _: tuple([a.count for a in p.axes]))
