"""Signatures, dtypes, memory formats and tensor classes match the native ops."""

import inspect
import itertools

import pytest
import torch
import torch.nn.functional as F
import voxwin_torch as vt
import voxwin_torch.functional as VF
from pytorch.cases import each_case, make_native_and_converted, run_with_gradients, to_channels_last
from torch import nn
from torch.testing import assert_close
from voxwin_torch import dispatch

each_rank = pytest.mark.parametrize("rank", [1, 2, 3])


def make_native_calls(module, rank):
    def get_op(name):
        return getattr(module, f"{name}{rank}d")

    def bind_weight(name):
        return lambda x: get_op(name)(x, torch.full((4, 4, *[2] * rank), 0.25, dtype=x.dtype))

    return {
        "conv": bind_weight("conv"),
        "conv_transpose": bind_weight("conv_transpose"),
        "max": lambda x: get_op("max_pool")(x, 2),
        "max with indices": lambda x: get_op("max_pool")(x, 2, return_indices=True),
        "avg": lambda x: get_op("avg_pool")(x, 2),
        "lp": lambda x: get_op("lp_pool")(x, 2, 2),
        "adaptive max": lambda x: get_op("adaptive_max_pool")(x, 3),
        "adaptive max with indices": lambda x: get_op("adaptive_max_pool")(x, 3, True),
        "adaptive avg": lambda x: get_op("adaptive_avg_pool")(x, 3),
        "global avg": lambda x: get_op("adaptive_avg_pool")(x, 1),
        "unpool": lambda x: get_op("max_unpool")(*get_op("max_pool")(x, 2, return_indices=True), 2),
        **({"fold": lambda x: module.fold(module.unfold(x, 2), 6, 2)} if rank == 2 else {}),
    }


def get_traits(out):
    if isinstance(out, tuple):
        return [get_traits(part) for part in out]
    return out.dtype, out.shape, out.is_contiguous(), out.movedim(1, -1).is_contiguous()


def assert_native_traits(rank, x):
    for name, native in make_native_calls(F, rank).items():
        assert get_traits(make_native_calls(VF, rank)[name](x)) == get_traits(native(x)), name


@each_rank
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_memory_formats_match_native(rank, dtype):
    for batch, last, grad in itertools.product([1, 2], [False, True], [False, True]):
        x = torch.rand(batch, 4, *[6] * rank).to(dtype).requires_grad_(grad)
        assert_native_traits(rank, to_channels_last(x) if last else x)
    assert_native_traits(rank, x[0])


@each_rank
@pytest.mark.parametrize("mode", ["reflect", "replicate", "circular"])
def test_memory_formats_match_native_with_padding_mode(rank, mode):
    layer = getattr(nn, f"Conv{rank}d")(4, 4, 3, padding=1, padding_mode=mode)
    x = to_channels_last(torch.randn(2, 4, *[6] * rank))
    assert get_traits(layer(x)) == get_traits(vt.convert(layer)(x))


@each_rank
@pytest.mark.parametrize("name", ["conv", "conv_transpose"])
def test_conv_weight_sets_result_format_and_gradient_strides(rank, name):
    formats = {2: torch.channels_last, 3: torch.channels_last_3d}
    for channels, window in itertools.product([1, 4], [1, 3]):
        weight = torch.randn(
            channels if "transpose" in name else 4,
            4 if "transpose" in name else channels,
            *[window] * rank,
        )
        weight = weight.to(memory_format=formats[rank]) if rank > 1 else to_channels_last(weight)
        x = torch.randn(2, channels, *[6] * rank)
        actual, native = (getattr(module, f"{name}{rank}d") for module in (VF, F))
        out, grad = run_with_gradients(
            lambda w, x=x, actual=actual: actual(x, w), [weight.requires_grad_()]
        )
        assert get_traits(out) == get_traits(native(x, weight))
        assert rank == 1 or grad.stride() == weight.stride()


@each_rank
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast_picks_native_dtypes(rank, dtype):
    with torch.autocast("cpu", dtype):
        for input_dtype in (torch.float32, torch.float64, dtype):
            assert_native_traits(rank, torch.rand(2, 4, *[6] * rank).to(input_dtype))


def test_autocast_training_step_matches_native():
    x, steps = torch.randn(2, 1, 6, 6, 6), []
    for model in make_native_and_converted():
        with torch.autocast("cpu"):
            out = model(x)
        out.float().square().mean().backward()
        steps.append([out, *[parameter.grad for parameter in model.parameters()]])
    assert_close(*steps, rtol=2**-5, atol=2**-8)  # bfloat16 keeps 8 bits, through four layers


