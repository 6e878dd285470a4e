import copy
import io
import pathlib
import pickle

import pytest
import torch
import voxwin_torch as vt
import voxwin_torch.functional as VF
from pytorch.cases import UNet, assert_same_training_step, make_native_and_converted
from pytorch.stored_layers import PaddedConv
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune
from torch.testing import assert_close

NATIVE_ARGUMENTS = {
    "Conv": (2, 4, 3, 2, 2, 2, 2, True, "circular"),
    "ConvTranspose": (2, 4, 3, 2, 1, 1, 2, True, 2),
    "MaxPool": (3, 2, 1, 2, True, True),
    "AvgPool": (3, 2, 1, True, False),
    "LPPool": (2, 3, 2, True),
    "AdaptiveMaxPool": (4, True),
    "AdaptiveAvgPool": (4,),
    "MaxUnpool": (3, 2, 1),
}


def iterate_native_layers():
    for kind, arguments in NATIVE_ARGUMENTS.items():
        for rank in (1, 2, 3):
            x = torch.randn(2, 2, *[6] * rank)
            pool = getattr(nn, f"MaxPool{rank}d")(3, 2, 1, return_indices=True)
            yield f"{kind}{rank}d", arguments, (*pool(x), x.shape) if kind == "MaxUnpool" else (x,)
    yield "Unfold", (2, 2, 1, 3), (torch.randn(2, 2, 6, 6),)
    yield "Fold", (6, 2, 2, 1, 3), (torch.randn(2, 8, 4),)
    yield "Conv2d", (2, 2, (2, 3), 1, "same", 1, 1, False, "reflect"), (torch.randn(2, 6, 6),)
    yield "AvgPool2d", (2, None, 0, False, True, 3), (torch.randn(2, 6, 6),)
    yield "ConvTranspose2d", (2, 2, 3, 3), (torch.randn(2, 4, 4), (13, 14))


LAYERS = list(iterate_native_layers())


@pytest.mark.parametrize(("name", "arguments", "inputs"), LAYERS, ids=[case[0] for case in LAYERS])
def test_built_converted_and_reverted_layers_match_native(name, arguments, inputs):
    native, built = getattr(nn, name)(*arguments), getattr(vt, name)(*arguments)
    built.load_state_dict(native.state_dict())
    converted = vt.convert(copy.deepcopy(native))
    for layer in (built, converted):
        assert type(layer) is getattr(vt, name) and repr(layer) == repr(native)
        assert_close(layer(*inputs), native(*inputs))
        assert_close(pickle.loads(pickle.dumps(layer))(*inputs), native(*inputs))
        assert type(vt.revert(layer)) is type(native) and vars(layer).keys() == vars(native).keys()
        assert_close(layer(*inputs), native(*inputs))


EXTENDED = [
    (vt.Conv2d(2, 2, 3, 2, "same", bias=False), None),
    (vt.Conv2d(2, 2, 3, 1, ((0, 2), 1), padding_mode="symmetric"), None),
    (vt.ConvTranspose2d(2, 2, 3, 2, "same"), None),
    (vt.MaxPool2d(2, rounding="round"), lambda x: VF.max_pool2d(x, 2, rounding="round")),
    (vt.MaxPool2d(2, padding=2), lambda x: VF.max_pool2d(x, 2, padding=2)),
    (vt.MinPool2d(3, 1), lambda x: -VF.max_pool2d(-x, 3, 1)),
    (vt.MedianPool2d(3, 2, "same"), lambda x: VF.median_pool2d(x, 3, 2, "same")),
    (vt.AvgPool1d(3, padding="same"), lambda x: VF.avg_pool1d(x, 3, padding="same")),
    (vt.AvgPool1d(2, divisor_override=1), lambda x: 2 * VF.avg_pool1d(x, 2)),
    (vt.AvgPool2d(2, dilation=2), lambda x: VF.avg_pool2d(x, 2, dilation=2)),
    (vt.LPPool2d(2, 3, padding="full"), lambda x: VF.lp_pool2d(x, 2, 3, padding="full")),
    (vt.MaxPool2d(3, 1, 1, border="zeros"), lambda x: VF.max_pool2d(x, 3, 1, 1, border="zeros")),
    (vt.AvgPool2d(3, 1, 1, border="wrap"), lambda x: VF.avg_pool2d(x, 3, 1, 1, border="circular")),
    (vt.LPPool2d(2, 3, skip_nan=True), lambda x: VF.lp_pool2d(x, 2, 3)),
    (vt.Unfold((2,)), lambda x: VF.unfold(x, (2,))),
    (
        vt.Unfold(3, 1, 1, padding_mode="reflect"),
        lambda x: VF.unfold(x, 3, 1, 1, padding_mode="reflect"),
    ),
    (vt.Fold((9,), 5, reduce="mean"), lambda x: VF.fold(x, (9,), 5, reduce="mean")),
    (vt.Fold((9,), 5, weights=torch.ones(5)), lambda x: VF.fold(x, (9,), 5, reduce="mean")),
    (vt.Fold((9,), 5, weights="hann"), lambda x: VF.fold(x, (9,), 5, weights="hann")),
]


