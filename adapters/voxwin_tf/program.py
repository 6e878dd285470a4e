"""A functional model, split into fused partitions and the unfused calls between them."""

from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from voxwin_tf import activations, layers, placement, private, translation
from voxwin_tf.layer_graph import Call, LayerGraph, TensorRef
from voxwin_tf.partition import Partition


class Program:
    """A model's fused partitions, and the calls between them that run in TensorFlow.

    ``training`` is the model's call argument: None or False. With ``converted``, only converted
    convolutions are fused, and only where that is faster.
    """

    def __init__(self, model: keras.Model, training: Any, converted: bool = False) -> None:
        self._model, self._converted = model, converted
        self._graph = graph = LayerGraph(model, training, translation.has_builtin_activation)
        convolutions = [c.operation for c in graph.calls if translation.is_convolution(c.operation)]
        channels_last = not convolutions or convolutions[0].data_format == "channels_last"
        training_reason = _find_training_propagation(graph.calls)
        reasons = {
            call: training_reason or self._get_fallback_reason(call, channels_last)
            for call in graph.calls
        }
        self._fallback_reasons = {call: reason for call, reason in reasons.items() if reason}
        self._steps: list[Call | Partition] = []
        for calls in _group_into_stages(graph.calls, set(self._fallback_reasons)):
            if calls[0] not in self._fallback_reasons and any(
                translation.is_convolution(c.operation) for c in calls
            ):
                other_calls = set(graph.calls) - set(calls)
                live_refs = {ref for call in other_calls for ref in call.inputs} | set(
                    graph.outputs
                )
                self._steps.append(Partition(calls, live_refs, channels_last, converted))
            else:
                self._fallback_reasons = (
                    dict.fromkeys(calls, "it is not adjacent to a convolution")
                    | self._fallback_reasons
                )
                self._steps += calls
        # In eager mode, tensors must be freed explicitly after their last use.
        last_uses = {ref: step for step in self._steps for ref in step.inputs}
        self._freed_after: dict[Call | Partition, list[TensorRef]] = {
            step: [] for step in self._steps
        }
        for ref in last_uses.keys() - set(graph.outputs):
            self._freed_after[last_uses[ref]].append(ref)

    def run_inference(self, inputs: Any, mask: Any) -> Any:
        """Return the result of the model's ``call``, or ``None`` if it must run unfused."""
        if any(item is not None for item in keras.tree.flatten(mask)) or private.is_recording():
            return None
        if not any(isinstance(step, Partition) for step in self._steps):
            return None
        tensors = private.standardize_inputs(self._model, inputs)
        if placement.needs_native_ops([x for x in tensors if isinstance(x, tf.Tensor)]):
            return None
        return private.pack_outputs(self._model, self._run_steps(tensors))

    def _run_steps(
        self, inputs: Sequence[Any], on_step: Callable[..., None] | None = None
    ) -> list[Any]:
        """Return the outputs. ``on_step`` is called with each step and its inputs."""
        tensors = dict(zip(self._graph.inputs, inputs, strict=True))
        for step in self._steps:
            if on_step:
                on_step(step, [tensors[ref] for ref in step.inputs])
            step.run(tensors)
            for ref in self._freed_after[step]:
                del tensors[ref]
        return [tensors[ref] for ref in self._graph.outputs]

    def format_schedule(self, specs: Sequence[tf.TensorSpec]) -> str:
        lines: dict[Call | Partition, str] = {}

        def format_step(step: Call | Partition, data: Sequence[tf.Tensor]) -> None:
            if isinstance(step, Call):
                lines[step] = f"in TensorFlow: {step.name}, since {self._fallback_reasons[step]}"
                return
            call_range = f"{step.calls[0].name} to {step.calls[-1].name}"
            if not all(x.shape.is_fully_defined() for x in data):
                lines[step] = f"fused: {call_range}, planned when its sizes are known"
            elif isinstance(plan := step.get_plan(data), str):
                lines[step] = f"in TensorFlow: {call_range}, since {plan}"
            else:
                lines[step] = f"fused: {call_range}, {plan.schedule}"

        tf.function(
            lambda *x: self._run_steps(x, format_step), autograph=False
        ).get_concrete_function(*specs)
        return "\n".join(lines.values())

    def _get_fallback_reason(self, call: Call, channels_last: bool) -> str | None:
        activation = activations.match_activation(call.operation)
        if activation and activation.name == "sigmoid" and call.outputs[0] in self._graph.outputs:
            return "a loss may need the logits of an output sigmoid"
        is_native = not isinstance(call.operation, layers.OnKernels)
        if self._converted and is_native and translation.is_convolution(call.operation):
            return "it is not converted"
        return translation.get_fallback_reason(call, channels_last)


def _find_training_propagation(calls: Sequence[Call]) -> str | None:
    """Return a fallback reason if ``training=True`` may propagate, which forbids reordering.

    Keras passes one layer's ``training=True`` on to the layers that it calls later.
    """
    training_call = None
    for call in calls:
        if training_call and translation.is_training_dependent(call.operation):
            return f"{call.name} may inherit training=True from {training_call.name}"
        if call.kwargs.get("training") is True:
            training_call = call
    return None


def _group_into_stages(calls: Sequence[Call], unfused: set[Call]) -> list[list[Call]]:
    """Group calls into the fewest stages: even ones are all fused, odd ones all unfused."""
    producer_stages: dict[TensorRef, int] = {}
    stages: dict[int, list[Call]] = {}
    for call in calls:
        stage = max([producer_stages.get(ref, 0) for ref in call.inputs], default=0)
        stage += stage % 2 != (call in unfused)
        stages.setdefault(stage, []).append(call)
        producer_stages |= dict.fromkeys(call.outputs, stage)
    return [stages[stage] for stage in sorted(stages)]
