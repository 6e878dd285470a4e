"""Converters from PyTorch calls to network operations.

A converter takes a :class:`Context` and then the call's arguments, with a ``Value`` for each
tensor. It raises ``ValueError`` or ``TypeError`` with the fallback reason for an unsupported call.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_aggregate

from voxwin import ops, shapes
from voxwin.graph import Network, Value
from voxwin_torch import arguments, bridge, call_params, functional
from voxwin_torch.arguments import expand_tuple
from voxwin_torch.bridge import NUMPY_DTYPES, Call
from voxwin_torch.compiler import nodes


@dataclass(frozen=True)
class Operand:
    """A tensor in a network, and its strides in the native model.

    Dynamo's example strides are unreliable: a fake op's layout may differ from the CPU kernel's.
    """

    value: Value
    strides: tuple[int, ...]


class Context(NamedTuple):
    """The state for converting one node."""

    net: Network
    name: str
    method: str
    meta_tensors: dict[Value, Tensor]  # each operand, with its native strides
    result_channels_last: list[bool]  # Appended to if a meta op would not give the layout.

    def apply(self, op_name: str, call: Call, *operands: Value | None) -> Value:
        self.result_channels_last.append(call.is_channels_last(ops.TABLE[op_name].results[0]))
        return self.net.apply(op_name, call.params, *operands, name=self.name)


Converter = Callable[..., Value]


def _convert_functional(name: str, ctx: Context, *args: Any, **kwargs: Any) -> Value:
    """Convert a call through ``functional.<name>``, whose request gives the op and its params."""
    values: dict[Any, Value | None] = {None: None}

    def to_meta(arg: Any) -> Any:
        if not isinstance(arg, Value):
            return arg
        values[ctx.meta_tensors[arg]] = arg
        return ctx.meta_tensors[arg]

    front_end = getattr(functional, name).__wrapped__
    request = front_end(*map(to_meta, args), **{key: to_meta(kwargs[key]) for key in kwargs})
    if name[-2].isdigit() and request.tensors[0].dim() != int(name[-2]) + 2:
        raise ValueError("its input has no batch axis")
    call = _require_call(request.builder(*request.tensors, *request.args))
    if isinstance(call.params, ops.Convolution):
        call = call._replace(params=call.params._replace(method=ctx.method))
    operands = [values[tensor] for tensor in request.tensors]
    arity = len(ops.TABLE[request.op_name].operands)
    if any(operands[arity:]):
        raise ValueError("it updates running statistics")
    return ctx.apply(request.op_name, call, *operands[:arity])


def _require_call(call: Call | None) -> Call:
    if call is None:
        raise ValueError("voxwin has no kernel for these arguments")
    return call


def _convert_aten_norm(name: str, ctx: Context, x: Value, *args: Any) -> Value:
    weight, bias, mean, variance, *settings, _ = args
    return _convert_functional(name, ctx, x, mean, variance, weight, bias, *settings)


def _convert_group_norm(
    ctx: Context, *args: Any, cudnn_enabled: bool = True, **kwargs: Any
) -> Value:
    return _convert_functional("group_norm", ctx, *args[:5], **kwargs)


def _convert_mean(ctx: Context, input: Value, dim: Any = None, keepdim: bool = False) -> Value:
    rank = len(input.shape)
    if (
        not keepdim
        or dim is None
        or {d % rank for d in expand_tuple(dim, 1)} != set(range(2, rank))
    ):
        raise ValueError("only a mean that keeps the spatial axes is pooling")
    return _convert_functional(f"adaptive_avg_pool{rank - 2}d", ctx, input, 1)


def _convert_interpolate(
    ctx: Context,
    input: Value,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Value:
    mode_args = "nearest" if mode == "area" else mode, align_corners, recompute_scale_factor
    meta_input = ctx.meta_tensors[input]
    call = _require_call(
        call_params.build_interpolate(meta_input, size, scale_factor, *mode_args, antialias)
    )
    if mode != "area":
        return ctx.apply("resample", call, input)
    counts = [axis.count for axis in call.params.axes]
    return _convert_functional(f"adaptive_avg_pool{len(counts)}d", ctx, input, counts)


def _convert_upsample(mode: str, ctx: Context, input: Value, size: Any, *args: Any) -> Value:
    """Convert an ATen upsampling op, which an exported model calls."""
    align_corners, factors = args if mode.endswith("linear") else (None, *args)
    return _convert_interpolate(ctx, input, size, factors, mode, align_corners)


def _convert_custom_op(op_name: str, ctx: Context, *args: Any) -> Value:
    """Convert a voxwin custom op, which a converted model calls."""
    op = ops.TABLE[op_name]
    arity, field_count = len(op.operands), len(ops.get_flat_fields(op.params_type))
    params = ops.unflatten_params(op.params_type, *args[arity : arity + field_count])
    return ctx.apply(op_name, Call(params, *args[arity + field_count :]), *args[:arity])


def _convert_activation(kind: str, ctx: Context, input: Value, inplace: bool = False) -> Value:
    return ctx.net.activate(input, kind, name=ctx.name)


def _convert_leaky_relu(
    ctx: Context, input: Value, negative_slope: float = 0.01, inplace: bool = False
) -> Value:
    return ctx.net.activate(input, "leaky_relu", negative_slope, ctx.name)


def _convert_prelu(ctx: Context, input: Value, weight: Value) -> Value:
    return ctx.net.activate(input, "leaky_relu", weight, ctx.name)


def _convert_elu(ctx: Context, input: Value, alpha: float = 1.0, inplace: bool = False) -> Value:
    if not isinstance(inplace, bool):  # ATen's third argument is `scale`.
        raise ValueError("it scales the result")
    return ctx.net.activate(input, "elu", alpha, ctx.name)


def _convert_gelu(ctx: Context, input: Value, approximate: str = "none") -> Value:
    return _convert_activation("gelu" if approximate == "none" else "gelu_tanh", ctx, input)


def _convert_hardtanh(
    ctx: Context, input: Value, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False
) -> Value:
    if (min_val, max_val) != (0, 6):
        raise ValueError("only ReLU6's limits fuse")
    return _convert_activation("relu6", ctx, input)


def _convert_arithmetic(
    op: str, ctx: Context, input: Any, other: Any, *, alpha: float = 1
) -> Value:
    if alpha != 1:
        other = ctx.net.combine("multiply", other, alpha)
    return ctx.net.combine(op, input, other, ctx.name)


def _convert_cat(ctx: Context, tensors: Sequence[Value], dim: int = 0, *, axis: int = 0) -> Value:
    if (dim or axis) % len(tensors[0].shape) != 1:
        raise ValueError("only a concatenation of channels fuses")
    return ctx.net.concatenate(tensors, ctx.name)


def _convert_pad(
    ctx: Context, input: Value, pad: Sequence[int], mode: str = "constant", value: Any = None
) -> Value:
    rank = len(input.shape) - 2
    if value or any(pad[2 * rank :]):
        raise ValueError("it pads the channels, or with a value other than 0")
    widths = [*pad, *[0] * (2 * rank)]
    pairs = [(widths[2 * i], widths[2 * i + 1]) for i in reversed(range(rank))]
    border = "zeros" if mode == "constant" else arguments.parse_padding_mode(mode)
    if mode in ("reflect", "replicate"):
        ctx.result_channels_last.append(
            call_params.has_channels_last_format(ctx.meta_tensors[input])
        )
    return ctx.net.pad(input, pairs, border, ctx.name)


def _convert_dropout(
    ctx: Context, input: Value, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Value:
    if training and p:
        raise ValueError("it draws random numbers")
    return input


def _convert_identity(ctx: Context, input: Value, *args: Any, **kwargs: Any) -> Value:
    """Only the layout may change."""
    return input


_RANKS = (1, 2, 3)
_POOLS = ("max_pool", "avg_pool", "adaptive_max_pool", "adaptive_avg_pool")
_RUNNING_NORMS = ("batch_norm", "instance_norm")
_FUNCTIONAL_NAMES = [
    f"{name}{rank}d" for name in ("conv", "conv_transpose", *_POOLS) for rank in _RANKS
]
_DROPOUTS = ("dropout", "dropout1d", "dropout2d", "dropout3d", "feature_dropout", "alpha_dropout")
_CASTS = ("to", "float", "type", "type_as", "as_tensor")
_OPERATORS = {"add": "add", "sub": "subtract", "mul": "multiply", "div": "divide"}
_PLAIN_ACTIVATIONS = ("relu", "relu6", "silu", "sigmoid", "tanh", "hardswish")

# The ops that justify a partition. Each partition has at least one.
_WINDOWED_CONVERTERS: dict[str, Converter] = {
    **{name: partial(_convert_functional, name) for name in (*_FUNCTIONAL_NAMES, *_RUNNING_NORMS)},
    **{f"voxwin::{op_name}": partial(_convert_custom_op, op_name) for op_name in ops.TABLE},
    **{f"upsample_nearest{rank}d": partial(_convert_upsample, "nearest") for rank in _RANKS},
    **{
        f"upsample_{mode}{rank}d": partial(_convert_upsample, mode)
        for rank, mode in enumerate(arguments.LINEAR_MODES, 1)
    },
    "group_norm": _convert_group_norm,
    "interpolate": _convert_interpolate,
}
_CONVERTERS: dict[str, Converter] = {
    **_WINDOWED_CONVERTERS,
    **{kind: partial(_convert_activation, kind) for kind in _PLAIN_ACTIVATIONS},
    **{name: partial(_convert_arithmetic, op) for name, op in _OPERATORS.items()},
    **dict.fromkeys(_DROPOUTS, _convert_dropout),
    **dict.fromkeys(("contiguous", "clone", *_CASTS), _convert_identity),
    **dict.fromkeys(("cat", "concat", "concatenate"), _convert_cat),
    "truediv": partial(_convert_arithmetic, "divide"),
    "leaky_relu": _convert_leaky_relu,
    "prelu": _convert_prelu,
    "elu": _convert_elu,
    "gelu": _convert_gelu,
    "hardtanh": _convert_hardtanh,
    "mean": _convert_mean,
    "pad": _convert_pad,
}


def is_windowed(node: Node) -> bool:
    return nodes.get_op_name(node) in _WINDOWED_CONVERTERS


def get_converter(node: Node) -> Converter:
    name = nodes.get_op_name(node)
    if name in _RUNNING_NORMS and node.target is not getattr(torch.nn.functional, name):
        return partial(_convert_aten_norm, name)
    if name not in _CONVERTERS:
        raise ValueError("voxwin has no such operation")
    if name in _CASTS and not is_alias(node):
        raise ValueError("it converts its input")
    return _CONVERTERS[name]


def is_alias(node: Node) -> bool:
    """Whether the result of ``node`` aliases its first operand."""
    if nodes.is_in_place(node) or nodes.get_op_name(node) in _DROPOUTS:
        return True
    return bool(node.all_input_nodes) and nodes.get_example_value(node) is nodes.get_example_value(
        get_first_operand(node)
    )


def get_first_operand(node: Node) -> Node:
    operand = node.kwargs.get("input")
    return operand if isinstance(operand, Node) else node.all_input_nodes[0]


class Translation(NamedTuple):
    """The size-independent state for adding a node to a network."""

    converter: Converter
    name: str
    method: str
    dtype: torch.dtype  # which autocast may have chosen
    function: Callable[..., Any]  # the node's target, which gives a pointwise result's strides

    @staticmethod
    def from_node(node: Node, method: str) -> Translation:
        target: Any = node.target
        function = getattr(Tensor, target) if node.op == "call_method" else target
        if nodes.get_op_name(node) in _CASTS:  # A cast could move the tensor off the meta device.
            function = _return_input
        return Translation(
            get_converter(node), node.name, method, nodes.get_example_value(node).dtype, function
        )

    def add(self, net: Network, args: Any, kwargs: Any) -> Operand:
        """Add the node to ``net``. ``args`` and ``kwargs`` hold an ``Operand`` for each tensor."""
        ctx = Context(net, self.name, self.method, {}, [])

        # Use the result's dtype throughout, since operand dtypes can differ under autocast.
        def create_meta_tensor(arg: Any) -> Any:
            if not isinstance(arg, Operand):
                return arg
            tensor = torch.empty_strided(
                arg.value.shape, arg.strides, dtype=self.dtype, device="meta"
            )
            ctx.meta_tensors.setdefault(arg.value, tensor)
            return tensor

        meta_args, meta_kwargs = map_aggregate((args, kwargs), create_meta_tensor)
        args, kwargs = map_aggregate(
            (args, kwargs), lambda a: a.value if isinstance(a, Operand) else a
        )
        value = self.converter(ctx, *args, **kwargs)
        if ctx.result_channels_last:
            order = bridge.get_dim_order(len(value.shape), ctx.result_channels_last[0])
            strides = tuple(shapes.compute_dense_strides(value.shape, order))
        else:
            strides = self.function(*meta_args, **meta_kwargs).stride()
        return Operand(net.cast(value, NUMPY_DTYPES[self.dtype]), strides)


def _return_input(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return input