@pytest.mark.parametrize(("layer", "call"), EXTENDED, ids=[repr(case[0]) for case in EXTENDED])
def test_revert_preserves_layer_with_extension(layer, call):
    x = torch.randn(2, 5, 5)
    if call is None:
        conv = VF.conv_transpose2d if layer.transposed else VF.conv2d
        args = (layer.weight, layer.bias, layer.stride, layer.padding)
        expected = conv(x, *args, padding_mode=layer.padding_mode)
    else:
        expected = call(x)
    assert_close(vt.revert(copy.deepcopy(layer))(x), expected)


def test_conv_transpose_output_size_supports_named_padding():
    layer, x = vt.ConvTranspose1d(1, 1, 3, 2, "causal"), torch.ones(1, 1, 4)
    assert layer(x, (8,)).shape == (1, 1, 8)
    with pytest.raises(ValueError, match="axis 0 must be from 7 to 8, got 9"):
        layer(x, (9,))


def test_convert_preserves_parameters_hooks_sharing_and_optimizer():
    first, second = nn.Conv1d(2, 2, 3), nn.Conv1d(2, 2, 3)
    second.weight = first.weight
    model, hook_calls = nn.Sequential(first, second, first).eval(), []
    handle = second.register_forward_hook(lambda *args: hook_calls.append("forward"))
    second.register_full_backward_hook(lambda *args: hook_calls.append("backward"))
    optimizer, parameters = torch.optim.SGD(model.parameters(), 0.1), list(model.parameters())
    before = first.weight.detach().clone()

    assert vt.convert(model) is model and vt.convert(model)[0] is model[2] is first
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    assert second.weight is first.weight and not first.training
    model(torch.randn(1, 2, 9)).sum().backward()
    optimizer.step()
    assert hook_calls == ["forward", "backward"] and not first.weight.equal(before)
    handle.remove()
    model(torch.randn(1, 2, 9))
    assert len(hook_calls) == 2


@pytest.mark.parametrize(
    "wrap",
    [
        parametrizations.weight_norm,
        parametrizations.spectral_norm,
        nn.utils.spectral_norm,
        lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
    ],
)
def test_convert_supports_reparametrized_weights(wrap):
    layer, x = wrap(nn.Conv2d(2, 3, 3)).eval(), torch.randn(1, 2, 5, 5)
    expected, keys = layer(x), list(layer.state_dict())
    assert isinstance(vt.convert(layer), vt.Conv2d) and list(layer.state_dict()) == keys
    assert_close(layer(x), expected)
    assert not isinstance(vt.revert(layer), vt.Conv2d)
    assert_close(layer(x), expected)


def test_convert_parametrized_copy_does_not_change_original():
    original = parametrizations.weight_norm(nn.Conv1d(2, 3, 3))
    converted, x = vt.convert(copy.deepcopy(original)), torch.randn(1, 2, 5)
    assert_same_training_step(copy.deepcopy(converted), original, x)
    parametrize.remove_parametrizations(converted, "weight")
    assert type(converted) is vt.Conv1d and not isinstance(original, vt.Conv1d)
    assert_close(converted(x), original(x))


class Standardized(nn.Conv1d):
    def forward(self, x):
        return self._conv_forward(x, self.weight - self.weight.mean(), self.bias)


