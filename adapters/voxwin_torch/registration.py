"""Turns the overrides of PyTorch's CPU kernels on and off, for the whole process."""

import threading
import warnings
from typing import Any, NamedTuple

import torch

from voxwin import shapes
from voxwin.ops import METHODS
from voxwin_torch import overrides, private

_lock = threading.RLock()
_library: torch.library.Library | None = None


class CallCounts(NamedTuple):
    """Convolutions, pools, norms and upsamplings. A backward pass counts as a call."""

    ran: int
    left: int


class Enabled:
    """The context manager that :func:`enable` returns. On exit it restores the previous state."""

    def __init__(self, previous: str | None) -> None:
        self._previous = previous

    def __enter__(self) -> None:
        pass

    def __exit__(self, *error: Any) -> None:
        _set_method(self._previous)


def enable(*, method: str = "auto") -> Enabled:
    """Run every CPU convolution, pool, norm and upsampling of this process on voxwin's kernels.

    ``method="direct"`` rules out the convolutions that save multiplications.
    """
    return Enabled(_set_method(shapes.check_choice("method", method, METHODS)))


def disable() -> None:
    """Restore PyTorch's native kernels."""
    _set_method(None)


def call_counts() -> CallCounts:
    """The counts of voxwin's calls and of native fallbacks since voxwin was last enabled."""
    return CallCounts(overrides.state.ran, overrides.state.left)


def add_call_count(call_count: int) -> None:
    """Count calls that bypass the overrides, such as those of a fused network."""
    overrides.state.ran += call_count


def _set_method(method: str | None) -> str | None:
    """Set ``method``, or disable the overrides if it is None. Returns the previous value."""
    global _library
    with _lock:
        previous = overrides.state.method if _library else None
        overrides.state.method = method or overrides.state.method
        if method and not _library:
            overrides.state.ran = overrides.state.left = 0
            _library = torch.library.Library("aten", "IMPL")
            with warnings.catch_warnings(action="ignore"):  # PyTorch warns of each override.
                for name, key, kernel in overrides.list_kernels():
                    _library.impl(name, kernel, key, with_keyset=True)
        elif _library and not method:
            private.destroy_library(_library)
            _library = None
        return previous
