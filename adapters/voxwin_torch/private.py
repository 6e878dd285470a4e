"""Every private PyTorch name that the adapter uses.

Most are only optimizations. Each of those is probed once on import, and replaced by a conservative
default if it is missing or has changed.
"""

import ctypes
import importlib
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.fx
from torch import Tensor
from torch.autograd import forward_ad, profiler

from voxwin.ops import Convolution
from voxwin.shapes import UNIT_AXIS

are_transforms_active = torch._C._are_functorch_transforms_active
is_view = Tensor._is_view
is_onednn_enabled = torch._C._get_mkldnn_enabled
no_version_bump = torch._C._AutoDispatchBelowADInplaceOrView
MaxPoolBase = torch.nn.modules.pooling._MaxPoolNd
is_fx_tracing = torch.fx._symbolic_trace.is_fx_symbolic_tracing

# The methods of a native layer's forward pass, which a user may have overridden.
FORWARD_METHODS = ("forward", "_conv_forward", "_output_padding", "_apply_instance_norm")
# The attribute in which a native convolution stores the pad widths for its padding_mode.
PAD_WIDTHS = "_reversed_padding_repeated_twice"


def get_use_count(storage: torch.UntypedStorage) -> int:
    """How many references PyTorch holds to a storage: one for each tensor, and one for Python."""
    return torch._C._storage_Use_Count(storage._cdata)


def assume_constant_result[Function: Callable[..., Any]](function: Function) -> Function:
    """``torch.compiler.assume_constant_result``, without its one-second import of Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def disable_dynamo[Function: Callable[..., Any]](function: Function) -> Function:
    """What ``torch.compiler.disable`` does, without importing the compiler or wrapping the call."""
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def destroy_library(library: torch.library.Library) -> None:
    """Unregister the kernels of ``library`` now, without waiting for garbage collection."""
    library._destroy()


def is_forward_ad_on() -> bool:
    return getattr(forward_ad, "_current_level", 0) >= 0


def is_profiling() -> bool:
    return getattr(profiler, "_is_profiler_enabled", True)


def get_raw_apply(function: Any) -> Callable[..., Any]:
    """The base ``apply`` of ``function``, which skips the check for functorch transforms."""
    return getattr(super(torch.autograd.Function, function), "apply", function.apply)


def _with_default[Function](default: Any) -> Callable[[Callable[[], Function]], Function]:
    """Replace a factory by its function, or by one that returns ``default`` if it raises."""

    def build(factory: Callable[[], Any]) -> Any:
        try:
            with torch.inference_mode(False), torch.enable_grad():
                return factory()
        except Exception:
            return lambda *_: default

    return build


@_with_default(0)
def get_parallel_for() -> Callable[[], int]:
    """The address of the function that runs tasks on PyTorch's threads, which 2.9 lacks."""
    # Windows does not search a library's dependencies, but finds a loaded DLL by name.
    library = "torch_cpu.dll" if sys.platform == "win32" else torch._C.__file__
    function = ctypes.CDLL(library).torch_parallel_for
    return (ctypes.cast(function, ctypes.c_void_p).value or 0).__int__


@_with_default(False)
def are_plain() -> Callable[[Sequence[Tensor | None]], bool]:
    """Whether no dispatch mode is active and memory holds the values (not fake or conjugated)."""
    count_modes, get_keys = torch._C._len_torch_dispatch_stack, torch._C._dispatch_keys
    plain_keys = [get_keys(torch.empty(0, device="cpu")).raw_repr()]
    with torch.inference_mode():
        plain_keys.append(get_keys(torch.empty(0, device="cpu")).raw_repr())
    if count_modes():
        raise RuntimeError("a dispatch mode was active while probing the dispatch keys")

    def are_plain(tensors: Sequence[Tensor | None]) -> bool:
        for tensor in tensors:
            if tensor is not None and get_keys(tensor).raw_repr() not in plain_keys:
                return False
        return not count_modes()

    return are_plain


@_with_default(False)
def can_transform_functions() -> Callable[[], bool]:
    """A ``Function`` cannot be functionalized, and its ``jvp`` is hidden from an outer ``jvp``."""
    functorch = torch._C._functorch
    get_stack, get_kind = functorch.get_interpreter_stack, functorch.CInterpreter.key
    functionalize, jvp = functorch.TransformType.Functionalize, functorch.TransformType.Jvp

    def can_transform() -> bool:
        kinds = [get_kind(level) for level in get_stack() or ()]
        return functionalize not in kinds and kinds.count(jvp) < 2

    can_transform()
    return can_transform