def test_report_lists_skipped_layers_with_reasons():
    patched, tagged = nn.Conv1d(2, 2, 1), nn.AvgPool1d(2)
    patched.forward, tagged.dilation = torch.sin, 2
    model = nn.Sequential(
        nn.MaxPool1d(2), Standardized(2, 2, 3), patched, tagged, nn.LazyConv1d(2, 1), nn.ReLU()
    )
    assert vt.report(model).left["0"] == "convert has not been called on it"
    report = vt.report(vt.convert(model))
    assert report.converted == ["0"]
    assert str(report).splitlines() == [
        "1 converted, 4 left",
        "  1: its class Standardized overrides forward",
        "  2: its forward was replaced",
        "  3: its own attribute 'dilation' would be read as an option",
        "  4: it is lazy; convert again after its first call",
        "voxwin_torch.enable() reaches what convert cannot, and functional calls",
    ]
    x = torch.randn(1, 2, 16)
    out = model(x)
    assert vt.report(vt.convert(model)).converted == ["0", "4"]
    assert_close(vt.revert(model)(x), out)


def test_convert_preserves_output_of_edited_layer():
    x = torch.randn(1, 1, 9)
    for edits in [
        {"padding_mode": "circular"},
        {"padding": (2,), "stride": (2,)},
        {"padding": (2,), "padding_mode": "reflect"},
        {"_rank": 8},
    ]:
        layer = nn.Conv1d(1, 1, 3, padding=1)
        vars(layer).update(edits)
        expected = layer(x)
        assert_close(vt.convert(layer)(x), expected)


def test_revert_skips_subclass_of_voxwin_layer():
    class Doubled(vt.MaxPool1d):
        def forward(self, x):
            return 2 * super().forward(x)

    assert vt.revert(Doubled(2))(torch.ones(1, 2)).item() == 2


def test_convert_passes_direct_method_to_every_kernel(executed_ops):
    model = vt.convert(UNet(), method="direct")
    vt.convert(copy.deepcopy(model))(torch.randn(1, 1, 6, 6, 6)).sum().backward()
    methods = {(name, params.method) for name, params, _ in executed_ops if "conv" in name}
    assert methods == {(f"conv{form}", "direct") for form in ("", "_input", "_weight", "_bias")}
    assert not hasattr(vt.revert(model).head, "method")


def test_conv_sees_in_place_weight_updates():
    layer, x = vt.Conv3d(16, 16, 3, bias=False), torch.randn(1, 16, 10, 10, 10)
    before = layer(x)
    layer.weight.data.mul_(2)
    assert_close(layer(x), 2 * before)
    layer.weight.detach().numpy()[...] = 0
    assert not layer(x).any()


def test_deepcopy_and_torch_save_round_trip():
    model, x, saved = make_native_and_converted()[1], torch.randn(1, 1, 6, 6, 6), io.BytesIO()
    torch.save(model, saved)
    saved.seek(0)
    for clone in (copy.deepcopy(model), torch.load(saved, weights_only=False)):
        assert vt.report(clone) == vt.report(model) and clone.head.weight is not model.head.weight
        assert clone(x).equal(model(x))
    assert pickle.loads(pickle.dumps(VF.conv3d)) is VF.conv3d


def test_load_model_saved_by_0_1():
    stored = torch.load(pathlib.Path(__file__).with_name("model-0.1.pt"), weights_only=False)
    assert stored["model"][0].method == "direct"
    assert_close(stored["model"](stored["input"]), stored["output"])


def test_load_converted_model_saved_by_0_3():
    stored = torch.load(pathlib.Path(__file__).with_name("model-0.3.pt"), weights_only=False)
    model = stored["model"]
    assert_close(model(stored["input"]), stored["output"])
    assert isinstance(model[0], PaddedConv) and model[0].method == "direct"
    assert (model[7].border, model[8].skip_nan, model[11].rounding) == ("wrap", True, "ceil_keep")
    assert [layer._adopted for layer in model] == [True] * 7 + [False] * 5
    assert not vt.report(model).left and type(vt.revert(model)[0]) is PaddedConv


