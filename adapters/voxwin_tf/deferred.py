"""An op's params, for shapes whose sizes may be unknown at trace time."""

import copy
from collections.abc import Callable, Sequence
from typing import Any, Self

import tensorflow as tf

from voxwin.shapes import Shape


def get_dims(x: tf.Tensor) -> Shape:
    """Return the shape of ``x``: an int for each static size, a scalar tensor for a dynamic one."""
    static_shape = tuple(x.shape.as_list())
    if None not in static_shape:
        return static_shape
    sizes = tf.shape(x)
    return tuple([sizes[i] if size is None else size for i, size in enumerate(static_shape)])


def get_relaxed_dims(x: tf.Tensor) -> Shape:
    """:func:`get_dims` with ``None`` for the batch size, on which params never depend."""
    return (None, *get_dims(x)[1:])


class DeferredParams:
    """The params ``build_params(*shapes)``, where each shape is as from :func:`get_dims`.

    ``build_params`` runs at trace time with ``None`` for dynamic sizes, which validates the call
    and gives ``static``. It runs again on concrete sizes for a kernel, or on tensors for lowering.
    """

    def __init__(
        self, build_params: Callable[..., Any], *shapes: Shape, native_padding: str | None = None
    ):
        # "SAME" or "VALID" if that native padding mode gives the same windows.
        self.native_padding = native_padding
        dynamic_sizes = [n for shape in shapes for n in shape if isinstance(n, tf.Tensor)]
        self.sizes = tf.stop_gradient(tf.stack(dynamic_sizes)) if dynamic_sizes else None
        # `resolve` outlives the graph, so it must not capture the graph's tensors.
        templates = [[... if isinstance(n, tf.Tensor) else n for n in shape] for shape in shapes]

        def resolve(sizes: Sequence[Any]) -> Any:
            remaining = iter(sizes)
            return build_params(
                *[
                    tuple([next(remaining) if n is ... else n for n in template])
                    for template in templates
                ]
            )

        self.resolve = resolve
        self.static = resolve([None] * len(dynamic_sizes))
        self.static.check()

    def resolve_symbolic(self) -> Any:
        """Return the params with a scalar tensor for each dynamic size."""
        return self.static if self.sizes is None else self.resolve(tf.unstack(self.sizes))

    def replace_sizes(self, sizes: tf.Tensor | None) -> Self:
        """Return a copy that reads its dynamic sizes from ``sizes``."""
        result = copy.copy(self)
        result.sizes = sizes
        return result
