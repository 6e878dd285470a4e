"""In-place conversion of a Keras model between native layers and voxwin layers."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import keras

from voxwin import shapes
from voxwin.ops import METHODS
from voxwin_tf import arguments, layers, models, private

_VOXWIN_LAYER_CLASSES = {
    getattr(keras.layers, name): voxwin_class
    for name, voxwin_class in vars(layers).items()
    if isinstance(voxwin_class, type)
    and getattr(keras.layers, name, None) in voxwin_class.__bases__
}
_VOXWIN_MODEL_CLASSES = {private.Functional: models.Functional, keras.Sequential: models.Sequential}
_NATIVE_CLASSES = {
    voxwin_class: native_class
    for native_class, voxwin_class in (_VOXWIN_LAYER_CLASSES | _VOXWIN_MODEL_CLASSES).items()
}


class Report(NamedTuple):
    """A model's convolution, pooling, norm and upsampling layers, identified by name path."""

    converted: list[str]
    left: dict[str, str]
    """The fallback reason of each layer that still runs on native ops."""

    def __str__(self) -> str:
        reasons = [f"  {name}: {reason}" for name, reason in self.left.items()]
        return "\n".join([f"{len(self.converted)} converted, {len(self.left)} left", *reasons])


def convert(model: keras.Layer, *, method: str = "auto") -> keras.Layer:
    """Run the convolution, pooling, norm and upsampling layers on voxwin, and return ``model``.

    Only classes change, so weights, names, sharing and the optimizer are preserved. Subclasses of
    the native layers are not converted, and a call falls back to the native op where that is
    faster. ``method="direct"`` disables the fast convolution algorithms.
    """
    shapes.check_choice("method", method, METHODS)
    arguments.check_backend()
    for layer in _prepare_layers(model):
        if type(layer) in _VOXWIN_LAYER_CLASSES:
            object.__setattr__(layer, "__class__", _VOXWIN_LAYER_CLASSES[type(layer)])
            layer.converted = True
        elif type(layer) in _VOXWIN_MODEL_CLASSES:
            object.__setattr__(layer, "__class__", _VOXWIN_MODEL_CLASSES[type(layer)])
        if isinstance(layer, layers.Convolving):
            layer.method = method
    return model


def revert(model: keras.Layer) -> keras.Layer:
    """Undo :func:`convert` and return ``model``. Layers and options that Keras lacks are kept."""
    for layer in _prepare_layers(model):
        has_extensions = isinstance(layer, layers.Pooling) and layer.extensions()
        if type(layer) in _NATIVE_CLASSES and not has_extensions:
            object.__setattr__(layer, "__class__", _NATIVE_CLASSES[type(layer)])
            vars(layer).pop("method", None)
            vars(layer).pop("converted", None)
    return model


def report(model: keras.Layer) -> Report:
    """Return the layers that run on voxwin, and the fallback reason of each other layer."""
    arguments.check_model(model)
    result = Report([], {})
    for path, layer in _walk_layers(model, set()):
        if not isinstance(layer, (layers.OnKernels, *_VOXWIN_LAYER_CLASSES)):
            continue
        reason = layers.get_fallback_reason(layer)
        if not isinstance(layer, layers.OnKernels):
            subclass_reason = f"its class {type(layer).__qualname__} may compute something else"
            reason = (
                (reason or "convert has not been called on it")
                if type(layer) in _VOXWIN_LAYER_CLASSES
                else subclass_reason
            )
        if not reason and private.has_input_mask(layer):
            reason = "its input has a mask"
        if reason:
            result.left[path] = reason
        else:
            result.converted.append(path)
    return result


def _walk_layers(layer: keras.Layer, seen: set[int], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each layer once with its path. Nested paths omit the outermost model's name."""
    is_root = not seen
    seen.add(id(layer))
    yield prefix + layer.name, layer
    for child in private.flatten_layers(layer, recursive=False)[1:]:
        if id(child) not in seen:
            yield from _walk_layers(child, seen, "" if is_root else f"{prefix}{layer.name}/")


def _prepare_layers(model: keras.Layer) -> list[keras.Layer]:
    arguments.check_model(model)
    all_layers = private.flatten_layers(model)
    for layer in all_layers:
        if isinstance(layer, keras.Model):  # discard functions traced with the old classes
            layer.train_function = layer.test_function = layer.predict_function = None
    return all_layers
