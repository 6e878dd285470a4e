"""A partition: adjacent layers that run as one schedule, in one call from TensorFlow."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from voxwin import graph, ops, shapes
from voxwin.runtime.memory import view_channels_first
from voxwin_tf import bridge, placement, private, substitution
from voxwin_tf.arguments import get_numpy_dtype
from voxwin_tf.layer_graph import Call, TensorRef
from voxwin_tf.translation import Translation, View, get_weights

# The assumed value of an unknown size when choosing between the kernels and native ops.
_ASSUMED_AXIS_SIZE = 512


class Plan(NamedTuple):
    """A schedule, and for each of its weights, an index into the partition's weights and a view."""

    schedule: graph.Schedule
    weights: list[tuple[int, View]]
    convolutions: list[graph.Value]


class Partition:
    """Runs ``calls``, and outputs those of their results that are in ``live_refs``.

    The operands are the calls' input tensors followed by their weights, so weights are read again
    on every call. In a ``converted`` model, the calls are fused only where that is faster.
    """

    def __init__(
        self, calls: Sequence[Call], live_refs: set[TensorRef], channels_last: bool, converted: bool
    ) -> None:
        produced = [ref for call in calls for ref in call.outputs]
        consumed = dict.fromkeys([ref for call in calls for ref in call.inputs])
        self.calls, self._channels_last, self._converted = calls, channels_last, converted
        self.inputs = [ref for ref in consumed if ref not in produced]
        self.outputs = [ref for ref in produced if ref in live_refs]
        weights = {id(weight): weight for call in calls for weight in get_weights(call.operation)}
        self._weights = [*weights.values()]
        self._weight_indices = {key: i for i, key in enumerate(weights)}
        self._get_cached_plan = functools.lru_cache(maxsize=32)(self._make_plan)

    def run(self, tensors: dict[TensorRef, Any]) -> None:
        data = [tensors[ref] for ref in self.inputs]
        preference = self._choose_preference(data)
        if preference == placement.KERNELS:
            run = self._run_fused if tf.executing_eagerly() else self._trace_call
            with private.disable_autocast():
                weights = [tf.convert_to_tensor(weight.value) for weight in self._weights]
            results = run(*data, *weights)
            tensors.update(zip(self.outputs, results, strict=True))
        else:
            with placement.set_preference(preference):
                for call in self.calls:
                    call.run(tensors)

    def get_plan(self, data: Sequence[tf.Tensor]) -> Plan | str:
        """Return the plan for the shapes and dtypes of ``data``, or the reason if there is none."""
        return self._get_cached_plan(*[(tuple(x.shape), get_numpy_dtype(x)) for x in data])

    @private.disable_autocast()
    def _make_plan(self, *data: tuple[shapes.Shape, np.dtype[Any]]) -> Plan | str:
        metadata = [
            view_channels_first(ops.make_meta_array(*spec), self._channels_last) for spec in data
        ]
        inputs = dict(zip(self.inputs, metadata, strict=True))
        try:
            translation = Translation(inputs, self.calls, self._channels_last)
        except (ValueError, TypeError) as error:  # unfused layers succeed or raise a better error
            return str(error)
        schedule = graph.Schedule(
            translation.network, [translation.values[ref] for ref in self.outputs]
        )
        weights = [(self._weight_indices[id(weight)], view) for weight, view in translation.weights]
        convolutions = [
            y for y in translation.network.values if isinstance(y.params, ops.Convolution)
        ]
        return Plan(schedule, weights, convolutions)

    def _choose_preference(self, data: Sequence[Any]) -> int:
        if not all(map(_is_fusable_tensor, data)):
            return placement.FASTER
        if not self._converted:
            return placement.KERNELS
        assumed_shapes = [
            (x.shape[0] or 1, *[n or _ASSUMED_AXIS_SIZE for n in x.shape[1:]]) for x in data
        ]
        plan = self._get_cached_plan(*zip(assumed_shapes, map(get_numpy_dtype, data), strict=True))
        if isinstance(plan, str):
            return placement.FASTER
        return placement.choose_partition_preference(plan.convolutions)

    def _run_fused(self, *operands: tf.Tensor) -> list[tf.Tensor]:
        arrays, input_count = [*map(bridge.view_as_numpy, operands)], len(self.inputs)
        # Plan an empty batch as batch size 1, to infer the output shapes.
        is_empty = not any([len(x) for x in arrays[:input_count]])
        plan = self._get_cached_plan(
            *[((len(x) + is_empty, *x.shape[1:]), x.dtype) for x in arrays[:input_count]]
        )
        if isinstance(plan, str):
            return self._run_unfused(*operands)
        output_specs = [
            (
                shapes.join_shape(
                    y.shape[0] - is_empty, y.shape[1], y.shape[2:], self._channels_last
                ),
                y.dtype,
            )
            for y in plan.schedule.outputs
        ]
        if is_empty:
            return [tf.zeros(*spec) for spec in output_specs]
        inputs = [view_channels_first(x, self._channels_last) for x in arrays[:input_count]]
        inputs += [view(arrays[input_count + index]) for index, view in plan.weights]
        results = [bridge.allocate_output(*spec) for spec in output_specs]
        outputs = [view_channels_first(array, self._channels_last) for _, array in results]
        plan.schedule.run(inputs, outputs, bridge.get_thread_settings())
        return [finalize() for finalize, _ in results]

    def _run_native(self, *operands: tf.Tensor) -> list[tf.Tensor]:
        with placement.set_preference(placement.NATIVE):
            return self._run_unfused(*operands)

    @private.disable_autocast()
    def _run_unfused(self, *operands: tf.Tensor) -> list[tf.Tensor]:
        tensors = dict(zip(self.inputs, operands, strict=False))
        state = list(zip(self._weights, operands[len(self.inputs) :], strict=True))
        with keras.StatelessScope(state):
            for call in self.calls:
                call.run(tensors)
        return [tensors[ref] for ref in self.outputs]

    def _trace_call(self, *inputs: tf.Tensor) -> list[tf.Tensor]:
        # The gradient of a cond or loop can capture only tensors of its own forward graph.
        operands = [tf.identity(x) for x in inputs]
        functions = self._run_native, self._run_fused, self._trace_call
        outputs = substitution.add_call("voxwin_fused", self, operands, None, *functions)

        def backward(*grads: Any) -> list[tf.Tensor | None]:
            """For a graph differentiated after tracing. Recomputes the unsaved intermediates."""
            pairs = zip(self._run_unfused(*operands), grads, strict=True)
            ys, dys = zip(*[pair for pair in pairs if pair[1] is not None], strict=True)
            return tf.gradients(list(ys), operands, list(dys))

        return private.record_gradient(outputs, operands, backward)


def _is_fusable_tensor(x: Any) -> bool:
    return isinstance(x, tf.Tensor) and x.shape.rank is not None and private.get_mask(x) is None
