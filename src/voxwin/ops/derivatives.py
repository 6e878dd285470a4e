"""Derivative rules shared by the ops in ``TABLE``. Each applies other ops by name."""

from collections.abc import Sequence
from typing import Any

from voxwin.ops.op_def import Backend, Derivative
from voxwin.ops.params import Convolution

Tensors = Sequence[Any]


def make_linear_derivative(name: str, transpose: str, indexed: bool = False) -> Derivative:
    """The derivative of an op that is linear in operand 0. Operand 1, if any, is indices."""
    return Derivative(
        (1,) * indexed,
        lambda b, p, saved, grads, _: (b.apply(transpose, grads[0], *saved), *[None] * indexed),
        lambda b, p, saved, tangents: (b.apply(name, tangents[0], *saved),),
    )


# A window's gradient goes to its selected index, which is recomputed if it was not saved.
SELECT_WITH_INDICES = Derivative(
    (2,),
    lambda b, p, saved, grads, _: (b.apply("scatter", grads[0], *saved),),
    lambda b, p, saved, tangents: (b.apply("gather", tangents[0], *saved), None),
)
SELECT = Derivative(
    (0,),
    lambda b, p, saved, grads, _: (b.apply("scatter", grads[0], _recompute_indices(b, *saved)),),
    lambda b, p, saved, tangents: (b.apply("gather", tangents[0], _recompute_indices(b, *saved)),),
)

# A value that was overwritten is not in the result, and gets no gradient.
UNPOOL = Derivative(
    (1,),
    lambda b, p, saved, grads, _: (b.apply("gather", grads[0], b.apply("survivors", *saved)), None),
    lambda b, p, saved, tangents: (b.apply("unpool", tangents[0], *saved),),
)

CONV_BIAS = Derivative(
    (0,),
    lambda b, p, saved, grads, _: (b.zeros_like(*saved) + _expand_channels(p, grads[0]),),
    lambda b, p, saved, tangents: (b.apply("conv_bias", *tangents),),
)


def make_conv_derivative(name: str) -> Derivative:
    """Differentiate one of the three forms, the partial derivatives of a trilinear sum.

    That sum is the inner product of ``y`` and ``conv(x, weight)``. A form takes two of the three
    variables and returns the third. An operand's gradient is the form that returns that operand,
    with the output gradient as the third variable.
    """
    forms = {"x": "conv_input", "weight": "conv_weight", "y": "conv"}
    inputs = {"conv": ("x", "weight"), "conv_input": ("y", "weight"), "conv_weight": ("x", "y")}
    output = next(variable for variable, form in forms.items() if form == name)

    def compute_gradients(
        backend: Backend,
        params: Any,
        saved: Tensors,
        grads: Tensors,
        needs_input_grad: Sequence[bool],
    ) -> Tensors:
        values = {inputs[name][0]: saved[0], inputs[name][1]: saved[1], output: grads[0]}
        input_grads = []
        for variable, needs_grad in zip(inputs[name], needs_input_grad[:2], strict=True):
            first, second = inputs[forms[variable]]
            bias = () if variable == "weight" else (None,)
            operands = (values[first], values[second], *bias)
            input_grads.append(backend.apply(forms[variable], *operands) if needs_grad else None)
        if name != "conv_weight":
            input_grads.append(
                backend.apply("conv_bias", grads[0]) if needs_input_grad[2] else None
            )
        return input_grads

    def compute_tangents(
        backend: Backend, params: Any, saved: Tensors, tangents: Tensors
    ) -> Tensors:
        (first, second), (d_first, d_second, *d_bias) = saved, tangents
        if d_second is None:
            d_first = backend.zeros_like(first) if d_first is None else d_first
            return (backend.apply(name, d_first, second, *d_bias),)
        term = backend.apply(name, first, d_second, *d_bias)
        if d_first is None:
            return (term,)
        return (term + backend.apply(name, d_first, second, *[None] * len(d_bias)),)

    return Derivative((0, 1), compute_gradients, compute_tangents)


def _recompute_indices(backend: Backend, x: Any) -> Any:
    return backend.apply("select_with_indices", x)[1]


def _expand_channels(params: Convolution, vector: Any) -> Any:
    return vector if params.channels_last else vector[(..., *[None] * len(params.axes))]
