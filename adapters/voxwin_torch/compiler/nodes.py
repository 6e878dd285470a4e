"""Queries on the nodes of a Dynamo graph."""

import inspect
import math
import operator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from voxwin_torch import private

_IN_PLACE_OPERATORS = {"iadd": "add", "isub": "sub", "imul": "mul", "itruediv": "truediv"}
_MODULES = (
    "_operator",
    "math",
    "torch",
    "torch.functional",
    "torch.nn.functional",
    *private.OP_MODULES,
)

# Ops without side effects, unless called in place.
_PURE_NAMES = """
    add sub mul div truediv floordiv mod neg pow sqrt rsqrt exp sin cos abs ceil floor trunc
    sum mean var std var_mean norm normalize softmax layer_norm linear matmul weight_norm
    relu silu gelu sigmoid tanh cat stack zeros ones arange repeat flip
    getitem view reshape flatten squeeze unsqueeze expand permute transpose chunk split
    contiguous clone detach to type_as float view_as reshape_as expand_as
    item size Size sym_float sym_int sym_max sym_min eq ne lt le gt ge
"""
_PURE = frozenset(_PURE_NAMES.split())


def get_op_name(node: Node) -> str:
    """The unqualified name of a PyTorch function or method, or ``voxwin::<op>`` for a custom op."""
    target: Any = node.target
    if node.op == "call_method":
        name = target
    elif node.op != "call_function":
        return ""
    elif operator_name := private.get_operator_name(target):
        name = operator_name.removeprefix("aten::")
    elif getattr(target, "__module__", None) in _MODULES:
        name = getattr(target, "__name__", "")
    else:
        return ""
    return str(_IN_PLACE_OPERATORS.get(name, name)).strip("_")


def is_in_place(node: Node) -> bool:
    """Whether ``node`` mutates and returns its first operand."""
    target: Any = node.target
    if inspect.isfunction(target) and "inplace" in (names := target.__code__.co_varnames):
        return bool((dict(zip(names, node.args, strict=False)) | node.kwargs).get("inplace"))
    name = private.get_operator_name(target) or getattr(target, "__name__", target)
    if name in _IN_PLACE_OPERATORS:  # `total = 0; total += x` mutates no tensor.
        return isinstance(node.args[0], Node) and isinstance(
            get_example_value(node.args[0]), Tensor
        )
    return bool(name.endswith("_") and not name.endswith("__"))


def is_pure(node: Node) -> bool:
    """Whether ``node`` has no side effects, so that it can be reordered with independent nodes."""
    if node.op in ("placeholder", "get_attr") or node.target in (getattr, operator.index):
        return True
    return get_op_name(node) in _PURE and not is_in_place(node) and node.kwargs.get("out") is None


def get_example_value(node: Node) -> Any:
    """The node's fake tensor or number, possibly symbolic, or None if it has none."""
    return node.meta.get("example_value")


def resolve_hints(value: Any) -> Any:
    """Replace the symbols in ``value`` by their trace-time values, without adding guards."""
    if isinstance(value, (tuple, list)):
        return tuple([resolve_hints(entry) for entry in value])
    if not isinstance(value, (torch.SymInt, torch.SymFloat, torch.SymBool)):
        return value
    if (number := private.get_hint(value)) is None:
        raise ValueError("a size depends on the data")
    return number


def count_new_bytes(node: Node) -> float:
    """The memory that a node allocates for its results, at the sizes that it was traced with."""
    if not node.op.startswith("call"):
        return 0
    operands = private.tree_leaves([get_example_value(source) for source in node.all_input_nodes])
    allocated = [
        result
        for result in private.tree_leaves(get_example_value(node))
        if isinstance(result, Tensor)
        and not private.is_view(result)
        and all([result is not operand for operand in operands])
    ]
    try:
        return sum([resolve_hints(tensor.numel()) * tensor.element_size() for tensor in allocated])
    except ValueError:  # A size depends on the data.
        return math.inf
