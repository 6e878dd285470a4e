"""The derivative rules of the norms.

First-order gradients are ops. The rest is built from ops and the framework's arithmetic, so that
it can be differentiated again. Statistics that are operands get no gradient: given statistics are
constants, and saved statistics are differentiated as functions of x.
"""

from collections.abc import Sequence
from typing import Any

from voxwin.ops.op_def import Backend, Derivative
from voxwin.ops.params import Normalization

Tensors = Sequence[Any]


class _Linearization:
    """The normalized x and its derivatives at x, computed in the statistics' dtype.

    A term that is ``None`` is zero, and a weight that is ``None`` is one.
    """

    def __init__(
        self,
        backend: Backend,
        params: Normalization,
        given_stats: bool,
        x: Any,
        mean: Any,
        var_or_rstd: Any,
    ) -> None:
        self.backend, self.params, self.given_stats = backend, params, given_stats
        self.mean, self.var_or_rstd = mean, var_or_rstd
        self.x = self.upcast(x)
        if given_stats:
            self.normalized = backend.apply("norm_given", self.x, None, None, mean, var_or_rstd)
        else:
            self.normalized = backend.apply("norm_with_statistics", self.x, None, None)[0]

    def upcast(self, tensor: Any) -> Any:
        return None if tensor is None else self.backend.cast(tensor, self.var_or_rstd)

    def scale_channels(self, tensor: Any, vector: Any) -> Any:
        """Multiply each channel of ``tensor`` by its entry of ``vector``."""
        return tensor if tensor is None or vector is None else tensor * self.expand_channels(vector)

    def expand_channels(self, vector: Any) -> Any:
        if vector is None or self.params.channels_last:
            return self.upcast(vector)
        return self.upcast(vector)[(..., *[None] * len(self.params.axes))]

    def apply_jacobian(self, v: Any) -> Any:
        """The product of the normalized x's Jacobian, which is symmetric, and ``v``."""
        if v is None:
            return None
        if self.given_stats:
            return self.backend.apply("norm_given", v, None, None, None, self.var_or_rstd)
        return self.backend.apply("norm_gradient", v, self.x, None, self.mean, self.var_or_rstd)[0]

    def apply_hessian(self, u: Any, v: Any) -> Any:
        """The gradient of ``sum(u * apply_jacobian(v))`` with respect to x."""
        if self.given_stats or u is None:
            return None

        def compute_mean(tensor: Any) -> Any:
            return self.backend.apply("norm_mean", tensor)

        centered = self.x - compute_mean(self.x)
        centered = centered - compute_mean(centered)  # corrects the first mean's rounding error
        rstd = (compute_mean(centered * centered) + self.params.eps) ** -0.5
        z, du, dv = self.normalized, self.apply_jacobian(u), self.apply_jacobian(v)
        return -rstd * (
            z * compute_mean(u * dv) + du * compute_mean(v * z) + dv * compute_mean(u * z)
        )

    def compute_tangent(self, weight: Any, dx: Any, dweight: Any, dbias: Any) -> Any:
        scaled = None if dweight is None else self.scale_channels(self.normalized, dweight)
        d_normalized = self.apply_jacobian(self.upcast(dx))
        terms = _add_optional(self.scale_channels(d_normalized, weight), scaled)
        if dbias is None:
            return terms
        terms = self.backend.zeros_like(self.x) if terms is None else terms
        return terms + self.expand_channels(dbias)

    def sum_channels(self, tensor: Any) -> Any:
        if tensor is None:
            return None
        name = "norm_given_parameter_gradient" if self.given_stats else "norm_parameter_gradient"
        return self.backend.apply(name, tensor, self.x, self.mean, self.var_or_rstd)[1]


