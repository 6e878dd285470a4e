"""Binds each op of ``ops.TABLE`` as a plain function, two ``Function``s and a custom op.

| Call context                                   | Dispatch path                          |
|------------------------------------------------|----------------------------------------|
| nothing is differentiated or traced            | ``bridge.run_op``, directly            |
| autograd, backward or forward                  | a ``Function``                         |
| ``torch.func``                                 | a ``Function`` with ``setup_context``  |
| ``torch.compile``, modes, fake or meta tensors | a custom op                            |
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.utils.flop_counter import register_flop_formula

from voxwin import ops
from voxwin_torch import bridge, private
from voxwin_torch.bridge import Call

_SCHEMA_TYPES: dict[Any, str] = {int: "SymInt", int | None: "SymInt?", list[int]: "SymInt[]"}
_SCHEMA_TYPES |= {str | None: "str?"}
_SCHEMA_TYPES |= {bool: "bool", str: "str", float: "float", tuple[float, ...]: "float[]"}


def bind_op(name: str, call: Call, tensors: Sequence[Any]) -> Callable[[], Any]:
    """Bind op ``name`` to ``tensors``, on the cheapest dispatch path that supports them."""
    if is_compiling():
        return partial(_call_custom_op, name, call, *tensors)
    apply_function, apply_transformable = _FUNCTIONS[name]
    if private.are_transforms_active():
        return partial(apply_transformable, *tensors, call)
    if private.are_plain(tensors):
        route, records_grad = bridge.run_op, is_differentiated(*tensors)
    else:  # The custom op has its own autograd formula, but none for forward mode.
        route, records_grad = _call_custom_op, private.is_forward_ad_on()
    return (
        partial(apply_function, *tensors, call, route)
        if records_grad
        else partial(route, name, call, *tensors)
    )


def is_differentiated(*tensors: Tensor | None) -> bool:
    """Whether autograd or a transform may differentiate with respect to any of ``tensors``."""
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return True
    return private.is_forward_ad_on() or private.are_transforms_active()


def _call_custom_op(name: str, call: Call, *tensors: Any) -> Any:
    custom_op = getattr(torch.ops.voxwin, name).default
    return custom_op(*tensors, *ops.flatten_params(call.params), *call[1:])


def _save_context(ctx: Any, op: ops.OpDef, call: Call, tensors: Sequence[Any], out: Any) -> None:
    results = out if isinstance(out, tuple) else (out,)
    if len(results) > 1:
        pairs = zip(op.results, results, strict=True)
        ctx.mark_non_differentiable(*[result for role, result in pairs if role.side == "statistic"])
    values = (*tensors, *results)
    saved = [values[i] for i in op.derivative.saved] if op.derivative else []
    ctx.op, ctx.call, ctx.saved_metadata = op, call, _get_metadata(saved)
    ctx.present_indices = [i for i, tensor in enumerate(tensors) if tensor is not None]
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*saved)
    ctx.save_for_forward(*saved)


def _get_metadata(tensors: Sequence[Tensor | None]) -> list[Any]:
    return [(tensor.dtype, tensor.shape) for tensor in tensors if tensor is not None]


def _load_context(ctx: Any) -> tuple[ops.Backend, ops.OpParams, Sequence[Tensor]]:
    """A derivative rule's leading arguments, checked since setting ``.data`` bumps no version."""
    saved, call = ctx.saved_tensors, ctx.call
    if _get_metadata(saved) != ctx.saved_metadata:
        raise RuntimeError(
            f"a tensor that {ctx.op.name} saved for its gradient has changed, "
            f"from {ctx.saved_metadata} to {_get_metadata(saved)}"
        )
    if ctx.op.name == "select_with_indices" and call.params.long_indices:
        call = call._replace(params=call.params.allow_any_index())  # Returned, so mutable.
    backend = ops.Backend(
        lambda name, *tensors: bind_op(name, call, tensors)(), torch.zeros_like, Tensor.type_as
    )
    return backend, call.params, saved


def _backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
    needs_input_grad, gradients = ctx.needs_input_grad, ()
    if any([grad is not None for grad in grads]):
        output_mask = [False] * len(ctx.op.operands)
        for edge, i in enumerate(ctx.present_indices):
            output_mask[i] = needs_input_grad[i] and (
                is_compiling() or private.will_execute_node(ctx.next_functions[edge][0])
            )
        gradients = ctx.op.derivative.gradients(*_load_context(ctx), grads, output_mask)
    return (*gradients, *[None] * (len(needs_input_grad) - len(gradients)))


