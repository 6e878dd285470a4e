"""Batch, group and instance norm."""

from typing import Any, NamedTuple

import tensorflow as tf

from voxwin import shapes
from voxwin.ops import Normalization
from voxwin_tf import arguments
from voxwin_tf.arguments import TensorLike, as_tensor, disable_autograph, ensure_rank
from voxwin_tf.deferred import DeferredParams, get_dims, get_relaxed_dims
from voxwin_tf.dispatch import apply_op


class WithStatistics(NamedTuple):
    """A normalized tensor, and the per-channel mean and biased variance that were used."""

    output: tf.Tensor
    mean: tf.Tensor
    variance: tf.Tensor


@disable_autograph
def batch_norm(
    input: TensorLike,
    scale: TensorLike = None,
    offset: TensorLike = None,
    mean: TensorLike = None,
    variance: TensorLike = None,
    epsilon: float = 1e-3,
    axis: int = -1,
    name: str | None = None,
) -> WithStatistics:
    """Normalize each channel on ``axis`` by ``mean`` and ``variance``, or by batch statistics.

    No gradient flows through the statistics that are passed in or returned.
    """
    if (mean is None) != (variance is None):
        raise ValueError("mean and variance must be given together")
    with tf.name_scope(name or "batch_norm"):
        x, axis = _prepare_input(input, axis, min_rank=1)
        vectors = _prepare_vectors(x, scale=scale, offset=offset, mean=mean, variance=variance)
        if mean is None:
            y, *statistics, _ = _apply_norm(
                "norm_with_statistics", x, axis, None, epsilon, *vectors[:2]
            )
        else:
            statistics = [tf.stop_gradient(statistic) for statistic in vectors[2:]]
            (y,) = _apply_norm("norm_given", x, axis, None, epsilon, *vectors[:2], *statistics)
        return WithStatistics(y, *map(tf.stop_gradient, statistics))


@disable_autograph
def group_norm(
    input: TensorLike,
    groups: int,
    scale: TensorLike = None,
    offset: TensorLike = None,
    epsilon: float = 1e-3,
    axis: int = -1,
    name: str | None = None,
) -> tf.Tensor:
    """Normalize each example's channel groups. ``axis`` must be 1 or the last axis.

    ``groups=-1`` is instance norm.
    """
    with tf.name_scope(name or "group_norm"):
        x, axis = _prepare_input(input, axis, min_rank=2)
        if axis not in (1, x.shape.rank - 1):
            raise ValueError(f"axis must be 1 or the last axis of {x.shape}, got {axis}")
        groups = x.shape[axis] if groups == -1 else shapes.check_integer("groups", groups)
        vectors = _prepare_vectors(x, scale=scale, offset=offset)
        return _apply_norm("norm_with_statistics", x, axis, groups, epsilon, *vectors)[0]


def _prepare_input(value: TensorLike, axis: int, min_rank: int) -> tuple[tf.Tensor, int]:
    x = as_tensor("input", value)
    arguments.check_float("input", x)
    rank = x.shape.rank
    if rank is None or rank < min_rank:
        raise ValueError(f"input must have a known rank of {min_rank} or more, got {x.shape}")
    if shapes.check_integer("axis", axis, -rank) >= rank:
        raise ValueError(f"axis {axis} is out of range for input of shape {x.shape}")
    if x.shape[axis] is None:
        raise ValueError(f"the number of channels must be known, on axis {axis} of {x.shape}")
    return x, axis % rank


def _prepare_vectors(x: tf.Tensor, **values: TensorLike) -> list[Any]:
    compute_dtype = arguments.get_compute_dtype(x)
    return [
        None if value is None else ensure_rank(name, as_tensor(name, value, compute_dtype), 1)
        for name, value in values.items()
    ]


def _apply_norm(
    op_name: str, x: tf.Tensor, axis: int, groups: int | None, epsilon: float, *vectors: Any
) -> list[tf.Tensor]:
    """Return the op's results, the first in the shape of ``x``. ``groups=None`` is batch norm."""
    if not (eps := float(epsilon)) >= 0:
        raise ValueError(f"epsilon must not be negative, got {epsilon}")
    input_shape = get_dims(x)
    shape, channels_last = shapes.get_norm_shape(input_shape, axis)
    view = x if shape is input_shape else tf.reshape(x, shape)
    params = DeferredParams(
        lambda shape: Normalization.from_shape(shape, groups, groups is None, eps, channels_last),
        get_relaxed_dims(view),
    )
    results = apply_op(params, op_name, view, *vectors)
    y, *statistics = results if isinstance(results, list) else [results]
    return [y if view is x else tf.reshape(y, input_shape), *statistics]
