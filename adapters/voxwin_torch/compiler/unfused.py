"""Runs unfused calls on voxwin's kernels, as ``enable()`` does process-wide."""

import torch
from torch.fx import Graph

from voxwin_torch import functional
from voxwin_torch.compiler import nodes, probes


def substitute_kernels(graph: Graph, method: str) -> None:
    """Retarget ``torch.nn.functional`` calls on CPU floats to ``voxwin_torch.functional``."""
    for node in graph.nodes:
        name, result = nodes.get_op_name(node), nodes.get_example_value(node)
        first = result[0] if isinstance(result, tuple) and result else result
        if (
            hasattr(functional, name)
            and node.target is getattr(torch.nn.functional, name, None)
            and isinstance(first, torch.Tensor)
            and first.is_cpu
            and first.is_floating_point()
            and not (first is result and probes.get_node_fallback_reason(node))
        ):
            node.target = getattr(functional, name)
            if name.startswith("conv"):
                node.update_kwarg("method", method)
