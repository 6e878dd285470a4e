"""Fusion entry points besides ``torch.compile``: ``fuse_calls`` and ``explain``."""

import logging
import threading
import types
import warnings
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from voxwin_torch import private

# PyTorch 2.9 has no torch.compile on Python 3.14.
_CAN_COMPILE = torch.__version__ >= "2.10"
_CONVOLUTIONS = tuple(
    [getattr(nn, f"{cls}{rank}d") for cls in ("Conv", "ConvTranspose") for rank in (1, 2, 3)]
)

_thread_state = threading.local()  # `is_inside` is set while a compiled outer call runs.
_is_network = WeakIdKeyDictionary()
_compiled: weakref.WeakKeyDictionary[type, Callable[..., Any]] = weakref.WeakKeyDictionary()


def explain(model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> str:
    """Run ``model(*args, **kwargs)`` fused and without gradients, and describe its schedule.

    The text gives each partition's steps and memory, and each fallback op with its reason.
    """
    from voxwin_torch import compiler

    with compiler.capture_explanation() as lines, torch.no_grad():
        torch.compile(model, backend=compiler.backend)(*args, **kwargs)
    return "\n".join(lines) or "PyTorch: everything  # torch.compile captured no graph"


class fuse_calls:
    """Fuse every network that the process calls on CPU tensors without gradients.

    A network is an outermost module that holds convolution layers. What ``torch.compile`` cannot
    trace runs eagerly. ``with fuse_calls():`` restores the setting on exit, and
    ``fuse_calls(False)`` turns it off.
    """

    def __init__(self, on: bool = True) -> None:
        self._previous = private.replace_module_call(_dispatch_module_call if on else None)

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: Any) -> None:
        private.replace_module_call(self._previous)


def _dispatch_module_call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    if (
        torch.compiler.is_compiling()
        or torch.is_grad_enabled()
        or vars(_thread_state).get("is_inside")
    ):
        return private.call_module(module, *args, **kwargs)
    if not _is_fusible(module, [*args, *kwargs.values()]):
        return private.call_module(module, *args, **kwargs)
    _thread_state.is_inside = True
    # The program did not call torch.compile, so suppress Dynamo's errors and warnings.
    logger = logging.getLogger(private.DYNAMO)
    try:
        with private.preserve_program_behavior():
            level = logger.level
            logger.setLevel(logging.ERROR)
            try:
                return _get_compiled_call(type(module))(module, *args, **kwargs)
            finally:
                logger.setLevel(level)
    finally:
        _thread_state.is_inside = False


def _is_fusible(module: nn.Module, arguments: list[Any]) -> bool:
    if module not in _is_network:
        inner = [layer for layer in module.modules() if layer is not module]
        _is_network[module] = any([isinstance(layer, _CONVOLUTIONS) for layer in inner])
    if not _CAN_COMPILE or not _is_network[module]:
        return False
    if torch.jit.is_tracing() or private.is_fx_tracing():
        return False
    tensors = [leaf for leaf in private.tree_leaves(arguments) if isinstance(leaf, Tensor)]
    # Dynamo would break the graph at each op of a class such as MONAI's MetaTensor.
    are_base_tensors = all([type(tensor) in (Tensor, nn.Parameter) for tensor in tensors])
    return bool(tensors) and are_base_tensors and private.are_plain(tensors)


def _run_module(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return private.call_module(module, *args, **kwargs)


def _get_compiled_call(cls: type) -> Callable[..., Any]:
    """One code object per class, since Dynamo tracks recompilations and dynamic sizes by code."""
    if cls not in _compiled:
        from voxwin_torch.compiler import backend

        private.skip_frame(_dispatch_module_call)
        warnings.filterwarnings("ignore", module=private.DYNAMO)
        code = _run_module.__code__.replace(co_name=cls.__name__)
        _compiled[cls] = torch.compile(types.FunctionType(code, globals()), backend=backend)
    return _compiled[cls]
