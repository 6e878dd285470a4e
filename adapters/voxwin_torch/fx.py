"""Support for ``torch.fx``, which identifies a native layer by its module name or exact class."""

import contextlib
import traceback
from collections.abc import Iterator

from torch import nn


@contextlib.contextmanager
def as_leaf(layer: nn.Module) -> Iterator[None]:
    """Make ``layer`` pass every tracer's ``torch.nn`` leaf test, so that it becomes one node."""
    vars(layer)["__module__"] = "torch.nn"
    try:
        yield
    finally:
        vars(layer).pop("__module__", None)


def reject_class_matching_passes() -> None:
    """Raise in passes that would silently skip voxwin's layers. Only the call stack shows them."""
    for frame, _ in traceback.walk_stack(None):
        module, function = frame.f_globals.get("__name__"), frame.f_code.co_name
        is_fuse_pass = module == "torch.fx.experimental.optimization" and function == "fuse"
        if is_fuse_pass or module == "torch.ao.quantization.quantize_fx":
            raise RuntimeError(
                "FX fusion and quantization match only PyTorch's own layer classes: call "
                "voxwin_torch.revert(model) first, and convert the result if it stays in floats"
            )
