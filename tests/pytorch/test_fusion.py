"""``torch.compile(model, backend="voxwin")`` matches the native model."""

import copy
import importlib.metadata
import logging
import pathlib
import pickle
import tomllib
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
import voxwin_torch as vt
from pytorch.random_models import RandomModel
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode
from voxwin_torch import compiler


@pytest.fixture(autouse=True)
def reset_compiler_and_disable_grad():
    torch.compiler.reset()
    with torch.no_grad():
        yield


def compile_fused(model, **options):
    return torch.compile(model, backend=compiler.backend, **options)


def assert_matches(actual, expected, tolerance=1e-4):
    if not isinstance(expected, torch.Tensor):
        for pair in zip(actual, expected, strict=True):
            assert_matches(*pair, tolerance)
        return
    atol = tolerance * expected.detach().nan_to_num(0, 0, 0).abs().max().clamp(min=1e-2).item()
    assert_close(actual, expected, rtol=0, atol=atol, equal_nan=True)
    assert actual.is_contiguous() == expected.is_contiguous()
    assert actual.movedim(1, -1).is_contiguous() == expected.movedim(1, -1).is_contiguous()


def list_fallback_ops(model, *args):
    lines = vt.explain(model, *args).splitlines()
    return [line.split()[1] for line in lines if line.startswith("PyTorch")]


class UNet(nn.Module):
    def __init__(self, norm=lambda width: nn.InstanceNorm2d(width, affine=True)):
        super().__init__()

        def make_block(channels, width, stride=1):
            conv = nn.Conv2d(channels, width, 3, stride, 1)
            return nn.Sequential(conv, norm(width), nn.LeakyReLU(inplace=True))

        self.fine, self.coarse, self.decode = (
            make_block(3, 8),
            make_block(8, 8, 2),
            make_block(16, 4),
        )

    def forward(self, x):
        skip = self.fine(x)
        return self.decode(torch.cat([F.interpolate(self.coarse(skip), skip.shape[2:]), skip], 1))


def make_image(*sizes):
    return torch.randn(2, 3, *(sizes or (10, 12)))


def test_entry_point_loads_backend():
    project = tomllib.loads((pathlib.Path(__file__).parents[2] / "pyproject.toml").read_text())
    value = project["project"]["entry-points"]["torch_dynamo_backends"]["voxwin"]
    assert importlib.metadata.EntryPoint("voxwin", value, "").load() is compiler.backend


@pytest.mark.parametrize(
    "seed", [*range(16), *[pytest.param(seed, marks=pytest.mark.slow) for seed in range(16, 300)]]
)
def test_random_model_matches_native(seed):
    model = RandomModel(seed)
    x = torch.randn(model.shape)
    fused_x, native_x = x.clone(), x.clone()
    actual, expected = compile_fused(model, dynamic=seed % 8 == 7)(fused_x), model(native_x)
    assert_matches([fused_x, *actual], [native_x, *expected])

    def get_alias_matrix(tensors):
        return [[a.data_ptr() == b.data_ptr() for a in tensors] for b in tensors]

    assert get_alias_matrix([fused_x, *actual]) == get_alias_matrix([native_x, *expected])


@pytest.mark.parametrize("norm", [nn.BatchNorm2d, nn.InstanceNorm2d, lambda c: nn.GroupNorm(2, c)])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_unet_fuses_fully_and_keeps_native_layout(norm, layout):
    model, x = UNet(norm).eval(), make_image().to(memory_format=layout)
    assert vt.explain(model, x).startswith("Fused: convolutions: 3, other passes: ")
    assert list_fallback_ops(model, x) == []
    assert_matches(compile_fused(model)(x), model(x))


def test_converted_model_fuses():
    native, x = UNet().eval(), make_image()
    model = vt.convert(copy.deepcopy(native))
    assert list_fallback_ops(model, x) == []
    assert_matches(compile_fused(model)(x), native(x))


