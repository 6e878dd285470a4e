"""The classes that ``convert`` assigns to functional and Sequential models.

Per-layer inference would lose the fusions that TensorFlow's optimizer applies to native ops, so an
inference trace fuses the layers in their current state. Weight files identify a model by its class
name.
"""

from typing import Any

import keras
import tensorflow as tf

from voxwin_tf import arguments, private
from voxwin_tf.program import Program


class _FusedInGraphs(keras.Layer):
    @private.mark_graph_call
    @arguments.disable_autograph
    def call(self, inputs: Any, training: Any = None, mask: Any = None, **kwargs: Any) -> Any:
        graph = (
            None
            if training or kwargs or tf.executing_eagerly()
            else private.get_functional_model(self)
        )
        outputs = (
            Program(graph, training, converted=True).run_inference(inputs, mask) if graph else None
        )
        return super().call(inputs, training, mask, **kwargs) if outputs is None else outputs


@keras.saving.register_keras_serializable("voxwin")
class Functional(_FusedInGraphs, private.Functional):
    """A converted functional model."""


@keras.saving.register_keras_serializable("voxwin")
class Sequential(_FusedInGraphs, keras.Sequential):
    """A converted Sequential model."""
