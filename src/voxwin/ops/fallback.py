"""The rule for falling back to the native op, for calls that do not name voxwin explicitly.

Only the entry points that convert a whole model or process apply it. A call falls back if:

1. It is too short to amortize the overhead of entering Python.
2. It is a convolution in a 16-bit float for which the CPU has matrix units.
3. It is a convolution in a 16-bit float that the CPU multiplies natively, and voxwin would save no
   multiplications.

The decision for a forward pass also applies to its gradients.
"""

import functools
import math
from typing import Any

from voxwin import shapes
from voxwin.dtypes import DType
from voxwin.ops.params import Averaging, Convolution, Normalization, Resampling, Selection
from voxwin.ops.roles import WEIGHT
from voxwin.ops.table import get_conv_plan, make_meta_array
from voxwin.runtime.isa import kernels
from voxwin.shapes import Axis, Shape

# The work below which voxwin's launch overhead exceeds its gain. The unit is multiplications for
# a convolution, elements under the windows for a pool, and otherwise elements.
MIN_WORK: dict[type, int] = {
    Convolution: 2**19,
    Selection: 2**15,
    Averaging: 2**15,
    Normalization: 2**16,
    Resampling: 2**14,
}
# The native op is faster by this factor for a group norm, or with given statistics.
FAST_NORM_FACTOR = 8

# CPU feature flags per dtype, as Linux names them.
MATRIX_UNIT_FLAGS = {"bfloat16": "amx_bf16", "float16": "amx_fp16"}
DOT_PRODUCT_FLAGS = {"bfloat16": "avx512_bf16"}
# A native op uses either feature only if a group has enough channels to fill its vectors.
MIN_GROUP_CHANNELS = 16
# Above this data size, the native op's reorders cost more than 16-bit multiplication saves.
MAX_REORDER_BYTES = 2**24

get_cpu_flags = functools.cache(kernels.get_cpu_flags)


def get_fallback_reason(
    params: Any, shape: Shape, dtype: DType, given_stats: bool = False
) -> str | None:
    """The reason for falling back to the native op, or None if voxwin runs the call.

    ``shape`` is the static shape of src or dst, in the layout of ``params``. ``given_stats`` means
    that a norm does not compute its own statistics.
    """
    min_work = MIN_WORK.get(type(params), 0)
    if isinstance(params, Normalization) and (given_stats or params.groups < params.channels):
        min_work *= FAST_NORM_FACTOR
    if estimate_work(params, shape) < min_work:
        return "the call is too short to amortize the Python overhead"
    if not isinstance(params, Convolution) or dtype.itemsize != 2:
        return None
    if min(params.channels, params.out_channels) < MIN_GROUP_CHANNELS * params.groups:
        return None
    if has_matrix_units(dtype):
        return f"the CPU has matrix units for {dtype.name}"
    src_size = params.channels * math.prod([axis.size for axis in params.axes])
    dst_size = params.out_channels * math.prod([axis.count for axis in params.axes])
    is_reorder_cheap = shape[0] * (src_size + dst_size) * dtype.itemsize <= MAX_REORDER_BYTES
    has_dot_product = DOT_PRODUCT_FLAGS.get(dtype.name) in get_cpu_flags()
    if has_dot_product and is_reorder_cheap and not _saves_multiplications(params, shape[0], dtype):
        return f"the CPU multiplies {dtype.name} natively, and voxwin saves no multiplications"
    return None


def has_matrix_units(dtype: Any) -> bool:
    return MATRIX_UNIT_FLAGS.get(dtype.name) in get_cpu_flags()


def estimate_work(params: Any, shape: Shape) -> int:
    """The size of a call, in the units of ``MIN_WORK``."""
    element_count: int = shape[0] * math.prod(
        [a.count * a.window if isinstance(a, Axis) else max(a) for a in params.axes]
    )
    if isinstance(params, Convolution):
        return element_count * params.channels // params.groups * params.out_channels
    return element_count * int(shape[-1 if params.channels_last else 1])


def _saves_multiplications(params: Convolution, batch: int, dtype: DType) -> bool:
    sizes = [axis.size for axis in params.axes]
    shape = shapes.join_shape(batch, params.channels, sizes, params.channels_last)
    x, weight = make_meta_array(shape, dtype), make_meta_array(WEIGHT.shape(params, shape), dtype)
    return get_conv_plan(params, "forward", x, weight).method != "direct"