def make_forward_derivative(name: str) -> Derivative:
    """The derivative of a forward op. Statistics that were not saved are recomputed."""
    given_stats, saves_stats = name == "norm_given", name == "norm_with_statistics"
    prefix = "norm_given" if given_stats else "norm"

    def get_statistics(backend: Backend, saved: Tensors) -> Tensors:
        return saved[3:] or backend.apply("norm_with_statistics", saved[0], None, None)[1::2]

    def compute_gradients(
        backend: Backend,
        params: Any,
        saved: Tensors,
        grads: Tensors,
        needs_input_grad: Sequence[bool],
    ) -> Tensors:
        (x, weight, bias), dy = saved[:3], grads[0]
        stats = get_statistics(backend, saved)
        if not needs_input_grad[0]:
            result = [None, *backend.apply(f"{prefix}_parameter_gradient", dy, x, *stats)]
        elif given_stats and not any(needs_input_grad[1:3]):
            result = [backend.apply(name, dy, weight, None, None, stats[1]), None, None]
        else:
            result = backend.apply(f"{prefix}_gradient", dy, x, weight, *stats)
        return _match_operands(backend, result, (x, weight, bias), needs_input_grad)

    def compute_tangents(
        backend: Backend, params: Any, saved: Tensors, tangents: Tensors
    ) -> Tensors:
        stats = get_statistics(backend, saved)
        point = _Linearization(backend, params, given_stats, saved[0], *stats)
        result = _cast_or_zeros(backend, point.compute_tangent(saved[1], *tangents[:3]), saved[0])
        return (result, *[None] * (3 * saves_stats))

    return Derivative(
        (0, 1, 2, *[3, 4] * given_stats, *[4, 6] * saves_stats), compute_gradients, compute_tangents
    )


def make_gradient_derivative(given_stats: bool, has_dx: bool) -> Derivative:
    """The derivative of a gradient op. Any subset of its results may have a gradient."""

    def insert_weight(values: Tensors) -> Tensors:
        return values if has_dx else (*values[:2], None, *values[2:])

    def compute_gradients(
        backend: Backend,
        params: Any,
        saved: Tensors,
        grads: Tensors,
        needs_input_grad: Sequence[bool],
    ) -> Tensors:
        dy, x, weight, mean, var_or_rstd = insert_weight(saved)
        point = _Linearization(backend, params, given_stats, x, mean, var_or_rstd)
        u, grad_dweight, grad_dbias = grads if has_dx else (None, *grads)
        u, g, result = point.upcast(u), point.upcast(dy), [None] * 3
        if needs_input_grad[0]:
            result[0] = point.compute_tangent(weight, u, grad_dweight, grad_dbias)
        if needs_input_grad[1]:
            scaled = None if grad_dweight is None else point.scale_channels(g, grad_dweight)
            dweight_term = point.apply_jacobian(scaled)
            hessian_term = point.apply_hessian(u, point.scale_channels(g, weight))
            result[1] = _add_optional(hessian_term, dweight_term)
        if has_dx and needs_input_grad[2] and u is not None:
            result[2] = point.sum_channels(g * point.apply_jacobian(u))
        return _match_operands(backend, result[: 2 + has_dx], (dy, x, weight), needs_input_grad)

    def compute_tangents(
        backend: Backend, params: Any, saved: Tensors, tangents: Tensors
    ) -> Tensors:
        dy, x, weight, mean, var_or_rstd = insert_weight(saved)
        point = _Linearization(backend, params, given_stats, x, mean, var_or_rstd)
        g = point.upcast(dy)
        dg, dx, dweight = [point.upcast(t) for t in insert_weight(tangents)[:3]]
        dg = backend.zeros_like(g) if dg is None else dg
        products = _add_optional(
            dg * point.normalized, None if dx is None else g * point.apply_jacobian(dx)
        )
        result = [point.sum_channels(products), point.sum_channels(dg)]
        if not has_dx:
            return result
        weighted = _add_optional(
            point.scale_channels(dg, weight),
            None if dweight is None else point.scale_channels(g, dweight),
        )
        jacobian_term = point.apply_jacobian(weighted)
        hessian_term = point.apply_hessian(dx, point.scale_channels(g, weight))
        return [backend.cast(_add_optional(jacobian_term, hessian_term), x), *result]

    return Derivative(tuple(range(4 + has_dx)), compute_gradients, compute_tangents)


def _add_optional(first: Any, second: Any) -> Any:
    return first if second is None else second if first is None else first + second


def _cast_or_zeros(backend: Backend, tensor: Any, like: Any) -> Any:
    return backend.zeros_like(like) if tensor is None else backend.cast(tensor, like)


def _match_operands(
    backend: Backend, grads: Tensors, operands: Tensors, needs_input_grad: Sequence[bool]
) -> Tensors:
    """Cast each needed gradient to its operand's dtype, and add ``None`` for the statistics."""
    entries = zip(grads, operands, needs_input_grad, strict=False)
    input_grads = [
        backend.cast(g, like) if needs_grad and g is not None else None
        for g, like, needs_grad in entries
    ]
    return [*input_grads, *[None] * (len(needs_input_grad) - len(input_grads))]