def test_exported_model_fuses():
    native, x = UNet(nn.BatchNorm2d).eval(), make_image()
    model = torch.export.export(native, (x,)).module()
    assert list_fallback_ops(model, x) == []
    assert_matches(compile_fused(model)(x), native(x))


def test_jit_isinstance_causes_no_graph_break():
    conv, is_instance = nn.Conv2d(3, 3, 1), getattr(torch.jit, "isinstance", isinstance)

    def model(x):
        return conv(y) if is_instance(y := conv(x), torch.Tensor) else None

    assert vt.explain(model, make_image()).count("Fused") == 1


def test_bf16_conv_falls_back_with_matrix_units(monkeypatch):
    monkeypatch.setattr("voxwin.ops.fallback.get_cpu_flags", lambda: {"amx_bf16"})
    model = nn.Sequential(nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Conv2d(16, 16, 3)).bfloat16()
    assert list_fallback_ops(model, make_image().bfloat16()) == ["conv2d"]


def test_small_calls_with_gradients_fall_back(shipped_thresholds, executed_ops):
    with torch.enable_grad():
        assert compile_fused(UNet(nn.BatchNorm2d))(make_image()).requires_grad and not executed_ops


def test_parameter_updates_apply_without_overwriting_results():
    model, x = UNet(nn.BatchNorm2d).eval(), make_image()
    compiled, pairs = compile_fused(model), []
    for change in (
        lambda: None,
        lambda: model.fine[0].weight.data.mul_(2),
        lambda: model.coarse[1].running_var.numpy().fill(3),
        lambda: setattr(model.decode[0].bias, "data", torch.randn(4)),
        lambda: model.load_state_dict(UNet(nn.BatchNorm2d).state_dict()),
    ):
        change()
        pairs.append((compiled(x), model(x)))
    assert_matches(*zip(*pairs, strict=True))


def test_nan_propagation_matches_native():
    x = make_image()
    x[0, 1, 2, 3] = torch.nan
    for model in UNet().eval(), UNet(nn.BatchNorm2d).eval():
        assert_matches(compile_fused(model)(x), model(x))


def test_changing_shapes_compile_twice():
    model, graphs = UNet().eval(), []
    compiled = torch.compile(model, backend=lambda *a: graphs.append(a) or compiler.backend(*a))
    for sizes in (10, 12), (11, 9), (16, 20), (7, 13), (10, 12), (21, 5):
        assert_matches(compiled(x := make_image(*sizes)), model(x))
    assert len(graphs) == 2


def test_fallback_for_one_size_does_not_affect_other_sizes():
    conv = nn.Conv2d(3, 3, 3)

    def model(x):
        return conv(F.pad(conv(x), (0, 12 - x.shape[3]))).view(2, -1)

    compiled = compile_fused(model, dynamic=True)
    for width in 8, 15, 9:
        with compiler.capture_explanation() as lines:
            assert_matches(compiled(x := make_image(10, width)), model(x))
        assert lines[0].startswith("Fused" if width < 12 else "PyTorch: partition")


def test_zero_initialized_sum_and_uncommon_overloads_match_native():
    conv = nn.Conv2d(3, 3, 1)

    def model(x):
        total, y = 0, conv(x)
        total += y
        total += torch.ops.aten.elu(conv(y), 1.5, 2)
        return total, y, torch.concatenate([2 - y, 1 / y.sigmoid()], axis=1)

    assert_matches(compile_fused(model)(x := make_image()), model(x))


def test_compiled_model_is_thread_safe():
    model, inputs = UNet().eval(), [make_image(40, 40) for _ in range(8)]
    compiled = torch.no_grad()(compile_fused(model))
    expected = list(map(compiled, inputs))
    with ThreadPoolExecutor(4) as pool:
        assert_close(list(pool.map(compiled, inputs)), expected, rtol=0, atol=0)


def test_transformer_with_conv_stem_and_graph_break_matches_native():
    stem, encoder = UNet().eval(), nn.TransformerEncoderLayer(4, 2, 8, batch_first=True).eval()

    def model(x):
        features = stem(x)
        if features.sum() > 0:
            features = F.max_pool2d(features, 2).relu()
        return encoder(features.flatten(2).transpose(1, 2)), features

    assert_matches(compile_fused(model)(x := make_image()), model(x))
    assert vt.explain(model, x).count("Fused") == 2


