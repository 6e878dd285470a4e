"""Every padding, rounding, dilation, group and layout rule.

Tap ``j`` of window ``i`` reads position ``i * stride + j * dilation - before``. Each API's window
arguments become one :class:`Axis` per spatial axis, and the rest of voxwin reads only those.

A size may be an int, ``None`` (unknown) or symbolic: anything with ``+ - * //`` and ``abs``. The
rules never branch on a symbolic size, and only ints are checked.
"""

from voxwin.shapes.borders import (
    BORDERS,
    check_border,
    get_border_indices,
    get_border_period,
    get_border_run,
    get_border_runs,
)
from voxwin.shapes.geometry import (
    UNIT_AXIS,
    Axis,
    Bins,
    Geometry,
    Padding,
    PerAxis,
    Shape,
    Size,
    compute_dense_strides,
    is_causal,
    join_shape,
    make_unit_axis,
    multiply_sizes,
    split_shape,
)
from voxwin.shapes.operations import (
    AUTO_PADS,
    conv_info,
    conv_transpose_info,
    filters_info,
    fold_info,
    get_bias_shape,
    get_norm_shape,
    image_patches_info,
    infer_output_padding,
    infer_unpool_sizes,
    make_adaptive_axes,
    make_unpool_axes,
    pool_info,
    unfold_info,
)
from voxwin.shapes.sliding import PADDINGS, ROUNDINGS, check_axes, resolve_axes
from voxwin.shapes.theano import NEIB_MODES, get_neibs_shape, images_info, neibs_info
from voxwin.shapes.validation import (
    MAX_INT32,
    check_choice,
    check_integer,
    check_per_axis,
    check_shape,
)

__all__ = [
    "AUTO_PADS",
    "BORDERS",
    "MAX_INT32",
    "NEIB_MODES",
    "PADDINGS",
    "ROUNDINGS",
    "UNIT_AXIS",
    "Axis",
    "Bins",
    "Geometry",
    "Padding",
    "PerAxis",
    "Shape",
    "Size",
    "check_axes",
    "check_border",
    "check_choice",
    "check_integer",
    "check_per_axis",
    "check_shape",
    "compute_dense_strides",
    "conv_info",
    "conv_transpose_info",
    "filters_info",
    "fold_info",
    "get_bias_shape",
    "get_border_indices",
    "get_border_period",
    "get_border_run",
    "get_border_runs",
    "get_neibs_shape",
    "get_norm_shape",
    "image_patches_info",
    "images_info",
    "infer_output_padding",
    "infer_unpool_sizes",
    "is_causal",
    "join_shape",
    "make_adaptive_axes",
    "make_unit_axis",
    "make_unpool_axes",
    "multiply_sizes",
    "neibs_info",
    "pool_info",
    "resolve_axes",
    "split_shape",
    "unfold_info",
]
