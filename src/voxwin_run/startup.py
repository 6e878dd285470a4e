"""Runs in each Python process of a program, and enables voxwin once torch has been imported."""

import atexit
import contextlib
import functools
import os
import sys
from pathlib import Path
from typing import Any

from voxwin_run import counters, import_hooks


@functools.cache  # Nested runs may each add their sitecustomize.
def install_hooks() -> None:
    # Read now, since the program may change its environment.
    directory, fuse = Path(os.environ["VOXWIN_RUN_TALLY"]), os.environ["VOXWIN_RUN_FUSE"] == "1"
    counters.write_marker(directory, counters.STARTED)
    # atexit is LIFO, so this runs after the program's handlers and after its workers are joined.
    atexit.register(_report_at_exit, directory, int(os.environ["VOXWIN_RUN_PID"]))
    # If the program imports voxwin_torch first, torch finishes while that is partly initialized.
    import_hooks.call_after_import(
        ["torch", "voxwin_torch"], functools.partial(_enable_voxwin, directory, fuse)
    )


def _enable_voxwin(directory: Path, fuse: bool) -> None:
    counters.write_marker(directory, counters.IMPORTED)
    try:
        import voxwin_torch

        if fuse:
            voxwin_torch.fuse_calls()
        voxwin_torch.enable()
    except Exception as error:
        # Propagating this from `import torch` would suggest that PyTorch is missing.
        counters.write_marker(directory, counters.FAILED, f"{type(error).__name__}: {error}")
        return
    _install_counters(directory)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=functools.partial(_install_counters, directory))


def _install_counters(directory: Path) -> None:
    """Replace the adapter's state with file-backed counters that the main process can read."""
    from voxwin_torch import overrides

    with contextlib.suppress(OSError):  # This process may have outlived the run.
        counts: Any = counters.create_counts(directory)
        counts.method = overrides.state.method
        overrides.state = counts


def _report_at_exit(directory: Path, main_pid: int) -> None:
    if any(_is_initialized(device) for device in ("cuda", "xpu")):
        counters.write_marker(directory, counters.ON_GPU)
    if os.getpid() == main_pid:
        counters.write_report(directory)


def _is_initialized(device: str) -> bool:
    module = sys.modules.get(f"torch.{device}")
    return module is not None and module.is_initialized()