def test_writes_to_inputs_weights_and_views_keep_order():
    def model(x, weight):
        y = F.conv2d(x, weight, padding=1)
        x.mul_(2)
        z = F.conv2d(x, weight, padding=1).relu_()
        weight[0] = 1
        y.view(-1)[:5] = 0
        x += F.conv2d(y, weight, padding=1)
        return y, F.dropout(z, training=False).add_(1), z

    fused_args = make_image(), torch.randn(3, 3, 3, 3)
    native_args = copy.deepcopy(fused_args)
    assert_matches(
        [*compile_fused(model)(*fused_args), *fused_args], [*model(*native_args), *native_args]
    )


def test_tensor_between_partitions_has_native_layout():
    conv, linear = nn.Conv2d(3, 8, 3), nn.Linear(8, 8)

    def model(x):
        y = conv(x).relu()
        gate = linear(F.adaptive_avg_pool2d(y, 1).view(2, 8)).sigmoid().view(2, 8, 1, 1)
        return F.max_pool2d(y * gate, 2).view(2, -1)

    assert_matches(compile_fused(model)(x := make_image()), model(x))


def test_training_mode_matches_native_statistics_and_dropout():
    native = nn.Sequential(UNet(nn.BatchNorm2d), nn.Dropout(), nn.Conv2d(4, 2, 1))
    model, x = copy.deepcopy(native), make_image()
    results = [
        (torch.manual_seed(1), function(x))[1] for function in (compile_fused(model), native)
    ]
    assert_matches(*results)
    assert_close(model.state_dict(), native.state_dict())


@pytest.mark.parametrize("checkpointed", [False, True])
def test_backward_runs_on_voxwin_kernels(checkpointed, executed_ops):
    native, x = UNet(lambda width: nn.GroupNorm(2, width)), make_image()
    native.fine.requires_grad_(False)
    model = copy.deepcopy(native)
    call = (lambda x: checkpoint(model, x, use_reentrant=False)) if checkpointed else model
    with torch.enable_grad():
        native(x).square().sum().backward()
        compile_fused(call)(x).square().sum().backward()
    for actual, expected in zip(model.parameters(), native.parameters(), strict=True):
        assert_close(actual.grad, expected.grad, rtol=1e-3, atol=1e-3)
    assert {"conv", "conv_input", "conv_weight"} <= {name for name, *_ in executed_ops}


def test_forward_ad_and_dispatch_modes_see_each_op():
    model, x = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Tanh(), nn.AvgPool2d(2)), make_image()

    def compute_jvp(x):
        return torch.func.jvp(model, (x,), (torch.ones_like(x),))[1]

    assert_close(compile_fused(compute_jvp)(x), compute_jvp(x), rtol=1e-3, atol=1e-3)
    counts = []
    for function in compile_fused(model), model:
        with FlopCounterMode(display=False) as counter:
            function(x)
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1]


def test_autocast_dtypes_match_native():
    model, x = UNet().eval(), make_image()
    with torch.autocast("cpu"):
        assert list_fallback_ops(model, x) == []
        assert_matches(compile_fused(model)(x), model(x), 3e-2)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-11), (torch.bfloat16, 3e-2)])
def test_float64_and_bfloat16_match_native(dtype, tolerance):
    model, x = UNet().to(dtype).eval(), make_image().to(dtype)
    assert_matches(compile_fused(model)(x), model(x), tolerance)


