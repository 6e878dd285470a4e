"""A fused subgraph, which is planned once for each set of input shapes."""

import contextlib
import copy
import functools
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node, map_arg
from torch.overrides import has_torch_function

from voxwin import primitives
from voxwin.graph import Network, Schedule
from voxwin.graph.buffers import Buffer
from voxwin.plans.layouts import find_dense_layouts
from voxwin_torch import bridge, private, registration, storages
from voxwin_torch.compiler import converters, nodes, unfused
from voxwin_torch.compiler.converters import Operand
from voxwin_torch.compiler.partition import Members

SCHEDULE_CACHE_SIZE = 64


# Attribute with the native strides of a channels-last tensor between subgraphs. Not user-visible.
_NATIVE_STRIDES = "_voxwin_native_strides"


class Plan(NamedTuple):
    schedule: Schedule
    result_strides: list[tuple[int, ...]]  # in the native model


class FusedSubgraph:
    """A callable from the values of the ``inputs`` nodes to a sequence of results.

    ``result_indices`` maps each externally used node to its result. ``fused`` holds the members of
    all subgraphs: a tensor that only they read stays channels-last.
    """

    def __init__(self, members: Members, fused: Collection[Node]) -> None:
        sources = [source for node in members for source in node.all_input_nodes]
        self.inputs = list(dict.fromkeys([node for node in sources if node not in members]))
        roots = _find_alias_roots(members)
        external_users = {
            node: [user for user in node.users if user not in members] for node in members
        }
        results = list(dict.fromkeys([roots[node] for node in members if external_users[node]]))
        self.result_indices = {
            node: results.index(roots[node]) for node in members if external_users[node]
        }
        self._dtypes = [nodes.get_example_value(result).dtype for result in results]
        escaping = {
            roots[n] for n in members if any(user not in fused for user in external_users[n])
        }
        self._is_internal = [result not in escaping for result in results]

        self._graph = Graph()
        copies = {node: self._graph.placeholder(node.name) for node in self.inputs}
        self._names = [_shorten_name(node.name) for node in self.inputs]
        for node in members:
            copies[node] = self._graph.node_copy(node, copies.__getitem__)
        self._graph.output(tuple([copies[result] for result in results]))
        self._alias_roots = {copies[node]: copies[tensor] for node, tensor in roots.items()}
        self._members = {copies[node]: translation for node, translation in members.items()}
        self._results = [copies[result] for result in results]
        self._windowed_count = sum(map(converters.is_windowed, members))
        self._cached_plan = functools.lru_cache(SCHEDULE_CACHE_SIZE)(self._make_plan)

    def __call__(self, *args: Any) -> Sequence[Tensor]:
        plan = self.get_plan(args)
        if isinstance(plan, str):
            return self._unfused_forward(*map(_restore_native_layout, args))
        fields = plan.schedule.outputs, plan.result_strides, self._dtypes, self._is_internal
        results = list(map(_allocate_result, *fields, strict=True))
        inputs = [bridge.as_numpy(arg) for arg in args if isinstance(arg, Tensor)]
        with (
            torch.profiler.record_function("voxwin::fused")
            if private.is_profiling()
            else _NULL_CONTEXT
        ):
            plan.schedule.run(
                inputs, list(map(bridge.as_numpy, results)), bridge.get_thread_settings()
            )
        registration.add_call_count(self._windowed_count)
        return [
            result if is_internal else _restore_native_layout(result)
            for result, is_internal in zip(results, self._is_internal, strict=True)
        ]

    def get_plan(self, args: Sequence[Any]) -> Plan | str:
        """The cached plan for ``args``, or else the fallback reason."""
        tensors = [arg for arg in args if isinstance(arg, Tensor)]
        if has_torch_function(tensors) or not private.are_plain(tensors):
            return "a mode or a tensor subclass intercepts each op"
        records_grad = torch.is_grad_enabled() and any([tensor.requires_grad for tensor in tensors])
        if records_grad or private.is_forward_ad_on():
            return "a gradient is recorded"
        # These settings select a native convolution's backend, and so its result's layout.
        settings = torch.get_num_threads(), private.is_onednn_enabled()
        return self._cached_plan(
            settings, *[_get_metadata(a) if isinstance(a, Tensor) else a for a in args]
        )

    def _make_plan(self, _: Any, *args: Any) -> Plan | str:
        net = Network()
        env: dict[Node, Any] = {}
        try:
            for node, name, arg in zip(self._graph.nodes, self._names, args, strict=False):
                env[node] = arg
                if isinstance(arg, _TensorMetadata):
                    value = net.add_input(arg.shape, bridge.NUMPY_DTYPES[arg.dtype], name)
                    env[node] = Operand(value, arg.strides)
            for node, translation in self._members.items():
                arguments = map_arg(
                    (node.args, node.kwargs), lambda n: env[self._alias_roots.get(n, n)]
                )
                env[self._alias_roots[node]] = translation.add(net, *arguments)
            results = [env[result] for result in self._results]
            schedule = Schedule(net, [result.value for result in results])
        except (TypeError, ValueError) as error:
            return str(error)
        return Plan(schedule, [result.strides for result in results])

    @functools.cached_property
    def _unfused_forward(self) -> Any:
        graph = copy.deepcopy(self._graph)
        unfused.substitute_kernels(graph, next(iter(self._members.values())).method)
        return GraphModule(torch.nn.Module(), graph).forward


class _TensorMetadata(NamedTuple):
    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype


_NULL_CONTEXT = contextlib.nullcontext()


def _get_metadata(tensor: Tensor) -> _TensorMetadata:
    strides = getattr(tensor, _NATIVE_STRIDES, None) or tensor.stride()
    return _TensorMetadata(tensor.shape, strides, tensor.dtype)


def _allocate_result(
    buffer: Buffer, strides: tuple[int, ...], dtype: torch.dtype, is_internal: bool
) -> Tensor:
    """Allocate with ``strides``, or channels-last if ``is_internal`` or they are not writable."""
    if not is_internal and find_dense_layouts(buffer.shape, strides, 1):
        return storages.empty_strided(buffer.shape, strides, dtype)
    result = bridge.allocate_tensor(
        buffer.shape, bridge.get_dim_order(len(buffer.shape), True), dtype
    )
    setattr(result, _NATIVE_STRIDES, strides)
    return result


def _restore_native_layout(arg: Any) -> Any:
    if (strides := getattr(arg, _NATIVE_STRIDES, None)) is None:
        return arg
    result = storages.empty_strided(arg.shape, strides, arg.dtype)
    primitives.copy(bridge.as_numpy(result), bridge.as_numpy(arg), bridge.get_thread_settings())
    return result


def _find_alias_roots(members: Members) -> dict[Node, Node]:
    """Map each node to the node that allocated its tensor, following in-place ops and aliases."""
    roots: dict[Node, Node] = {}
    for node in members:
        is_alias = converters.is_alias(node)
        roots[node] = roots[converters.get_first_operand(node)] if is_alias else node
    return roots


def _shorten_name(name: str) -> str:
    """Dynamo's name for an input, without its module path prefix."""
    return name.removeprefix("l_").rpartition("_parameters_")[2].rstrip("_")