@each_case
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_half_precision_is_computed_in_float32(case, dtype):
    inputs = case.make_inputs(dtype)
    out, *grads = run_with_gradients(case.call, inputs)
    assert_close(out, case.call(*[x.float() for x in inputs]).to(dtype))
    assert all(grad.dtype == dtype and grad.isfinite().all() for grad in grads)


@each_case
def test_outputs_and_inputs_are_resizable_base_tensors(case):
    inputs = case.make_inputs(torch.float32, requires_grad=False)
    out = case.call(*inputs)
    assert type(out) is torch.Tensor and out.untyped_storage().nbytes() == out.nbytes
    for tensor in (out, *inputs):
        assert tensor.resize_(10_000).numel() == 10_000


def list_positional_parameters(function):
    parameters = inspect.signature(function).parameters.values()
    return [(p.name, p.default) for p in parameters if p.kind != p.KEYWORD_ONLY]


@pytest.mark.parametrize(
    "name", [name for name in vt.__all__ if hasattr(nn, name) and name[0].isupper()]
)
def test_layer_signatures_match_native(name):
    actual, native = getattr(vt, name), getattr(nn, name)
    assert issubclass(actual, native)
    for method in ("__init__", "forward"):
        expected = list_positional_parameters(getattr(native, method))
        assert list_positional_parameters(getattr(actual, method))[: len(expected)] == expected


@each_rank
def test_function_signatures_match_native(rank):
    for name in ("lp_pool{}d", "max_unpool{}d", "adaptive_avg_pool{}d", "unfold", "fold"):
        native = getattr(F, name.format(rank))
        if inspect.isfunction(native):
            assert list_positional_parameters(
                getattr(VF, name.format(rank))
            ) == list_positional_parameters(native)
    for name in (f"max_pool{rank}d", f"adaptive_max_pool{rank}d"):
        assert list_positional_parameters(getattr(VF, name)) == list_positional_parameters(
            getattr(F, f"{name}_with_indices")
        )
    for name in (f"conv{rank}d", f"conv_transpose{rank}d", f"avg_pool{rank}d"):
        schema = torch._C._jit_get_schemas_for_operator(f"aten::{name}")[0]
        expected = ["input", *[argument.name for argument in schema.arguments[1:]]]
        assert [name for name, _ in list_positional_parameters(getattr(VF, name))][
            : len(expected)
        ] == expected


def test_max_pool_accepts_native_argument_forms():
    x, size = torch.randn(1, 2, 6, 6), torch.tensor(2)
    for window, stride in [((2,), ()), ([2, 3], []), (x.shape[:2], None), ((size, size), [1])]:
        assert_close(
            VF.max_pool2d(input=x, kernel_size=window, stride=stride),
            F.max_pool2d(x, window, stride),
        )


def test_weight_subclass_receives_native_op():
    class Doubling(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            out = super().__torch_function__(function, types, args, kwargs)
            return out * 2 if function is F.conv1d else out

    x, weight = torch.randn(1, 1, 5), torch.randn(1, 1, 3)
    assert_close(
        VF.conv1d(x, weight.as_subclass(Doubling)).tolist(), (F.conv1d(x, weight) * 2).tolist()
    )


def test_mkldnn_and_quantized_tensors_fall_back():
    x = torch.rand(1, 2, 4, 4)
    assert_close(VF.max_pool2d(x.to_mkldnn(), 2).to_dense(), F.max_pool2d(x, 2))
    quantized = torch.quantize_per_tensor(x, 0.01, 0, torch.quint8)
    for name in ("max_pool2d", "avg_pool2d", "adaptive_avg_pool2d"):
        assert getattr(VF, name)(quantized, 2).equal(getattr(F, name)(quantized, 2))


def test_default_device_does_not_affect_results():
    x = torch.randn(1, 1, 4)
    with torch.device("meta"):
        out = VF.max_pool1d(x, 2)
    assert_close(out, F.max_pool1d(x, 2))


def count_cache_misses(monkeypatch, layer_count):
    """The cache misses in the last of four passes over ``layer_count`` distinct calls."""
    misses = []
    monkeypatch.setattr(dispatch, "_cache", {})

    def builder(layer):
        misses.append(layer)
        return layer

    for _ in range(4):
        misses.clear()
        for layer in range(layer_count):
            assert dispatch.call_cached(builder, (), (layer,)) == layer
    assert len(dispatch._cache) <= dispatch.CACHE_SIZE
    return len(misses)


def test_call_cache_holds_thousands_of_entries(monkeypatch):
    assert count_cache_misses(monkeypatch, 10_000) == 0


def test_call_cache_is_bounded_without_thrashing(monkeypatch):
    monkeypatch.setattr(dispatch, "CACHE_SIZE", 1000)
    assert 0 < count_cache_misses(monkeypatch, 1100) < 400
