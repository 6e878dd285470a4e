"""The backend: replaces each fused subgraph of Dynamo's graph with one call."""

import contextlib
import operator
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from voxwin import shapes
from voxwin.ops import METHODS
from voxwin_torch.compiler import nodes, unfused
from voxwin_torch.compiler.partition import FallbackNode, partition_graph
from voxwin_torch.compiler.subgraph import FusedSubgraph

_explanation: ContextVar[list[str] | None] = ContextVar("explanation", default=None)


def backend(
    module: GraphModule,
    example_inputs: Sequence[Any],
    mode: str | None = None,
    options: dict[str, Any] | None = None,
) -> Callable[..., Any]:
    """Compile one graph for ``torch.compile(model, backend="voxwin")``.

    ``options={"method": "direct"}`` rules out the convolutions that save multiplications. A
    ``mode`` tunes Inductor, and changes nothing here.
    """
    for key in options or {}:
        shapes.check_choice("an option", key, ("method",))
    method = shapes.check_choice("method", (options or {}).get("method", "auto"), METHODS)
    parts = partition_graph(module.graph, method)
    fused = {node for part in parts if not isinstance(part, FallbackNode) for node in part}
    graph = Graph()
    copies: dict[Node, Node] = {}
    fallback_lines: list[str] = []
    for part in parts:
        if isinstance(part, FallbackNode):
            copies[part.node] = graph.node_copy(part.node, copies.__getitem__)
            fallback_lines += _describe_fallback(part)
            continue
        subgraph = FusedSubgraph(part, fused)
        results = graph.call_function(
            _wrap_subgraph(subgraph, fallback_lines), tuple([copies[n] for n in subgraph.inputs])
        )
        for node, index in subgraph.result_indices.items():
            copies[node] = graph.call_function(operator.getitem, (results, index))
        fallback_lines = []
    unfused.substitute_kernels(graph, method)
    for child in module.modules():  # the bodies of checkpoints and branches
        if child is not module and isinstance(child, GraphModule):
            unfused.substitute_kernels(child.graph, method)
            child.recompile()
    forward = GraphModule(module, graph).forward

    def run_graph(*args: Any) -> Any:
        results = forward(*args)
        if (lines := _explanation.get()) is not None:
            lines += fallback_lines
        return results

    return run_graph


@contextlib.contextmanager
def capture_explanation() -> Iterator[list[str]]:
    """Yield a list that collects a description of each partition that this thread runs."""
    lines: list[str] = []
    token = _explanation.set(lines)
    try:
        yield lines
    finally:
        _explanation.reset(token)


def _wrap_subgraph(subgraph: FusedSubgraph, fallback_lines: list[str]) -> Callable[..., Any]:
    def run_fused(*args: Any) -> Any:
        if (lines := _explanation.get()) is not None:
            plan = subgraph.get_plan(args)
            if isinstance(plan, str):
                text = f"PyTorch: partition  # {plan}"
            else:
                text = f"Fused: {plan.schedule}"
            lines += *fallback_lines, text
        return subgraph(*args)

    return run_fused


def _describe_fallback(part: FallbackNode) -> list[str]:
    """The ``explain`` line for a fallback node, if it computes tensors."""
    node, result = part.node, nodes.get_example_value(part.node)
    result = result[0] if isinstance(result, (tuple, list)) and result else result
    if not node.op.startswith("call") or not isinstance(result, torch.Tensor):
        return []
    name = nodes.get_op_name(node) or getattr(node.target, "__name__", str(node.target))
    return [f"PyTorch: {name}  # {node.name}; {part.reason}"]
