"""Every use of a private TensorFlow or Keras name, so that an upgrade has one file to check."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast

import keras
import tensorflow as tf
from keras.src.backend.common import global_state
from keras.src.models import functional as functional_models
from tensorflow.python.eager import record
from tensorflow.python.framework import tensor_util

BaseDepthwiseConv: Any = keras.layers.DepthwiseConv2D.__base__
BasePooling: Any = keras.layers.MaxPooling2D.__base__
Functional: Any = functional_models.Functional


def _return_default_on_error[F: Callable[..., Any]](default: Any) -> Callable[[F], F]:
    """Return ``default`` if this TensorFlow version changed a non-essential private name."""

    def decorate(function: F) -> F:
        @functools.wraps(function)
        def wrapper(*args: Any) -> Any:
            try:
                return function(*args)
            except ImportError, AttributeError, TypeError:
                return default

        return cast(F, wrapper)

    return decorate


@_return_default_on_error(False)
def is_compiling() -> bool:
    """Whether XLA will compile the graph being traced."""
    from tensorflow.python.ops.control_flow_util import GraphOrParentsInXlaContext

    return GraphOrParentsInXlaContext(tf.compat.v1.get_default_graph())


@_return_default_on_error(False)
def is_saving() -> bool:
    """Whether the graph being traced is for a SavedModel."""
    from tensorflow.python.saved_model.save_context import in_save_context

    return in_save_context()


@_return_default_on_error(None)
def get_eager_device_type() -> str | None:
    """Return the eager device type that a ``tf.device`` scope or a strategy requests."""
    from tensorflow.python.eager.context import context

    return context().device_spec.device_type


@_return_default_on_error(True)
def is_watched(tensor: tf.Tensor) -> bool:
    """Whether a tape or a forward accumulator watches ``tensor``."""
    from tensorflow.python.ops.gradients_util import PossibleTapeGradientTypes

    return bool(PossibleTapeGradientTypes([tensor]))


@_return_default_on_error(True)
def is_debugging() -> bool:
    """Whether a debugger such as ``enable_check_numerics`` inspects the result of each op."""
    from tensorflow.python.eager.context import context

    return bool(context().op_callbacks)


@_return_default_on_error(None)
def register_trace_hook(callback: Callable[[tf.Graph], None]) -> None:
    """Call ``callback`` with the graph of each subsequently traced function."""
    from tensorflow.python.eager.polymorphic_function.transform import FUNC_GRAPH_TRANSFORMS

    FUNC_GRAPH_TRANSFORMS.append(callback)


@_return_default_on_error(())
def get_called_functions(graph: tf.Graph) -> list[str]:
    """Return the names of the functions that ``graph`` calls, at any depth."""
    return list(graph._functions)


@_return_default_on_error(None)
def attach_functions(graph: tf.Graph, functions: Sequence[Any]) -> None:
    """Reference ``functions`` from ``graph`` without calling them, so they serialize with it."""
    for function in functions:
        function.add_to_graph(graph)
    graph.outputs[0].op._set_func_list_attr("_voxwin", [f.name for f in functions])


@_return_default_on_error(None)
def skip_conversions(callback: Any) -> None:
    """Disable result conversion in the ``tf.py_function`` just created from ``callback``."""
    from tensorflow.python.eager.context import eager_mode

    def call(device: str | None, args: Sequence[tf.Tensor]) -> Any:
        with eager_mode():
            return callback(*args)

    callback.ag_dnc_wrapper__._call = call


def vectorize_as_loop(
    operation: tf.Operation, slice_fn: Callable[..., Sequence[tf.Tensor]]
) -> None:
    """Make ``tf.vectorized_map`` and Jacobians call ``slice_fn`` on each slice of the inputs."""

    def convert_op(pfor_input: Any) -> list[Any]:
        from tensorflow.python.ops.parallel_for.pfor import wrap

        @tf.autograph.experimental.do_not_convert
        def run_slice(slices: Sequence[tf.Tensor]) -> list[tf.Tensor]:
            remaining = iter(slices)
            return list(
                slice_fn(*[next(remaining) if x.is_stacked else x.t for x in pfor_input.inputs])
            )

        stacked = [x.t for x in pfor_input.inputs if x.is_stacked]
        dtypes = [output.dtype for output in pfor_input.outputs]
        return [wrap(y, True) for y in tf.map_fn(run_slice, stacked, fn_output_signature=dtypes)]

    operation.pfor_converter = convert_op


def get_static_sizes(shape: tf.Tensor) -> tf.TensorShape:
    """Return the statically known sizes in the tensor ``shape``."""
    return tensor_util.constant_value_as_shape(shape)


def flatten_layers(model: keras.Layer, recursive: bool = True) -> list[keras.Layer]:
    """Return ``model`` followed by its sublayers."""
    return model._flatten_layers(recursive=recursive)


def has_input_mask(layer: keras.Layer) -> bool:
    """Whether a functional model passes a mask to a layer that takes one."""
    calls = layer._inbound_nodes if layer._call_has_mask_arg else []
    return any(node.arguments.kwargs.get("mask") is not None for node in calls) or any(
        get_mask(x) is not None for node in calls for x in node.input_tensors
    )


def get_mask(x: Any) -> Any:
    return getattr(x, "_keras_mask", None)


def get_functional_model(model: Any) -> Any:
    """Return the functional model that is equivalent to ``model``, or ``None``."""
    call = None if "call" in getattr(model, "__dict__", ()) else getattr(type(model), "call", None)
    if call not in _graph_calls:
        return None
    return model._functional if isinstance(model, keras.Sequential) else model


def mark_graph_call[F: Callable[..., Any]](call: F) -> F:
    """Mark a model's ``call`` as equivalent to running its layer graph."""
    _graph_calls.add(call)
    return call


