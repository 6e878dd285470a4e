"""Kernel calls in a graph that contains only native TensorFlow ops.

At trace time it is unknown whether the graph will be run, compiled, frozen or exported, so it calls
a function of native ops. A second function, which calls the kernel and belongs to no graph,
declares the same interface. When TensorFlow prepares to run the graph on this process's CPU, its
optimizer's implementation selector replaces the first function with the second.
"""

import functools
import uuid
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import tensorflow as tf

from voxwin_tf import private

Function = Callable[..., Sequence[tf.Tensor]]
Specs = tuple[tf.TensorSpec, ...]


def add_call(
    name: str,
    key: Hashable | None,
    inputs: Sequence[tf.Tensor],
    outputs: Specs | None,
    native_fn: Function,
    kernel_fn: Function,
    slice_fn: Function,
) -> list[tf.Tensor]:
    """Add one op with no gradient. Calls with equal name, key and signature share functions.

    ``slice_fn`` repeats the whole call, with its gradient, for each slice of a vectorized call.
    """
    specs = tuple([tf.TensorSpec(x.shape, x.dtype) for x in inputs])
    is_shared = key is not None and not private.is_debugging()  # a debugger instruments each trace
    cache_key = name, key, specs, _is_tracing_dataset()
    function = _substitutions_by_key.get(cache_key) if is_shared else None
    if function is None:
        function = Substitution(name, specs, outputs, native_fn, kernel_fn)
        if is_shared:
            _substitutions_by_key[cache_key] = function
    with private.stop_recording():
        results = function(*inputs)
    private.vectorize_as_loop(results[0].op, slice_fn)
    return results


class Substitution:
    """A function that is traced as ``native_fn`` and executed as ``kernel_fn``.

    ``inputs`` and ``outputs`` are its signature. ``outputs=None`` infers them from ``native_fn``.
    """

    def __init__(
        self,
        name: str,
        inputs: Specs,
        outputs: Specs | None,
        native_fn: Function,
        kernel_fn: Function,
    ) -> None:
        # A saved graph keeps the interface name, which must not match any in another process.
        self._name, self._interface = name, f"{name}_{uuid.uuid4().hex}"
        self._inputs, self._outputs = inputs, outputs or ()
        # TensorFlow holds callbacks weakly.
        self._tensor_callback = lambda *tensors: kernel_fn(*tensors)
        self._array_callback = lambda *arrays: [
            y.numpy() for y in kernel_fn(*map(tf.constant, arrays))
        ]
        lowering_error = None
        try:
            self._graph_function = self._trace_function(native_fn)
        except ValueError as error:  # a call with no lowering can run, but cannot be saved
            if outputs is None:
                raise
            lowering_error = str(error)
        self._outputs = outputs or tuple(
            map(tf.TensorSpec.from_tensor, self._graph_function.outputs)
        )
        self._dtypes = [spec.dtype for spec in self._outputs]
        self._kernel_function = (
            self.stateless_function if _is_tracing_dataset() else self._trace_zero_copy()
        )
        if lowering_error is not None:
            self._graph_function = self._kernel_function
            self._graph_function.graph.mark_as_unsaveable(lowering_error)
        self._graph_function.graph.substitution = self  # keeps self alive while any caller exists
        _substitutions_by_name[self._graph_function.name.decode()] = self

    def __call__(self, *inputs: tf.Tensor) -> list[tf.Tensor]:
        return self._graph_function(*inputs)

    def _trace_zero_copy(self) -> Any:
        def body(*inputs: tf.Tensor) -> list[tf.Tensor]:
            outputs = tf.py_function(self._tensor_callback, inputs, self._dtypes)
            if len(tf.config.list_logical_devices()) == 1:  # no device transfer is needed
                private.skip_conversions(self._tensor_callback)
            return outputs

        return self._trace_function(body, "CPU")

    @functools.cached_property
    def stateless_function(self) -> Any:
        """The kernel on copies, since ``tf.data`` cannot checkpoint the zero-copy op."""
        return self._trace_function(
            lambda *x: tf.numpy_function(self._array_callback, x, self._dtypes, stateful=False),
            "CPU",
        )

    def _trace_function(self, function: Function, device: str | None = None) -> Any:
        def body(*inputs: tf.Tensor) -> list[tf.Tensor]:
            outputs = list(function(*inputs))
            for y, spec in zip(outputs, self._outputs, strict=False):
                y.set_shape(spec.shape)
            return outputs

        body.__name__ = self._name
        attributes = {"api_implements": self._interface}
        if device:
            attributes["api_preferred_device"] = device
        with tf.init_scope():
            traced = tf.function(body, autograph=False, experimental_attributes=attributes)
            return traced.get_concrete_function(*self._inputs)


_substitutions_by_key: weakref.WeakValueDictionary[Hashable, Substitution] = (
    weakref.WeakValueDictionary()
)
_substitutions_by_name: weakref.WeakValueDictionary[str, Substitution] = (
    weakref.WeakValueDictionary()
)


def _is_dataset_graph(graph: tf.Graph) -> bool:
    return getattr(graph, "name", "").startswith(("Dataset_", "tf_data_"))


def _is_tracing_dataset() -> bool:
    graph = tf.compat.v1.get_default_graph()
    while graph is not None and not _is_dataset_graph(graph):
        graph = getattr(graph, "outer_graph", None)
    return graph is not None


def _attach_dataset_kernels(graph: tf.Graph) -> None:
    """Attach the kernels, since ``tf.data`` rebuilds a pipeline from referenced functions only."""
    if _is_dataset_graph(graph) and graph.outputs:
        substitutions = [
            _substitutions_by_name.get(name) for name in private.get_called_functions(graph)
        ]
        if kernels := [
            substitution.stateless_function for substitution in substitutions if substitution
        ]:
            private.attach_functions(graph, kernels)


private.register_trace_hook(_attach_dataset_kernels)