@_with_default(True)
def will_execute_node() -> Callable[[Any], bool]:
    """Whether this backward pass reaches a node: ``autograd.grad`` may ask for few gradients."""
    query_engine = torch._C._will_engine_execute_node

    def will_execute(node: Any) -> bool:
        try:
            return query_engine(node)
        except Exception:  # Also raised for a leaf in the inputs of autograd.grad.
            return True

    return will_execute


@_with_default(True)
def has_saved_tensor_hooks() -> Callable[[], bool]:
    """Whether a context such as a checkpoint sees each tensor that autograd saves."""
    get_hooks = torch._C._autograd._top_saved_tensors_default_hooks
    get_hooks(True)

    def has_hooks() -> bool:
        return get_hooks(True) is not None

    return has_hooks


@_with_default(None)
def check_convolution() -> Callable[..., Any]:
    """Raises what ``aten.convolution`` would for these arguments."""
    select, probe = torch._C._select_conv_backend, torch.empty((1,) * 3, device="cpu")
    select(probe, probe, None, [1], [0], [1], False, [0], 1)
    return select


@_with_default(True)
def keeps_channels_last() -> Callable[..., bool]:
    """Whether the native backend of a channels-last 3-D convolution preserves that layout."""
    select = torch._C._select_conv_backend
    get_format = torch._C._conv_determine_backend_memory_format

    def keeps_layout(x: Tensor, weight: Tensor, params: Convolution, transposed: bool) -> bool:
        axes = params.axes
        stride, dilation = [axis.stride for axis in axes], [axis.dilation for axis in axes]
        padding = [0 if transposed else axis.extent for axis in axes]
        # An output padding of a whole stride or more rules out oneDNN.
        output_padding = [
            transposed * max(a.size + a.after - a.get_span(0, a.count)[1], 0) for a in axes
        ]
        window = stride, padding, dilation, transposed, output_padding, params.groups
        if x.is_meta:  # Their memory is never touched.
            x, weight = [
                torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device="cpu")
                for t in (x, weight)
            ]
        return get_format(x, weight, select(x, weight, None, *window)) == torch.channels_last_3d

    probe = torch.empty((1,) * 5, device="cpu")
    keeps_layout(probe, probe, Convolution((UNIT_AXIS,) * 3, 1, 1), False)
    return keeps_layout


# For the compiler. Dynamo takes a second to import, so it is imported lazily.
DYNAMO = "torch._dynamo"
OP_MODULES = ("torch._C._nn", "torch._C._VariableFunctions")  # the modules of some public functions
tree_leaves = torch.utils._pytree.tree_leaves


def get_operator_name(target: Any) -> str:
    """Such as ``aten::relu`` for a member of ``torch.ops``, and empty for anything else."""
    packet = getattr(target, "overloadpacket", target)
    return packet._qualified_op_name if isinstance(packet, torch._ops.OpOverloadPacket) else ""


def get_hint(symbol: Any) -> Any:
    """The value that a symbolic number was traced with, or None if that depends on data."""
    return symbol.node.hint


def replace_module_call(call: Callable[..., Any] | None) -> Any:
    """Set the hook that ``Module.compile`` uses, on all modules. Returns the previous value."""
    previous = torch.nn.Module._compiled_call_impl
    torch.nn.Module._compiled_call_impl = call
    return previous


def call_module(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """The module's hooks and ``forward``."""
    return module._call_impl(*args, **kwargs)


def skip_frame(function: Callable[..., Any]) -> None:
    """Dynamo starts no graph at this function, but still does at those that it calls."""
    importlib.import_module(f"{DYNAMO}.eval_frame").skip_code(function.__code__)


def preserve_program_behavior() -> Any:
    """A context in which Dynamo does not trace NumPy calls and guards on module hooks.

    A frame that fails to compile runs eagerly.
    """
    settings = {"suppress_errors": True, "trace_numpy": False, "skip_nnmodule_hook_guards": False}
    return importlib.import_module(DYNAMO).config.patch(**settings)


def is_script_instance(value: Any, kind: Any) -> bool:
    """What ``torch.jit.isinstance`` calls."""
    return torch._jit_internal._isinstance(value, kind)


def drop_tracing_rule(function: Callable[..., Any]) -> None:
    """Remove Dynamo's tracing rule for ``function``, so that a substitute can be registered."""
    importlib.import_module(f"{DYNAMO}.trace_rules").get_torch_obj_rule_map().pop(function, None)
