"""Test-converts a single node at its trace-time sizes."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node, map_arg

from voxwin import ops
from voxwin.graph import Network
from voxwin.ops import fallback
from voxwin_torch.bridge import NUMPY_DTYPES
from voxwin_torch.compiler import converters, nodes
from voxwin_torch.compiler.converters import Operand, Translation


def translate_node(node: Node, method: str) -> Translation | str:
    """The ``Translation`` that adds ``node`` to a network, or else the fallback reason."""
    result = nodes.get_example_value(node)
    try:
        translation, net = _try_translate(node, method)
    except ValueError as error:
        return str(error)
    if result.requires_grad:
        return "a gradient is recorded"
    has_matrix_units = fallback.has_matrix_units(NUMPY_DTYPES[result.dtype])
    if has_matrix_units and isinstance(_find_op_params(net), ops.Convolution):
        return get_node_fallback_reason(node) or translation
    return translation


def get_node_fallback_reason(node: Node) -> str | None:
    """The reason why ``enable()`` would run this single-output node natively, or None."""
    result = nodes.get_example_value(node)
    if any([isinstance(size, int) and not size for size in result.shape]):
        return "its result is empty"
    if result.dtype.itemsize > 2 and not all([isinstance(size, int) for size in result.shape]):
        return None  # A dynamic size may exceed the threshold in a later call.
    try:
        shape = nodes.resolve_hints(result.shape)
        if nodes.get_op_name(node).endswith("_norm"):  # regardless of running statistics
            params = ops.Normalization.from_shape(shape)
        else:
            params = _find_op_params(_try_translate(node, "auto")[1])
    except ValueError:
        return None
    return params and fallback.get_fallback_reason(params, shape, NUMPY_DTYPES[result.dtype])


def _find_op_params(net: Network) -> Any:
    return next((value.params for value in net.values if value.op in ops.TABLE), None)


def _try_translate(node: Node, method: str) -> tuple[Translation, Network]:
    net, result = Network(), nodes.get_example_value(node)

    def create_operand(source: Node) -> Any:
        example = nodes.get_example_value(source)
        if not isinstance(example, Tensor):
            return nodes.resolve_hints(example)
        if not example.is_cpu or example.layout != torch.strided or example.is_nested:
            raise ValueError("it takes a tensor that is not dense and on the CPU")
        value = net.add_input(nodes.resolve_hints(example.shape), NUMPY_DTYPES[example.dtype])
        return Operand(value, nodes.resolve_hints(example.stride()))

    converters.get_converter(node)
    if not isinstance(result, Tensor) or not node.all_input_nodes:
        raise ValueError("its result is not one tensor")
    if not 3 <= result.dim() <= 5:
        raise ValueError("its result is not a batch of 1 to 3 spatial axes")
    try:
        args, kwargs = map_arg((node.args, node.kwargs), create_operand)
        translation = Translation.from_node(node, method)
        shape = translation.add(net, args, kwargs).value.shape
    except (TypeError, LookupError, AttributeError) as error:  # unsupported arguments
        raise ValueError(str(error)) from None
    if shape != nodes.resolve_hints(result.shape):
        raise ValueError("its result is later reshaped in place")
    return translation, net
