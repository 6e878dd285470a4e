"""A Keras model whose layers run in fused partitions."""

import functools
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from voxwin.shapes import Shape
from voxwin_tf import arguments, private
from voxwin_tf.program import Program


def fuse(model: keras.Model) -> FusedModel:
    """Return an inference model that shares the layers and weights of the unmodified ``model``."""
    arguments.check_backend()
    arguments.check_model(model)
    graph = private.get_functional_model(model)
    if graph is None and isinstance(model, keras.Sequential) and not model.built:
        raise ValueError("model is not built: call it once, or start it with keras.Input")
    if graph is None:
        raise TypeError(
            f"fuse needs a functional or Sequential model, but {type(model).__name__} overrides "
            "call(). Build one by calling its layers on a keras.Input, as in "
            "keras.Model(inputs, model.call(inputs)), or use voxwin_tf.convert."
        )
    fused = FusedModel(graph.input, graph.output, name=model.name)
    # The closure stops Keras from tracking `model` as a layer of `fused`.
    object.__setattr__(fused, "_unfused", lambda: model)
    return fused


@keras.saving.register_keras_serializable("voxwin")
class FusedModel(private.Functional):
    """The result of :func:`fuse`. Training and XLA compilation run its layers unfused."""

    # Keras saves the graph of a subclass only if it does not override the constructor.
    @functools.cached_property
    def _program(self) -> Callable[[Any], Program]:
        """A cached function from the value of ``training`` to its program."""
        return functools.cache(functools.partial(Program, self))

    def _unfused(self) -> keras.Model:
        return keras.Model(self.input, self.output, name=self.name)

    @private.mark_graph_call
    @arguments.disable_autograph
    def call(self, inputs: Any, training: Any = None, mask: Any = None, **kwargs: Any) -> Any:
        outputs = (
            None if training or kwargs else self._program(training).run_inference(inputs, mask)
        )
        return super().call(inputs, training, mask, **kwargs) if outputs is None else outputs

    def schedule(self, *input_shapes: Shape) -> str:
        """Describe the fused partitions, fallback reasons and memory use for ``input_shapes``.

        The shapes default to the model's input shapes, with batch size 1.
        """
        shapes = input_shapes or [(x.shape[0] or 1, *x.shape[1:]) for x in self.inputs]
        if len(shapes) != len(self.inputs) or any(None in shape for shape in shapes):
            expected = ", ".join(str(x.shape) for x in self.inputs)
            raise ValueError(f"input_shapes must give every size of {expected}, got {shapes}")
        specs = [
            tf.TensorSpec(shape, x.dtype) for shape, x in zip(shapes, self.inputs, strict=True)
        ]
        for spec, x in zip(specs, self.inputs, strict=True):
            spec.shape.assert_is_compatible_with(x.shape)
        return self._program(False).format_schedule(specs)

    def save(self, *args: Any, **kwargs: Any) -> Any:
        """Save the unfused model."""
        return self._unfused().save(*args, **kwargs)

    def export(self, *args: Any, **kwargs: Any) -> Any:
        """Export the unfused model."""
        return self._unfused().export(*args, **kwargs)
