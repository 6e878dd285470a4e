"""Dispatch of an op to a kernel or to native ops, and registration of its gradient."""

import functools
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from voxwin.ops import TABLE, Backend, OpDef
from voxwin_tf import bridge, lowering, placement, private, substitution
from voxwin_tf.deferred import DeferredParams
from voxwin_tf.placement import Operands


def apply_op(params: DeferredParams, op: OpDef | str, *operands: tf.Tensor | None) -> Any:
    """Apply ``op``, which may be a name. Return its result, or a list if it has several."""
    op = TABLE[op] if isinstance(op, str) else op
    use_native = placement.is_native_faster(op.name, params.static, operands)
    if use_native or placement.needs_native_ops(operands):
        results = lowering.lower_op(op, params, operands)
    elif op.name == "select" and private.is_watched(operands[0]):
        # Compute indices only under a tape. A gradient requested later recomputes them.
        results = _apply_kernel(TABLE["select_with_indices"], params, operands)[:1]
    else:
        results = _apply_kernel(op, params, operands)
    return results[0] if len(results) == 1 else results


def _apply_kernel(op: OpDef, params: DeferredParams, operands: Operands) -> list[tf.Tensor]:
    if tf.executing_eagerly():
        results = bridge.run_kernel(op, params.static, operands)
    else:
        # The gradient of a cond or loop can capture only tensors of its own forward graph.
        *operands, sizes = [x if x is None else tf.identity(x) for x in (*operands, params.sizes)]
        params = params.replace_sizes(sizes)
        results = _trace_op(op, params, operands)
    return _attach_gradient(op, params, operands, results)


def _trace_op(op: OpDef, params: DeferredParams, operands: Operands) -> list[tf.Tensor]:
    """Add one graph op, whose inputs are the non-``None`` operands and then any dynamic sizes."""
    is_present = [x is not None for x in (*operands, params.sizes)]
    inputs = [x for x in (*operands, params.sizes) if x is not None]
    params, resolve = params.replace_sizes(None), functools.lru_cache(maxsize=64)(params.resolve)

    def unpack_inputs(inputs: Sequence[tf.Tensor]) -> tuple[DeferredParams, Operands]:
        remaining = iter(inputs)
        *operands, sizes = [next(remaining) if present else None for present in is_present]
        return params.replace_sizes(sizes), operands

    def call_kernel(*inputs: tf.Tensor) -> list[tf.Tensor]:
        sizes = inputs[-1].numpy().tolist() if is_present[-1] else ()
        return bridge.run_kernel(op, resolve(tuple(sizes)), unpack_inputs(inputs)[1])

    def call_native(*inputs: tf.Tensor) -> list[tf.Tensor]:
        return lowering.lower_op(op, *unpack_inputs(inputs))

    def call_per_slice(*inputs: tf.Tensor) -> list[tf.Tensor]:
        return _apply_kernel(op, *unpack_inputs(inputs))

    key = None if is_present[-1] else (op, params.static, params.native_padding, *is_present)
    results = tuple(lowering.infer_result_specs(op, params, operands))
    return substitution.add_call(
        f"voxwin_{op.name}", key, inputs, results, call_native, call_kernel, call_per_slice
    )


def _attach_gradient(
    op: OpDef, params: DeferredParams, operands: Operands, results: list[tf.Tensor]
) -> list[tf.Tensor]:
    """Attach the derivative of ``op``. Indices and statistics come last and have no gradient."""
    derivative = op.derivative
    needs_input_grad = [
        x is not None and (x.dtype.is_floating or x.dtype.is_complex) for x in operands
    ]
    if tf.executing_eagerly():  # a graph prunes unused gradients itself
        needs_input_grad = [
            needed and private.is_watched(x)
            for needed, x in zip(needs_input_grad, operands, strict=True)
        ]
    if derivative is None or not any(needs_input_grad):
        return results
    grad_count = sum([not role.holds_indices and role.side != "statistic" for role in op.results])
    # The tape retains `backward`, which must reference no tensors except the saved ones.
    result_shapes = [y.shape for y in results[:grad_count]]
    null_grads = [None] * len(results[grad_count:])
    operand_shapes = {i: x.shape for i, x in enumerate(operands) if x is not None}
    backend = Backend(
        functools.partial(apply_op, params), tf.zeros_like, lambda x, like: tf.cast(x, like.dtype)
    )

    def backward(*output_grads: Any) -> list[tf.Tensor | None]:
        # The gradient of tf.gather is an IndexedSlices.
        grads = [dy if dy is None else tf.convert_to_tensor(dy) for dy in output_grads]
        if all(dy is None for dy in grads):
            return [None] * len(operand_shapes)
        for dy, shape in zip(grads, result_shapes, strict=True):
            if dy is not None:
                dy.set_shape(shape)
        gradients = derivative.gradients(
            backend, params.static, saved, grads + null_grads, needs_input_grad
        )
        for i, static_shape in operand_shapes.items():
            if gradients[i] is not None:
                gradients[i].set_shape(static_shape)
        return [gradients[i] for i in operand_shapes]

    saved = [(*operands, *results)[i] for i in derivative.saved]
    outputs = private.record_gradient(
        results[:grad_count], [operands[i] for i in operand_shapes], backward
    )
    results = outputs + results[grad_count:]
    # Save the results that have the gradient attached, for higher-order gradients.
    saved[:] = [(*operands, *results)[i] for i in derivative.saved]
    return results
