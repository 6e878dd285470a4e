"""The shape rules of Theano's ``images2neibs`` and ``neibs2images``."""

import math
from collections.abc import Sequence

from voxwin.shapes.borders import check_border
from voxwin.shapes.geometry import Geometry, PerAxis, Shape, Size, multiply_sizes
from voxwin.shapes.operations import unfold_info
from voxwin.shapes.validation import check_choice, check_images, check_per_axis, check_shape

NEIB_MODES = ("valid", "ignore_borders", "wrap_centered", "half", "full")


def neibs_info(
    input_shape: Sequence[Size],
    neib_shape: PerAxis,
    neib_step: PerAxis | None = None,
    mode: str = "valid",
) -> tuple[Geometry, str]:
    """The unfold, and its border, that implements Theano's ``images2neibs``."""
    check_choice("mode", mode, NEIB_MODES)
    check_images(input_shape)
    window = check_per_axis("neib_shape", neib_shape, 2)
    step = window if neib_step is None else check_per_axis("neib_step", neib_step, 2)
    padding = {"ignore_borders": "valid", "wrap_centered": "half"}.get(mode, mode)
    info = unfold_info(input_shape, window, step, padding, allow_empty=mode == "ignore_borders")
    for i, axis in enumerate(info.axes):
        if mode == "wrap_centered":
            if axis.window % 2 == 0:
                raise ValueError(
                    f"neib_shape on axis {i} must be odd for 'wrap_centered', got {axis.window}"
                )
        elif mode != "ignore_borders" and isinstance(axis.size, int):
            padded_size = axis.before + axis.size + axis.after
            if (padded_size - axis.window) % axis.stride:
                raise ValueError(
                    f"mode {mode!r} must tile axis {i} exactly, but neib_shape {axis.window} "
                    f"with neib_step {axis.stride} does not tile {padded_size} elements"
                )
    return info, check_border("wrap" if mode == "wrap_centered" else "zeros", info.axes)


def get_neibs_shape(info: Geometry) -> Shape:
    """The shape of ``images2neibs``: a row for each image, channel and window."""
    # Inlined, because PyTorch 2.10 cannot compile the properties of a named tuple.
    row_count = multiply_sizes(info.batch, info.channels, *[axis.count for axis in info.axes])
    return row_count, math.prod([axis.window for axis in info.axes])


def images_info(
    shape: Sequence[Size], neib_shape: PerAxis, original_shape: Sequence[Size], mode: str, name: str
) -> Geometry:
    """The unfold that Theano's ``neibs2images`` reverses, given the ``shape`` of its operand."""
    check_choice("mode", mode, ("valid", "ignore_borders"))
    info, _ = neibs_info(original_shape, neib_shape, None, mode)
    check_shape(name, shape, get_neibs_shape(info))
    return info