def _jvp(ctx: Any, *tangents: Any) -> Any:
    if ctx.op.derivative is None:
        return None
    return bridge.unwrap_singleton(
        ctx.op.derivative.tangents(*_load_context(ctx), tangents[: len(ctx.op.operands)])
    )


def _define_functions(op: ops.OpDef) -> tuple[Any, Any]:
    """The ``apply`` of two Functions, since the style that ``torch.func`` needs costs 4x."""

    def forward(ctx: Any, *args: Any) -> Any:
        *tensors, call, route = args
        out = route(op.name, call, *tensors)
        _save_context(ctx, op, call, tensors, out)
        return out

    def forward_without_ctx(*args: Any) -> Any:
        return bind_op(op.name, args[-1], args[:-1])()

    def setup_context(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        _save_context(ctx, op, inputs[-1], inputs[:-1], output)

    def vmap(info: Any, dims: Sequence[Any], *args: Any) -> tuple[Any, Any]:
        (*tensors, call), size = args, info.batch_size
        params, axes, result_axes = op.plan_vmap(
            call.params, size, [d is not None for d in dims[:-1]]
        )
        for i, (tensor, dim, axis) in enumerate(zip(tensors, dims, axes, strict=False)):
            if tensor is not None and axis is not None:
                tensor = tensor.expand(size, *tensor.shape) if dim is None else tensor
                tensors[i] = tensor.movedim(dim or 0, axis).flatten(axis, axis + 1)
        out = bind_op(op.name, call._replace(params=params), tensors)()
        parts = zip(out if isinstance(out, tuple) else (out,), result_axes, strict=True)
        split = [part.unflatten(axis, (size, part.shape[axis] // size)) for part, axis in parts]
        return bridge.unwrap_singleton(split), bridge.unwrap_singleton(result_axes)

    def define_function(**methods: Any) -> Any:
        methods |= {"backward": _backward, "jvp": _jvp}
        members = {name: staticmethod(method) for name, method in methods.items()}
        title = op.name.title().replace("_", "")
        return type(f"Voxwin{title}", (torch.autograd.Function,), members)

    transformable = define_function(
        forward=forward_without_ctx, setup_context=setup_context, vmap=vmap
    )
    return private.get_raw_apply(define_function(forward=forward)), transformable.apply


def _define_custom_op(op: ops.OpDef) -> None:
    """``torch.ops.voxwin.<name>(*operands, *params_fields, *memory_formats)``."""
    arity, fields = len(op.operands), ops.get_flat_fields(op.params_type)

    def parse_call(args: Sequence[Any]) -> Call:
        end = arity + len(fields)
        return Call(ops.unflatten_params(op.params_type, *args[arity:end]), *args[end:])

    def count_flops(*args: Any, out_shape: Any) -> Any:
        return op.count_flops and op.count_flops(parse_call(args).params, args[0])

    schema = [f"Tensor{'?' * role.optional} arg{i}" for i, role in enumerate(op.operands)]
    schema += [f"{_SCHEMA_TYPES[field_type]} {name}" for name, field_type in fields]
    schema += [f"bool {name}" for name in Call._fields[1:]]
    custom_op = torch.library.custom_op(
        f"voxwin::{op.name}",
        lambda *args: bridge.run_op(op.name, parse_call(args), *args[:arity]),
        mutates_args=(),
        device_types="cpu",
        schema=f"({', '.join(schema)}) -> ({', '.join(['Tensor'] * len(op.results))})",
    )
    custom_op.register_fake(lambda *args: bridge.infer_op(op.name, parse_call(args), *args[:arity]))
    custom_op.register_autograd(
        _backward,
        setup_context=lambda ctx, inputs, output: _save_context(
            ctx, op, parse_call(inputs), inputs[:arity], output
        ),
    )
    if op.count_flops:
        register_flop_formula(getattr(torch.ops.voxwin, op.name))(count_flops)


# PyTorch adds a bias and differentiates the sum itself.
OPS = [op for op in ops.TABLE.values() if op.params_type is not ops.Broadcast]
_FUNCTIONS = {op.name: _define_functions(op) for op in OPS}
for _op in OPS:
    _define_custom_op(_op)
