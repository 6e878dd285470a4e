"""Partitions Dynamo's graph into fused subgraphs and fallback nodes that run in PyTorch.

A subgraph runs at the position of its last node. A pure node that does not depend on it is hoisted
above it, and any other node ends it. So the only mutations during a subgraph are its own, on
tensors that it created and that have not escaped.

The results of all hoisted nodes are live at once, so their total size is bounded.
"""

from typing import NamedTuple

from torch import SymInt
from torch.fx import Graph, Node

from voxwin_torch.compiler import converters, nodes, probes
from voxwin_torch.compiler.converters import Translation

_NO_FUSIBLE_NEIGHBOR = "it has no adjacent op to fuse with"

# Hoisting limit: a fraction of the subgraph's largest tensor, with a minimum for static sizes.
HOISTED_FRACTION, MIN_HOISTED_BYTES = 1 / 4, 4 * 2**20

Members = dict[Node, Translation]


class FallbackNode(NamedTuple):
    """A node that runs in PyTorch, with its fallback reason."""

    node: Node
    reason: str


def partition_graph(graph: Graph, method: str) -> list[Members | FallbackNode]:
    """The partitions and fallback nodes of ``graph``, in execution order."""
    decisions = {node: probes.translate_node(node, method) for node in graph.nodes}
    fusible = {node: entry for node, entry in decisions.items() if isinstance(entry, Translation)}
    ancestors = _find_windowed_ancestors(fusible)
    is_static = not any([isinstance(nodes.get_example_value(node), SymInt) for node in graph.nodes])
    parts: list[Members | FallbackNode] = []
    members: Members = {}
    hoisted_bytes = largest_bytes = 0.0

    def flush_members() -> None:
        nonlocal hoisted_bytes, largest_bytes
        hoisted_bytes = largest_bytes = 0
        if any(map(converters.is_windowed, members)):
            parts.append(members.copy())
        else:
            parts.extend([FallbackNode(node, _NO_FUSIBLE_NEIGHBOR) for node in members])
        members.clear()

    for node, decision in decisions.items():
        uses_members = any(operand in members for operand in node.all_input_nodes)
        if isinstance(decision, Translation):
            if converters.is_alias(node) and converters.get_first_operand(node) not in members:
                decision = "its result aliases a tensor outside the partition"
            elif uses_members or node in ancestors:
                members[node] = decision
                largest_bytes = max(largest_bytes, nodes.count_new_bytes(node))
                continue
            else:
                decision = _NO_FUSIBLE_NEIGHBOR
        hoisted_bytes += nodes.count_new_bytes(node) if members else 0
        max_bytes = max(HOISTED_FRACTION * largest_bytes, MIN_HOISTED_BYTES * is_static)
        if uses_members or not nodes.is_pure(node) or hoisted_bytes > max_bytes:
            flush_members()
        parts.append(FallbackNode(node, decision))
    return parts


def _find_windowed_ancestors(fusible: Members) -> set[Node]:
    """The windowed nodes, and the nodes on a fusible data path to one."""
    ancestors: set[Node] = set()
    for node in reversed(fusible):
        if converters.is_windowed(node):
            ancestors |= {node, converters.get_first_operand(node)}
        elif node in ancestors:
            ancestors.update(node.all_input_nodes)
    return ancestors