def test_converted_network_matches_native_loss_curve():
    x = torch.randn(2, 1, 8, 8, 8)
    labels, curves = (nn.functional.avg_pool3d(x, 3, 1, 1) > 0).long()[:, 0], []
    for model in make_native_and_converted():
        optimizer, curve = torch.optim.SGD(model.parameters(), 0.2, momentum=0.8), []
        for _ in range(30):
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(x), labels)
            loss.backward()
            optimizer.step()
            curve.append(loss.item())
        curves.append(curve)
    assert curves[0][-1] < curves[0][0] / 2
    assert curves[1] == pytest.approx(curves[0], rel=1e-4)


POINTWISE = [
    (nn.BatchNorm1d(4), 0),
    (nn.BatchNorm2d(4, momentum=None), 2),
    (nn.BatchNorm3d(4, affine=False, track_running_stats=False), 3),
    (nn.InstanceNorm1d(4), 1),
    (nn.InstanceNorm3d(4, affine=True, track_running_stats=True), 3),
    (nn.GroupNorm(2, 4), 2),
    (nn.Upsample(scale_factor=1.5), 3),
    (nn.Upsample((7, 4), mode="bilinear"), 2),
    (nn.UpsamplingBilinear2d(scale_factor=2), 2),
]


@pytest.mark.parametrize(("native", "rank"), POINTWISE, ids=[repr(case[0]) for case in POINTWISE])
def test_converted_norms_and_upsample_match_native(native, rank, executed_ops):
    native, x = copy.deepcopy(native), torch.randn(3, 4, *[5] * rank)
    layer = pickle.loads(pickle.dumps(vt.convert(copy.deepcopy(native))))
    assert vt.report(layer).converted == [""] and repr(layer) == repr(native)
    for training in True, True, False:
        assert_close(layer.train(training)(x), native.train(training)(x))
        assert_close(layer.state_dict(), native.state_dict())
    assert len(executed_ops) == 3
    assert type(vt.revert(layer)) is type(native) and vars(layer).keys() == vars(native).keys()


class Planar(nn.Conv3d):
    def __init__(self, channels):
        super().__init__(channels, channels, (1, 3, 3), padding=(0, 1, 1))


def make_pointwise_network():
    norms = nn.BatchNorm3d(4), nn.InstanceNorm3d(4, affine=True), nn.GroupNorm(2, 4)
    return nn.Sequential(Planar(4), *norms, nn.Upsample(scale_factor=2, mode="trilinear")).double()


CAPTURES = {
    "pickle": lambda model, x: pickle.loads(pickle.dumps(model)),
    "fx": lambda model, x: torch.fx.symbolic_trace(model),
    "export": lambda model, x: torch.export.export(model, (x,)).module(),
    "compile": lambda model, x: torch.compile(model, backend="aot_eager", fullgraph=True),
    "dynamic": lambda model, x: torch.compile(model, backend="eager", fullgraph=True, dynamic=True),
}


@pytest.mark.parametrize("capture", CAPTURES)
def test_captured_subclass_and_norms_match_native(capture, executed_ops):
    native, x = make_pointwise_network(), torch.randn(2, 4, 3, 5, 5, dtype=torch.float64)
    model = vt.convert(copy.deepcopy(native))
    assert len(vt.report(model).converted) == 5 and isinstance(model[0], Planar)
    captured = CAPTURES[capture](model, x)
    assert_same_training_step(captured, native, x)
    assert_close(list(captured.buffers()), list(native.buffers()))
    op_names = {name for name, *_ in executed_ops}
    assert (
        not op_names if capture == "export" else op_names >= {"conv", "norm_gradient", "resample"}
    )
    assert type(vt.revert(model)[0]) is Planar


def test_report_recommends_enable_for_captured_graph():
    model, x = nn.Sequential(nn.Conv1d(1, 1, 1)), torch.ones(1, 1, 4)
    program = torch.export.export(model, (x,))
    graphs = [program, program.module()]
    if torch.__version__ < "2.16":
        graphs.append(torch.jit.script(model))
    for graph in graphs:
        assert str(vt.report(graph)).splitlines() == [
            "0 converted, 1 left",
            "  (the model): it is an exported or scripted graph, which has no layers",
            "voxwin_torch.enable() reaches what convert cannot, and functional calls",
        ]
    assert "no kernel" in vt.report(vt.convert(nn.Upsample(4, mode="bicubic"))).left[""]