def test_unsupported_calls_fall_back_correctly():
    conv = nn.Conv2d(3, 2, 3)
    for model, x in [
        (conv, torch.randn(0, 3, 5, 5)),
        (conv, torch.randn(3, 5, 5)),
        (nn.ConvTranspose3d(3, 2, 1, 2, 1, (1, 0, 0)), torch.randn(2, 3, 1, 4, 4)),
        (nn.Conv2d(3, 2, 3, dtype=torch.cfloat), make_image().cfloat()),
        (lambda x: F.max_pool2d(x, 2, return_indices=True), make_image()),
        (lambda x: F.max_pool2d(x, 2) + 1, make_image().mul(9).long()),
        (lambda x: F.interpolate(conv(x), scale_factor=2, mode="bicubic"), make_image()),
        (lambda x: conv(x).half().float() * (conv(x) > 0), make_image()),
    ]:
        assert_close(compile_fused(model)(x), model(x), rtol=2e-3, atol=1e-5)
    assert compile_fused(conv.to("meta"))(make_image().to("meta")).is_meta


def test_invalid_operands_raise():
    conv = nn.Conv2d(3, 2, 3)
    compiled = compile_fused(conv)
    with pytest.raises(RuntimeError):
        compiled(make_image().bfloat16())
    compiled(x := make_image())
    conv.weight.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="storage"):
        compiled(x)


def test_direct_method_option_is_applied():
    conv, x = nn.Conv2d(64, 64, 3), torch.randn(1, 64, 40, 40)
    expected = vt.functional.conv2d(x, conv.weight, conv.bias, method="direct")
    assert_close(compile_fused(conv, options={"method": "direct"})(x), expected, rtol=0, atol=0)


def test_explain_lists_fallback_ops_with_reasons():
    model = nn.Sequential(UNet(), nn.Softmax(1), nn.Conv2d(4, 4, 1), nn.Dropout())
    text = vt.explain(model, make_image())
    assert "instance_norm > leaky_relu > upsample 2x2" in text
    assert "PyTorch: softmax" in text and "it draws random numbers" in text


class TestFuseCalls:
    @pytest.mark.skipif(torch.__version__ < "2.10", reason="needs torch.compile")
    def test_outermost_calls_without_gradients_are_fused_and_counted(self, executed_ops):
        model, x = UNet().eval(), make_image()
        expected, before = model(x), (repr(model), list(model.state_dict()), set(vars(model)))
        with vt.enable(), vt.fuse_calls():
            assert_matches(model(x=x), expected)
            assert vt.call_counts() == (7, 0) and not executed_ops
            assert (repr(model), list(model.state_dict()), set(vars(model))) == before
            assert_matches(pickle.loads(pickle.dumps(model))(x), expected)
            with torch.enable_grad():
                assert model(x).requires_grad and executed_ops
        counts = vt.call_counts()
        model(x)
        assert vt.call_counts() == counts

    def test_hooks_run_once(self):
        model, outputs = UNet().eval(), []
        for module in model, model.coarse:
            module.register_forward_hook(lambda module, args, out: outputs.append(out))
        model(x := make_image())
        with vt.fuse_calls():
            model(x)
        assert_matches(outputs[2:], outputs[:2])

    def test_untraceable_model_runs_once_without_warnings(self, caplog, monkeypatch):
        class Untraceable(UNet):
            def forward(self, x):
                x.add_(1)
                return super().forward(x) * float(x.numpy().tobytes()[0] + x.max().item())

        def fail(*args):
            raise AssertionError

        model, x = Untraceable().eval(), make_image()
        monkeypatch.setattr(logging.getLogger("torch._dynamo"), "propagate", True)
        monkeypatch.setattr(compiler.program, "partition_graph", fail)
        with vt.fuse_calls():
            actual = model(x.clone())
        assert_matches(actual, model(x))
        assert not [record for record in caplog.records if record.levelno >= logging.WARNING]

    def test_invalid_call_raises_native_error(self):
        with vt.fuse_calls(), pytest.raises(RuntimeError, match=r"^Given groups=1, weight of size"):
            UNet()(torch.randn(1, 2, 8, 8))

    def test_export_and_user_compile_still_work(self):
        model, x = UNet().eval(), make_image()
        expected = model(x)
        with vt.fuse_calls():
            assert_matches(torch.compile(model, backend="eager")(x), expected)
            assert_matches(torch.export.export(model, (x,)).module()(x), expected)
