"""Tables for the microkernel that reduces lines at listed offsets."""

import functools
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from voxwin.plans.elements import to_bits
from voxwin.plans.tap_groups import TapGroups, group_taps
from voxwin.runtime.isa import kernels
from voxwin.runtime.memory import Array
from voxwin.shapes import Shape

_UNGROUPED = TapGroups(b"", b"", 0.0, 0, range(0), ())


def build_tap_table(
    offsets: ArrayLike,
    steps: Array,
    weights: Array | None,
    compute_dtype: np.dtype,
    groups: TapGroups = _UNGROUPED,
    capacity: int = 0,
) -> Array:
    """The kernels' ``TapList`` and then each ``ListedTap``, padded to ``capacity`` taps."""
    count = len(steps)
    header: dict[str, Any] = {
        "count": count,
        "weighted": weights is not None,
        "total": to_bits(groups.total, compute_dtype),
        "form": groups.form,
        "pivot_start": groups.pivot.start,
        "pivot_stop": groups.pivot.stop,
        "level_count": len(groups.level_stops),
        "level_stops": [*groups.level_stops, *[count] * kernels.TAP_GROUP_LEVELS],
    }
    del header["level_stops"][kernels.TAP_GROUP_LEVELS :]
    taps = np.zeros((max(count, capacity), 3), np.intp)
    taps[:count, 0], taps[:count, 1] = offsets, steps
    if weights is not None:
        taps.view(compute_dtype)[:count, 16 // compute_dtype.itemsize] = weights
    return np.concatenate([kernels.pack_tap_list(header), taps.ravel()], dtype=np.intp)


def build_line_table(weights: Array, compute_dtype: np.dtype) -> Array:
    """The tap table of an axis pass, which omits zero weights."""
    return _build_line_table(weights.astype(np.float64).tobytes(), weights.shape, compute_dtype)


@functools.lru_cache(maxsize=64)
def _build_line_table(weight_bytes: bytes, shape: Shape, compute_dtype: np.dtype) -> Array:
    groups = group_taps(np.frombuffer(weight_bytes))
    return build_tap_table(0, groups.indices, groups.weights, compute_dtype, groups, shape[0])
