"""The primitives under the NumPy API and both adapters. Each one's derivative is a primitive.

- Arrays are indexed (N, C, *spatial) in any strides, from which the layout is read. They have the
  native byte order, and each is read or written in its own dtype. Inputs are never modified.
- The caller checks the arguments, through ``voxwin.shapes``, and allocates ``out``, which is
  fully overwritten. A call is fastest when ``out`` has the input's layout.
- ``axes`` describes the forward operation, with int sizes.
- ``settings`` selects the threads; ``None`` selects voxwin's default.
"""

from voxwin.primitives.blending import blend
from voxwin.primitives.convolution import (
    bind_conv,
    conv,
    conv_input,
    conv_plan,
    conv_weight,
    fused_conv,
)
from voxwin.primitives.copies import cast, copy
from voxwin.primitives.fusion import (
    ACTIVATIONS,
    Epilogue,
    Pointwise,
    Source,
    add_bias,
    bind_copy,
)
from voxwin.primitives.indexing import gather, mask_overwritten_indices, scatter
from voxwin.primitives.norms import compute_group_mean, compute_norm_gradient, normalize
from voxwin.primitives.patches import fold, unfold
from voxwin.primitives.pooling import average, spread
from voxwin.primitives.ranks import rank_filter
from voxwin.primitives.resampling import resample, resample_transpose
from voxwin.primitives.selection import select

__all__ = [
    "ACTIVATIONS",
    "Epilogue",
    "Pointwise",
    "Source",
    "add_bias",
    "average",
    "bind_conv",
    "bind_copy",
    "blend",
    "cast",
    "compute_group_mean",
    "compute_norm_gradient",
    "conv",
    "conv_input",
    "conv_plan",
    "conv_weight",
    "copy",
    "fold",
    "fused_conv",
    "gather",
    "mask_overwritten_indices",
    "normalize",
    "rank_filter",
    "resample",
    "resample_transpose",
    "scatter",
    "select",
    "spread",
    "unfold",
]
