import pytest
import torch
import voxwin_torch.functional as VF
from pytorch.cases import CASES, each_case, make_native_and_converted, run_with_gradients
from torch import func
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint


@each_case
def test_gradcheck_and_gradgradcheck(case):
    options = {"fast_mode": True, "check_batched_grad": True}
    assert torch.autograd.gradcheck(
        case.call,
        case.make_inputs(),
        check_forward_ad=True,
        check_batched_forward_grad=True,
        **options,
    )
    assert torch.autograd.gradgradcheck(
        case.call, case.make_inputs(), check_fwd_over_rev=True, **options
    )


@each_case
def test_third_derivatives_pass_gradcheck(case):
    def differentiate_twice(*inputs):
        value = case.call(*inputs).sin().sum()
        for _ in range(2):
            grads = torch.autograd.grad(value, inputs, create_graph=True)
            value = sum(grad.square().sum() for grad in grads)
        return value

    assert torch.autograd.gradcheck(differentiate_twice, case.make_inputs(), fast_mode=True)


@each_case
def test_func_grad_and_jvp_match_autograd(case):
    inputs, tangents = tuple(case.make_inputs()), tuple(case.make_inputs())

    def compute_loss(*tensors):
        return case.call(*tensors).sin().sum()

    expected = torch.autograd.grad(compute_loss(*inputs), inputs)
    assert_close(func.grad(compute_loss, tuple(range(len(inputs))))(*inputs), expected)
    assert_close(func.vjp(compute_loss, *inputs)[1](torch.ones((), dtype=torch.float64)), expected)
    slope = sum((grad * tangent).sum() for grad, tangent in zip(expected, tangents, strict=True))
    assert_close(func.jvp(compute_loss, inputs, tangents)[1], slope)


@each_case
def test_vmap_matches_loop_for_each_in_dims(case):
    samples = [case.make_inputs() for _ in range(3)]
    count = len(case.shapes)
    for mapped in [*({i} for i in range(count)), set(range(count))]:
        rows = [[s[i] if i in mapped else samples[0][i] for i in range(count)] for s in samples]
        columns = zip(*rows, strict=True)
        inputs = [torch.stack(c, -1) if i in mapped else c[0] for i, c in enumerate(columns)]
        in_dims = tuple(-1 if i in mapped else None for i in range(count))
        expected = torch.stack([case.call(*row) for row in rows])
        assert_close(func.vmap(case.call, in_dims)(*inputs), expected)


@pytest.mark.parametrize("name", ["conv2d grouped", "conv_transpose2d", "max_pool3d"])
@pytest.mark.parametrize("outer", [func.jacfwd, func.jacrev])
@pytest.mark.parametrize("inner", [func.jacfwd, func.jacrev])
def test_hessian_matches_for_each_jacobian_nesting(name, outer, inner):
    case = CASES[name]
    inputs = case.make_inputs(requires_grad=False)

    def compute_loss(scales):
        return case.call(*[(x * scales[i]).sin() for i, x in enumerate(inputs)]).sin().sum()

    scales = torch.rand(3, dtype=torch.float64)
    assert_close(
        outer(inner(compute_loss))(scales), torch.autograd.functional.hessian(compute_loss, scales)
    )


def test_per_sample_gradients_match_native():
    x = torch.randn(3, 1, 1, 6, 6, 6)

    def compute_per_sample_grads(model):
        def compute_loss(parameters, sample):
            return func.functional_call(model, parameters, sample).square().mean()

        return func.vmap(func.grad(compute_loss), (None, 0))(dict(model.named_parameters()), x)

    assert_close(*map(compute_per_sample_grads, make_native_and_converted()))


def test_functionalize_matches_native():
    native, converted = make_native_and_converted()
    x = torch.randn(1, 1, 6, 6, 6)
    assert_close(func.functionalize(converted)(x), native(x))


@each_case
def test_output_supports_in_place_ops(case):
    inputs = case.make_inputs()
    if case is CASES["lp_pool2d"]:  # Its final pow saves the result, as in the native op.
        inputs = [x.detach() for x in inputs]
        assert_close(case.call(*inputs).mul_(2), case.call(*inputs) * 2)
        return
    in_place = run_with_gradients(lambda *xs: case.call(*xs).mul_(2).relu_(), inputs)
    assert_close(in_place, run_with_gradients(lambda *xs: (case.call(*xs) * 2).relu(), inputs))


@each_case
def test_inference_mode_returns_inference_tensors(case):
    inputs = case.make_inputs()
    with torch.inference_mode():
        out = case.call(*inputs)
        from_clones = case.call(*[x.clone() for x in inputs])
    assert out.is_inference() and not out.requires_grad
    assert_close((out, from_clones), (case.call(*inputs),) * 2)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoint_gradients_match_native(reentrant):
    native, converted = make_native_and_converted()
    x = torch.randn(2, 1, 6, 6, 6, requires_grad=True)
    native(x).sum().backward()
    checkpoint(converted, x, use_reentrant=reentrant).sum().backward()
    for actual, expected in zip(converted.parameters(), native.parameters(), strict=True):
        assert_close(actual.grad, expected.grad, rtol=1e-4, atol=1e-4)


def test_backward_raises_after_in_place_change_of_saved_input():
    x, weight = torch.randn(1, 1, 5), torch.randn(1, 1, 3, requires_grad=True)
    out = VF.conv1d(x, weight)
    x.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def profile_kernel_names(function):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        function()
    names = {event.name for event in profile.events() if event.name.startswith("voxwin::")}
    return {name.removeprefix("voxwin::").removesuffix("_kernel") for name in names}


@pytest.mark.parametrize(
    ("input_index", "kernel"), [(0, "conv_input"), (1, "conv_weight"), (2, "conv_bias")]
)
def test_backward_computes_only_requested_gradient(input_index, kernel):
    case = CASES["conv2d grouped"]
    inputs = case.make_inputs()
    loss = case.call(*inputs).sum()
    assert profile_kernel_names(lambda: torch.autograd.grad(loss, inputs[input_index])) == {kernel}
    inputs = [x.detach().requires_grad_(i == input_index) for i, x in enumerate(inputs)]
    assert profile_kernel_names(case.call(*inputs).sum().backward) == {kernel}


def test_max_pool_saves_int32_indices_only_for_backward():
    x, saved = torch.randn(1, 2, 4, 4), []
    assert profile_kernel_names(lambda: VF.max_pool2d(x, 2)) == {"select"}
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        VF.max_pool2d(x.requires_grad_(), 2)
    assert [(t.dtype, t.shape) for t in saved] == [(torch.int32, (1, 2, 2, 2))]


def test_unfold_and_fold_pass_complex_gradcheck():
    x = torch.randn(1, 2, 5, dtype=torch.complex128, requires_grad=True)
    assert torch.autograd.gradcheck(
        lambda x: VF.fold(VF.unfold(x.conj(), (2,)).conj(), (5,), 2), x, check_forward_ad=True
    )


def test_fold_weights_pass_gradcheck():
    patches = torch.randn(1, 3, 3, dtype=torch.float64, requires_grad=True)
    weights = torch.rand(3, dtype=torch.float64).add(0.5).requires_grad_()
    assert torch.autograd.gradcheck(lambda p, w: VF.fold(p, (5,), 3, weights=w), (patches, weights))


@pytest.mark.parametrize("factor", [1.2, 2.3])
@pytest.mark.parametrize("shape", [(1, 2, 3), (1, 1, 3, 2, 3)], ids=str)
def test_nearest_interpolate_passes_gradcheck(shape, factor):
    x = torch.randn(shape, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda x: VF.interpolate(x, scale_factor=factor), x)
