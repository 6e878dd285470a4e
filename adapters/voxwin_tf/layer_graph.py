"""A functional Keras model, flattened to a topologically sorted list of calls."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import keras

from voxwin.shapes import Shape
from voxwin_tf import private


@dataclass(frozen=True, eq=False)
class TensorRef:
    """Static metadata of a tensor between calls. Each use of a nested model creates new ones."""

    shape: Shape
    dtype: str
    has_mask: bool = False


@dataclass(frozen=True, eq=False)
class Call:
    """``operation(*args, **kwargs)``, with a ``TensorRef`` for each tensor argument."""

    name: str
    operation: Any
    args: Sequence[Any]
    kwargs: dict[str, Any]
    outputs: list[TensorRef]

    @functools.cached_property
    def inputs(self) -> list[TensorRef]:
        return [x for x in keras.tree.flatten((self.args, self.kwargs)) if isinstance(x, TensorRef)]

    def run(self, tensors: dict[TensorRef, Any]) -> None:
        args, kwargs = _replace_instances((self.args, self.kwargs), TensorRef, tensors.__getitem__)
        results = keras.tree.flatten(self.operation(*args, **kwargs))
        tensors.update(zip(self.outputs, results, strict=False))


@dataclass(frozen=True)
class Cast:
    """The cast that a nested model applies to an input that lacks its declared dtype."""

    dtype: str

    def __call__(self, x: Any) -> Any:
        return keras.ops.cast(x, self.dtype)


class LayerGraph:
    """The ``calls`` that compute a model's ``outputs`` from its ``inputs``, given ``training``.

    Nested models are inlined. If ``should_split(layer)``, the layer's activation is a separate
    call.
    """

    def __init__(
        self, model: keras.Model, training: Any, should_split: Callable[[Any], bool]
    ) -> None:
        self.calls: list[Call] = []
        self._should_split = should_split
        self.inputs = [_make_ref(x) for x in model.inputs]
        self.outputs = self._inline_model(model, self.inputs, training, "")

    def _inline_model(
        self, model: keras.Model, inputs: list[TensorRef], training: Any, prefix: str
    ) -> list[TensorRef]:
        refs = {id(x): ref for x, ref in zip(model.inputs, inputs, strict=True)}
        for operation, arguments, outputs in private.iterate_nodes(model):
            args, kwargs = _replace_instances(
                arguments, keras.KerasTensor, lambda x: refs.get(id(x))
            )
            kwargs = private.resolve_call_kwargs(operation, kwargs, training)
            call = Call(
                prefix + operation.name, operation, args, kwargs, [*map(_make_ref, outputs)]
            )
            refs.update(zip(map(id, outputs), self._add_call(call), strict=True))
        return [refs[id(x)] for x in model.outputs]

    def _add_call(self, call: Call) -> list[TensorRef]:
        inner = private.get_functional_model(call.operation)
        if inner and _matches_declared_inputs(call, inner):
            pairs = zip(call.inputs, inner.inputs, strict=True)
            inputs = [self._add_cast(ref, x.dtype, call.name) for ref, x in pairs]
            return self._inline_model(inner, inputs, call.kwargs.get("training"), f"{call.name}/")
        if self._should_split(call.operation) and is_plain_inference(call):
            preactivation = [_make_ref(call.outputs[0])]
            linear = private.clone_without_activation(call.operation)
            self.calls.append(Call(call.name, linear, call.args, call.kwargs, preactivation))
            call = Call(
                f"{call.name}/activation",
                call.operation.activation,
                preactivation,
                {},
                call.outputs,
            )
        self.calls.append(call)
        return call.outputs

    def _add_cast(self, ref: TensorRef, dtype: str, name: str) -> TensorRef:
        if ref.dtype == dtype:
            return ref
        self.calls.append(
            Call(f"{name}/cast", Cast(dtype), [ref], {}, [TensorRef(ref.shape, dtype)])
        )
        return self.calls[-1].outputs[0]


def is_plain_inference(call: Call) -> bool:
    """Whether ``call`` is an inference call with no mask, regularizer or enabled keyword."""
    keyword_values = [value for value in keras.tree.flatten(call.kwargs) if value is not None]
    regularizer = getattr(call.operation, "activity_regularizer", None)
    has_mask = any(ref.has_mask for ref in call.inputs)
    return not has_mask and not regularizer and all(value is False for value in keyword_values)


def _matches_declared_inputs(call: Call, inner: keras.Model) -> bool:
    if len(call.args) != 1 or not is_plain_inference(call) or len(call.inputs) != len(inner.inputs):
        return False
    actual, declared = (keras.tree.flatten_with_path(x) for x in (call.args[0], inner.input))
    has_same_keys = [path for path, _ in actual] == [path for path, _ in declared] or len(
        actual
    ) == 1
    pairs = zip(call.inputs, inner.inputs, strict=True)
    return has_same_keys and all(len(ref.shape) == len(x.shape) for ref, x in pairs)


def _make_ref(x: Any) -> TensorRef:
    return TensorRef(tuple(x.shape), x.dtype, private.get_mask(x) is not None)


def _replace_instances(structure: Any, cls: type, replace: Callable[[Any], Any]) -> Any:
    return keras.tree.map_structure(lambda x: replace(x) if isinstance(x, cls) else x, structure)
