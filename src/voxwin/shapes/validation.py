"""Checks of arguments and shapes, with errors that name them."""

import operator
from collections.abc import Sequence
from typing import Any

from voxwin.shapes.geometry import PerAxis, Shape, Size, are_known_to_differ

# With this cap on each argument, a product of two still fits the kernels' 64-bit indices.
MAX_INT32 = 2**31 - 1


def check_choice(name: str, value: str, choices: Sequence[str]) -> str:
    """Return ``value`` after checking that it is one of ``choices``."""
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")
    return value


def check_integer(name: str, value: Any, minimum: int = 1) -> int:
    """Convert ``value`` to an int, and check that it is from ``minimum`` to ``MAX_INT32``."""
    if isinstance(value, bool) or not (isinstance(value, int) or hasattr(value, "__index__")):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    # A traced size passes as an int, and ``operator.index`` would specialize on its value.
    number = value if isinstance(value, int) else operator.index(value)
    if number < minimum:
        raise ValueError(f"{name} must be at least {minimum}, got {number}")
    if number > MAX_INT32:
        raise ValueError(f"{name} must be at most {MAX_INT32}, got {number}")
    return number


def check_per_axis(name: str, value: PerAxis, rank: int, minimum: int = 1) -> tuple[int, ...]:
    """Expand ``value`` to one checked int per spatial axis."""
    entries = expand_per_axis(name, value, rank)
    return tuple([check_integer(f"{name} on axis {i}", v, minimum) for i, v in enumerate(entries)])


def check_shape(name: str, shape: Sequence[Size], expected: Shape) -> None:
    """Check the rank and the static sizes of ``shape`` against ``expected``."""
    if len(shape) != len(expected) or any(
        [are_known_to_differ(a, b) for a, b in zip(shape, expected, strict=True)]
    ):
        raise ValueError(f"{name} must have shape {expected}, got {tuple(shape)}")


def check_images(shape: Sequence[Size]) -> None:
    if len(shape) != 4:
        raise ValueError(f"x must be (N, C, H, W), but has rank {len(shape)}: shape {tuple(shape)}")


def expand_per_axis(name: str, value: Any, rank: int) -> Sequence[Any]:
    if not is_sequence(value):
        return (value,) * rank
    if len(value) != rank:
        raise ValueError(f"{name} has {len(value)} entries for {rank} spatial axes: {tuple(value)}")
    return tuple(value)


def is_sequence(value: Any) -> bool:
    if isinstance(value, int | str):
        return False
    return isinstance(value, Sequence) or getattr(value, "ndim", 0) > 0
