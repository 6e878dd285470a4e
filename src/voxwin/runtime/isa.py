"""Chooses the build of the kernels for this CPU, once, at import."""

import importlib
import os

import numpy as np

SUPPORTED: list[str] = importlib.import_module("voxwin._kernels_baseline").supported_isas()
NAME = os.environ.get("VOXWIN_ISA") or SUPPORTED[0]
if NAME not in SUPPORTED:
    raise ImportError(f"VOXWIN_ISA is {NAME!r}, but this CPU can run only {', '.join(SUPPORTED)}")

kernels = importlib.import_module(f"voxwin._kernels_{NAME}")


def get_element_type(dtype: np.dtype) -> int:
    """Return the kernels' element type code for ``dtype``."""
    return int(kernels.ELEMENT_TYPES.get(dtype, kernels.Element.OPAQUE))
