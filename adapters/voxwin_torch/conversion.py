"""Converts a model to voxwin's layers and back, in place.

Only a layer's class changes. Its parameters, buffers, hooks and identity stay as they are.
"""

import functools
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.utils import parametrize

from voxwin import shapes
from voxwin.ops import METHODS
from voxwin_torch import arguments, layers, private

_VOXWIN_CLASSES: dict[type, type[layers.Layer]] = {
    getattr(nn, name): layer
    for name, layer in vars(layers).items()
    if isinstance(layer, type) and issubclass(layer, layers.Layer) and hasattr(nn, name)
}
_NATIVE_CLASSES: dict[type, type] = {
    voxwin_class: native_class for native_class, voxwin_class in _VOXWIN_CLASSES.items()
}

_NOT_CONVERTED = "convert has not been called on it"
_NO_KERNEL = "voxwin has no kernel for its mode"


class Report(NamedTuple):
    """A model's layers of the types that voxwin supports, by their ``named_modules`` names."""

    converted: list[str]
    left: dict[str, str]
    """The reason for each layer that still runs on native ops."""

    def __str__(self) -> str:
        lines = [f"{len(self.converted)} converted, {len(self.left)} left"]
        lines += [f"  {name or '(the model)'}: {reason}" for name, reason in self.left.items()]
        if set(self.left.values()) - {_NOT_CONVERTED, _NO_KERNEL} or not any(self):
            lines.append("voxwin_torch.enable() reaches what convert cannot, and functional calls")
        return "\n".join(lines)


def convert[Model: nn.Module](model: Model, *, method: str | None = None) -> Model:
    """Run the model's native layers on voxwin's kernels. Changes ``model`` and returns it.

    ``method``, ``"auto"`` or ``"direct"``, is set on every voxwin convolution if given.
    """
    if method is not None:
        shapes.check_choice("method", method, METHODS)
    for _, module in _list_modules(model):
        if _is_candidate(module) and not _get_skip_reason(module):
            _change_class(module, _get_converted_class(_get_class(module)))
            vars(module)["_adopted"] = True
        if method is not None and isinstance(module, layers._Convolution):
            module.method = method
    return model


def revert[Model: nn.Module](model: Model) -> Model:
    """Undo :func:`convert`. A layer that uses an extension has no native form, and is kept."""
    for _, module in _list_modules(model):
        if (
            isinstance(module, layers.Layer)
            and _get_class(module) in _NATIVE_CLASSES
            and module.is_native()
        ):
            vars(module).pop("_adopted", None)
            if isinstance(module, layers._Convolution):
                vars(module).pop("method", None)
            _change_class(module, _NATIVE_CLASSES[_get_class(module)])
    return model


def report(model: nn.Module | torch.export.ExportedProgram) -> Report:
    """Which layers run on voxwin, and why the others do not."""
    result = Report([], {})
    is_program = isinstance(model, torch.export.ExportedProgram)
    for name, module in _list_modules(model.graph_module if is_program else model):
        if isinstance(module, layers.Layer):
            result.converted.append(name)
        elif _is_candidate(module):
            result.left[name] = _get_skip_reason(module) or _NOT_CONVERTED
        elif _is_captured(module):
            ancestors = [
                outer for outer in result.left if not outer or name.startswith(f"{outer}.")
            ]
            if not ancestors:
                result.left[name] = "it is an exported or scripted graph, which has no layers"
    return result


def _list_modules(model: Any) -> list[tuple[str, nn.Module]]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    return list(model.named_modules())


def _is_candidate(module: nn.Module) -> bool:
    return isinstance(module, tuple(_VOXWIN_CLASSES)) and not isinstance(module, layers.Layer)


def _is_captured(module: nn.Module) -> bool:
    graph = vars(module).get("_graph", vars(module).get("graph"))
    if isinstance(graph, torch.fx.Graph):
        return any([getattr(node.target, "namespace", "") == "aten" for node in graph.nodes])
    return any([cls.__name__ == "ScriptModule" for cls in type(module).__mro__])


def _find_native_base(cls: type) -> type:
    return next(base for base in cls.__mro__ if base in _VOXWIN_CLASSES)


@functools.cache
def _get_converted_class(cls: type) -> type:
    """The voxwin class for ``cls``. In a subclass's MRO, voxwin's precedes the native base."""
    if cls in _VOXWIN_CLASSES:
        return _VOXWIN_CLASSES[cls]
    members = {"__module__": cls.__module__, "__doc__": cls.__doc__, "__reduce_ex__": _reduce_layer}
    generated = type(cls)(cls.__name__, (cls, _VOXWIN_CLASSES[_find_native_base(cls)]), members)
    _NATIVE_CLASSES[generated] = cls
    return generated


def _reduce_layer(layer: nn.Module, protocol: int) -> Any:
    """A generated class is not importable by name, so its pickle refers to the original class."""
    if type(layer) not in _NATIVE_CLASSES:  # a parametrized layer, which cannot be pickled
        return object.__reduce_ex__(layer, protocol)
    return new_converted, (_NATIVE_CLASSES[type(layer)],), layer.__getstate__()


def new_converted(cls: type) -> Any:
    """Pickles name this function, so its path must not change."""
    return object.__new__(_get_converted_class(cls))


def _get_skip_reason(module: nn.Module) -> str | None:
    """The reason why an instance of a native layer class cannot be converted, or None."""
    if isinstance(module, nn.modules.lazy.LazyModuleMixin):
        return "it is lazy; convert again after its first call"
    cls, native_class = _get_class(module), _find_native_base(type(module))
    voxwin_class = _VOXWIN_CLASSES[native_class]
    for name in private.FORWARD_METHODS:
        if name in vars(module):
            return f"its {name} was replaced"
    for name in (*private.FORWARD_METHODS, "__call__", "__reduce__", "__reduce_ex__"):
        if getattr(cls, name, None) != getattr(native_class, name, None):
            return f"its class {cls.__qualname__} overrides {name}"
    for name in (
        *voxwin_class._extensions,
        "is_native",
        *[n for n in dir(voxwin_class) if n.startswith("_")],
    ):
        if hasattr(module, name) and not hasattr(native_class, name) and not name.endswith("__"):
            return f"its own attribute {name!r} would be read as an option"
    if native_class is nn.Upsample and module.mode not in arguments.RESAMPLING_MODES:
        return _NO_KERNEL
    # With a padding_mode, the native layer keeps using the padding set by its constructor.
    padded = issubclass(voxwin_class, layers._Convolution) and module.padding_mode != "zeros"
    if padded and list(getattr(module, private.PAD_WIDTHS)) != layers.get_pad_widths(module):
        return "its padding was changed after it was built"
    return None


def _get_class(module: nn.Module) -> type:
    return parametrize.type_before_parametrizations(module)


def _change_class(module: nn.Module, target: type) -> None:
    if parametrize.is_parametrized(module):
        # Parametrizations live on a generated subclass, which deep copies of the layer share.
        generated = type(module)
        target = type(generated.__name__, (target,), dict(vars(generated)))
    module.__class__ = target