_graph_calls = {keras.Sequential.call, Functional.call}


def iterate_nodes(model: keras.Model) -> Iterator[tuple[Any, Any, list[Any]]]:
    """Yield (operation, (args, kwargs), flat outputs) for each node, in execution order."""
    for _, level in sorted(model._nodes_by_depth.items(), reverse=True):
        for node in level:
            if node.operation and not node.is_input:
                yield node.operation, (node.arguments.args, node.arguments.kwargs), node.outputs


def resolve_call_kwargs(operation: Any, kwargs: dict[str, Any], training: Any) -> dict[str, Any]:
    """Return the keywords that a model called with ``training`` passes to ``operation``."""
    if training is None or not isinstance(operation, keras.Layer):
        return kwargs
    if not hasattr(functional_models, "operation_fn"):
        return {"training": training} | kwargs

    # Older Keras versions override the layer's `training` argument with the model's.
    def capture_keywords(**keywords: Any) -> dict[str, Any]:
        return keywords

    vars(capture_keywords)["_call_context_args"] = {"training"}
    return functional_models.operation_fn(capture_keywords, training=training)(**kwargs)


def standardize_inputs(model: keras.Model, inputs: Any) -> list[Any]:
    return model._standardize_inputs(inputs)


def pack_outputs(model: keras.Model, outputs: list[Any]) -> Any:
    packed = keras.tree.pack_sequence_as(model._outputs_struct, outputs)
    return functional_models.unpack_singleton(packed)


def is_keras_op(operation: Any) -> bool:
    """Whether ``operation`` comes from the NumPy functions of ``keras.ops``."""
    return type(operation).__module__ == "keras.src.ops.numpy"


def clone_without_activation(layer: keras.Layer) -> keras.Layer:
    """Return a linear shallow copy that shares the variables, which ``copy`` would duplicate."""
    clone = object.__new__(type(layer))
    vars(clone).update(vars(layer), activation=keras.activations.linear)
    return clone


@contextlib.contextmanager
def disable_autocast() -> Iterator[None]:
    """Read variables in their own dtypes, regardless of the running model's dtype policy."""
    scope = global_state.get_global_attribute("autocast_scope")
    global_state.set_global_attribute("autocast_scope", None)
    try:
        yield
    finally:
        global_state.set_global_attribute("autocast_scope", scope)


is_recording = record.could_possibly_record
stop_recording = record.stop_recording


def record_gradient(
    outputs: list[tf.Tensor], inputs: list[tf.Tensor], backward: Callable[..., list[Any]]
) -> list[tf.Tensor]:
    """Return ``outputs``, with ``backward`` as their gradient with respect to ``inputs``."""
    if not tf.executing_eagerly():
        # A forward accumulator would record custom_gradient's internal ops and get zero tangents.
        with stop_recording():
            outputs = list(tf.custom_gradient(lambda *_: (outputs, backward))(*inputs))
    record.record_operation("voxwin", outputs, inputs, backward)
    return outputs
