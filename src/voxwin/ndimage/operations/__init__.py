"""Filters on unbatched arrays of any rank, with one output element per input element.

They have no derivatives and no batch axis, so they are not in ``ops.TABLE``. Each is a dataclass
with the ``windows`` that one output element reads, and ``run(x, out, settings)``. ``x`` and ``out``
are non-empty, have the same shape, and do not overlap. Their dtypes are complex or ones that the
kernels support.
"""

from voxwin.ndimage.operations.linear import (
    CombinedFilter,
    ComplexWeights,
    Correlation,
    Mean,
    Separable,
)
from voxwin.ndimage.operations.order_statistics import (
    BinaryMorphology,
    Extremum,
    NonFlatMorphology,
    RankFilter,
)
from voxwin.ndimage.operations.windows import UNIT_WINDOW, Filter, Window, cast_into

__all__ = [
    "UNIT_WINDOW",
    "BinaryMorphology",
    "CombinedFilter",
    "ComplexWeights",
    "Correlation",
    "Extremum",
    "Filter",
    "Mean",
    "NonFlatMorphology",
    "RankFilter",
    "Separable",
    "Window",
    "cast_into",
]
