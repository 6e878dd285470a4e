"""Overrides of ATen kernels. Each returns None to fall back to the native kernel.

Most replace a CPU kernel, below autograd, autocast, vmap and modes. A few replace a composite op,
which would otherwise compute unused indices or copy its input. Arguments follow the op's schema,
and trailing defaults are not passed.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from voxwin_torch import aten_params, bridge, norms, operators, out_variants, private
from voxwin_torch.bridge import run_op
from voxwin_torch.dispatch import call_cached

Kernel = Callable[..., Any]
COMPOSITE = "CompositeImplicitAutograd"


@dataclass(slots=True)
class _State:
    method: str = "auto"
    ran: int = 0
    left: int = 0


state = _State()


def _run_convolution(x: Tensor, weight: Tensor, bias: Any, *args: Any) -> Any:
    # The last four arguments choose among GPU libraries.
    call = call_cached(aten_params.build_conv, (x, weight, bias), (state.method, *args[:6]))
    return call and run_op("conv_input" if args[3] else "conv", call, x, weight, bias)


def _run_convolution_backward(dy: Tensor, x: Tensor, weight: Tensor, _: Any, *args: Any) -> Any:
    call = call_cached(aten_params.build_conv_backward, (x, weight, dy), (state.method, *args[:6]))
    if not call:
        return None
    transposed, output_mask = args[3], args[6]
    return (
        run_op("conv" if transposed else "conv_input", call, dy, weight, None)
        if output_mask[0]
        else None,
        run_op("conv_weight", call, *((dy, x) if transposed else (x, dy)))
        if output_mask[1]
        else None,
        run_op("conv_bias", call, dy) if output_mask[2] else None,
    )


def _run_batched(op_name: str, call: Any, *tensors: Tensor) -> Any:
    """Run a pooling op on batched or unbatched ``tensors``."""
    if tensors[0].dim() == len(call.params.axes) + 2:
        return run_op(op_name, call, *tensors)
    out = run_op(op_name, call, *[tensor.unsqueeze(0) for tensor in tensors])
    results = out if isinstance(out, tuple) else (out,)
    return bridge.unwrap_singleton([result.squeeze_(0) for result in results])


def _make_pool_kernel(op_name: str, builder: Kernel, rank: int) -> Kernel:
    def kernel(x: Tensor, *args: Any) -> Any:
        call = call_cached(builder, (x,), (rank, *args))
        return call and _run_batched(op_name, call, x)

    return kernel


def _make_average_backward(builder: Kernel, rank: int) -> Kernel:
    def kernel(dy: Tensor, x: Tensor, *args: Any) -> Any:
        call = call_cached(aten_params.build_pool_backward, (x, dy), (rank, builder, *args))
        return call and _run_batched("spread", call, dy)

    return kernel


def _make_max_backward(builder: Kernel, rank: int) -> Kernel:
    def kernel(dy: Tensor, x: Tensor, *args: Any) -> Any:
        call = call_cached(
            aten_params.build_max_backward, (x, dy, args[-1]), (rank, builder, *args[:-1])
        )
        try:
            return call and _run_batched("scatter", call, dy, args[-1])
        except ValueError as error:  # The native op would write out of bounds.
            raise RuntimeError(str(error)) from None

    return kernel


def _make_unpool_kernel(rank: int) -> Kernel:
    def kernel(y: Tensor, indices: Tensor, *args: Any) -> Any:
        call = call_cached(aten_params.build_unpool, (y, indices), (rank, *args))
        try:
            # voxwin's kernel skips an index of -1, which the native op rejects.
            valid = call and bridge.as_numpy(indices).min() >= 0
            return _run_batched("unpool", call, y, indices) if valid else None
        except ValueError:
            return None

    return kernel


def _make_max_pool_kernel(rank: int) -> Kernel:
    def kernel(x: Tensor, *args: Any) -> Any:
        saved = operators.is_differentiated(x)
        call = _is_eager(x) and call_cached(
            aten_params.build_max_values, (x,), (rank, saved, *args)
        )
        if not call:
            return None
        batch = x if x.dim() == rank + 2 else x.unsqueeze(0)
        out = operators.bind_op("select_with_indices" if saved else "select", call, (batch,))()
        out = out[0] if saved else out
        return out if batch is x else out.squeeze(0)

    return kernel


def _is_eager(*tensors: Any) -> bool:
    """Whether a composite op runs on CPU tensors, and nothing observes its decomposition.

    A checkpoint compares the saved tensors with those of the recomputation, which may run outside
    ``enable()``.
    """
    if torch.is_grad_enabled() and private.has_saved_tensor_hooks():
        return False
    is_traced = torch.compiler.is_compiling() or private.are_transforms_active()
    return not is_traced and private.are_plain(tensors) and not torch.jit.is_tracing()


def _run_instance_norm(x: Tensor, *args: Any) -> Any:
    tensors, (use_input_stats, momentum, eps, _) = (x, *args[:4]), args[4:]
    use_kernels = _is_eager(*tensors) and norms.are_constant(*args[2:4])
    call = use_kernels and call_cached(
        aten_params.build_instance_norm, tensors, (use_input_stats, eps)
    )
    return norms.apply_norm(call, tensors, use_input_stats, momentum) if call else None


def _run_batch_norm(x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, *args: Any) -> Any:
    training, momentum, eps = args
    call = call_cached(
        aten_params.build_batch_norm, (x, weight, bias, mean, variance), (training, eps)
    )
    if not call:
        return None
    merged, dtype = norms.merge_trailing_axes(x), norms.get_parameter_dtype(x, weight, bias, mean)
    if training:
        y, *batch_stats, rstd = run_op("norm_with_statistics", call, merged, weight, bias)
        if mean is not None:
            norms.update_running_stats(call.params, x, (mean, variance), batch_stats, momentum)
        saved = batch_stats[0].to(dtype), rstd.to(dtype)
    else:
        y = run_op("norm_given", call, merged, weight, bias, mean, variance)
        saved = torch.empty(0, dtype=dtype, device="cpu"), torch.empty(0, dtype=dtype, device="cpu")
    return _restore_shape(y, x), *saved


def _run_batch_norm_with_update(x: Tensor, *args: Any) -> Any:
    out = _run_batch_norm(x, *args[:4], True, *args[4:])
    return out and (*out, torch.empty(0, dtype=torch.uint8, device="cpu"))


def _run_batch_norm_backward(dy: Tensor, x: Tensor, weight: Any, *args: Any) -> Any:
    training, eps, output_mask = args[4:7]
    statistics = args[2:4] if training else args[:2]
    call = call_cached(
        aten_params.build_batch_norm_backward, (x, dy, weight, *statistics), (training, eps)
    )
    op_prefix = "norm" if training else "norm_given"
    return call and _compute_norm_gradients(op_prefix, call, dy, x, weight, statistics, output_mask)


def _run_group_norm(x: Tensor, weight: Any, bias: Any, *args: Any) -> Any:
    call = call_cached(aten_params.build_group_norm, (x, weight, bias), args)
    if not call:
        return None
    y, mean, _, rstd = run_op(
        "norm_with_statistics", call, norms.merge_trailing_axes(x), weight, bias
    )
    dtype = norms.get_parameter_dtype(x, weight, bias)
    return _restore_shape(y, x), mean.to(dtype), rstd.to(dtype)


def _run_group_norm_backward(
    dy: Tensor, x: Tensor, mean: Any, rstd: Any, weight: Any, *args: Any
) -> Any:
    call = call_cached(aten_params.build_group_norm_backward, (x, dy, weight, mean, rstd), args[:4])
    return call and _compute_norm_gradients("norm", call, dy, x, weight, (mean, rstd), args[4])


def _compute_norm_gradients(
    op_prefix: str, call: Any, dy: Tensor, x: Tensor, weight: Any, statistics: Any, output_mask: Any
) -> Any:
    operands = norms.merge_trailing_axes(dy), norms.merge_trailing_axes(x)
    if output_mask[0]:
        dx, *sums = run_op(f"{op_prefix}_gradient", call, *operands, weight, *statistics)
    else:
        sums = run_op(f"{op_prefix}_parameter_gradient", call, *operands, *statistics)
    pairs = zip(sums, output_mask[1:], strict=True)
    gradients = [total.to(statistics[0].dtype) if is_needed else None for total, is_needed in pairs]
    return _restore_shape(dx, x) if output_mask[0] else None, *gradients


def _restore_shape(result: Tensor, like: Tensor) -> Tensor:
    """A kernel must not return a view, so the merged axes are restored with ``resize_``."""
    return result if like.dim() <= 5 else result.resize_(like.shape)


def _make_resample_kernel(op_name: str, builder: Kernel, mode: str) -> Kernel:
    def kernel(x: Tensor, *args: Any) -> Any:
        call = call_cached(builder, (x,), (mode, *args))
        return call and run_op(op_name, call, x)

    return kernel


def _make_cpu_kernels() -> dict[str, Kernel]:
    kernels: dict[str, Kernel] = {
        # `convolution` calls it, and traced models do so directly.
        "_convolution": _run_convolution,
        "convolution_backward": _run_convolution_backward,
        "native_batch_norm": _run_batch_norm,
        "_native_batch_norm_legit": _run_batch_norm,
        "_native_batch_norm_legit.no_stats": lambda *a: _run_batch_norm(*a[:3], None, None, *a[3:]),
        "_batch_norm_with_update": _run_batch_norm_with_update,
        "native_batch_norm_backward": _run_batch_norm_backward,
        "batch_norm_backward": _run_batch_norm_backward,
        "native_group_norm": _run_group_norm,
        "native_group_norm_backward": _run_group_norm_backward,
    }
    builders: dict[str, Kernel]
    builder: Kernel
    for rank in 2, 3:
        kernels[f"max_unpool{rank}d"] = _make_unpool_kernel(rank)
        builders = {
            f"max_pool{rank}d_with_indices": aten_params.build_max_pool,
            f"adaptive_max_pool{rank}d": aten_params.build_adaptive_max_pool,
        }
        for name, builder in builders.items():
            kernels[name] = _make_pool_kernel(
                "select_with_indices", aten_params.with_fallback(builder), rank
            )
            kernels[f"{name}_backward"] = _make_max_backward(builder, rank)
        builders = {
            f"avg_pool{rank}d": aten_params.build_avg_pool,
            f"_adaptive_avg_pool{rank}d": aten_params.build_adaptive_avg_pool,
        }
        for name, builder in builders.items():
            kernels[name] = _make_pool_kernel("average", aten_params.with_fallback(builder), rank)
            kernels[f"{name}_backward"] = _make_average_backward(builder, rank)
    for rank, prefix in enumerate(("", "bi", "tri"), 1):
        for name, mode in {
            f"upsample_nearest{rank}d": "nearest",
            f"_upsample_nearest_exact{rank}d": "nearest-exact",
            f"upsample_{prefix}linear{rank}d": "linear",
        }.items():
            kernels[name] = _make_resample_kernel("resample", aten_params.build_upsample, mode)
            kernels[f"{name}_backward"] = _make_resample_kernel(
                "resample_transpose", aten_params.build_upsample_backward, mode
            )
    return kernels


def _make_override(name: str, kernel: Kernel, redispatches: bool) -> Kernel:
    """If ``redispatches``, a fallback call reaches another override, which counts it."""
    native_kernel = torch.library.get_kernel(f"aten::{name}", "CPU").call_boxed

    @private.disable_dynamo
    def override(keyset: Any, *args: Any) -> Any:
        if (out := kernel(*args)) is not None:
            state.ran += 1
            return out
        state.left += not redispatches
        return native_kernel(keyset, *args)

    return override


@functools.cache  # A thread may still be running an override after it is unregistered.
def list_kernels() -> Sequence[tuple[str, str, Kernel]]:
    """Each op's name, the dispatch key to register, and a function that takes the key set first."""
    composites = {f"max_pool{rank}d": _make_max_pool_kernel(rank) for rank in (1, 2, 3)}
    composites["instance_norm"] = _run_instance_norm
    return [
        (name, key, _make_override(name, kernel, key == COMPOSITE and name != "max_pool1d"))
        for key, kernels in (("CPU", _make_cpu_kernels()), (COMPOSITE, composites))
        for name, kernel in kernels.items()
    ] + [(name, "CPU", out_variants.make_override(name)) for name in out_variants.OUT_VARIANTS]
