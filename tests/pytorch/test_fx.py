"""torch.fx treats voxwin's layers like native ones."""

import copy
import importlib
import pickle

import pytest
import torch
import voxwin_torch as vt
import voxwin_torch.functional as VF
from pytorch.cases import Extensions, make_native_and_converted
from pytorch.test_conversion import LAYERS
from torch import fx, nn
from torch.ao import quantization
from torch.fx.experimental import optimization
from torch.nn.utils import parametrizations
from torch.testing import assert_close

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")

IMAGES = torch.linspace(-1, 1, 2 * 3 * 64).view(2, 3, 8, 8).sin()


class LayerWrapper(nn.Module):
    def __init__(self, layer, call):
        super().__init__()
        self.layer, self.call = layer, call

    def forward(self, x):
        return self.call(self.layer, x)


def make_block():
    layers = [nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2)]
    return vt.convert(nn.Sequential(*layers).eval())


@pytest.mark.parametrize(("name", "arguments", "inputs"), LAYERS, ids=[case[0] for case in LAYERS])
def test_every_layer_is_traced_as_leaf(name, arguments, inputs):
    model = LayerWrapper(getattr(vt, name)(*arguments), lambda layer, x: layer(x, *inputs[1:]))
    state = set(vars(model.layer))
    traced = fx.symbolic_trace(model)
    assert traced.layer is model.layer and set(vars(model.layer)) == state
    assert [node.target for node in traced.graph.nodes if "call" in node.op] == ["layer"]
    assert_close(traced(inputs[0]), model(inputs[0]))


def test_traced_graph_matches_native():
    native, converted = (fx.symbolic_trace(model) for model in make_native_and_converted())
    assert converted.code == native.code
    x = torch.randn(1, 1, 6, 6, 6)
    assert_close(pickle.loads(pickle.dumps(converted))(x), native(x))


def test_hooks_run_on_call_but_not_during_trace():
    model, shapes = make_block(), []
    model[0].register_forward_hook(lambda layer, args, out: shapes.append(out.shape))
    traced = fx.symbolic_trace(model)
    assert not shapes
    traced(IMAGES)
    assert shapes == [(2, 4, 6, 6)]


def test_trace_supports_symbolic_output_size():
    def call(layer, x):
        return layer(x[..., ::2, ::2], output_size=x.size())

    model = LayerWrapper(vt.ConvTranspose2d(3, 3, 3, 2, 1), call)
    for x in (IMAGES, IMAGES[..., 1:]):
        assert_close(fx.symbolic_trace(model)(x), model(x))


def test_custom_tracer_can_trace_into_layer():
    class ConvInliningTracer(fx.Tracer):
        def is_leaf_module(self, module, name):
            return not isinstance(module, nn.Conv2d)

    assert VF.conv2d in [node.target for node in ConvInliningTracer().trace(make_block()).nodes]


def test_subclass_is_traced_through():
    class Doubled(vt.MaxPool2d):
        def forward(self, x):
            return 2 * super().forward(x)

    traced = fx.symbolic_trace(nn.Sequential(Doubled(2)))
    assert VF.max_pool2d in [node.target for node in traced.graph.nodes]


def test_functions_are_single_nodes_whichever_argument_is_traced():
    weight = torch.randn(2, 3, 3, 3)
    assert_close(
        fx.symbolic_trace(lambda w: VF.conv2d(IMAGES, w))(weight), VF.conv2d(IMAGES, weight)
    )
    model, x = Extensions(), IMAGES[:, :1]
    assert_close(fx.symbolic_trace(model)(x), model(x))


def import_quantize_fx():
    if torch.__version__ < "2.10":
        pytest.skip("PyTorch 2.9 cannot import FX quantization on Python 3.14")
    return importlib.import_module("torch.ao.quantization.quantize_fx")


def fuse_fx(model):
    return import_quantize_fx().fuse_fx(model)


def quantize(model):
    quantize_fx = import_quantize_fx()
    mapping = quantization.get_default_qconfig_mapping()
    prepared = quantize_fx.prepare_fx(model, mapping, (IMAGES,))
    prepared(IMAGES)
    return quantize_fx.convert_fx(prepared)


def prepare_qat(model):
    mapping = quantization.get_default_qat_qconfig_mapping()
    return import_quantize_fx().prepare_qat_fx(model.train(), mapping, (IMAGES,))


@pytest.mark.parametrize(
    "rewrite",
    [
        optimization.fuse,
        pytest.param(
            optimization.optimize_for_inference,
            marks=pytest.mark.skipif(
                torch.__version__ < "2.10", reason="PyTorch's own pass fails on Python 3.14"
            ),
        ),
        fuse_fx,
        quantize,
        prepare_qat,
    ],
)
def test_class_matching_passes_raise_until_reverted(rewrite):
    for model in (make_block(), fx.symbolic_trace(make_block())):
        with pytest.raises(RuntimeError, match="revert"):
            rewrite(model)
        rewritten = rewrite(vt.revert(model))
        assert not [layer for layer in rewritten.children() if type(layer) is nn.BatchNorm2d]


def test_quantizing_parametrized_layer_error_mentions_revert():
    model = vt.convert(nn.Sequential(parametrizations.weight_norm(nn.Conv2d(3, 3, 1))))
    with pytest.raises(RuntimeError, match="revert"):
        quantize(model.eval())


def test_fx_fuse_skips_layers_without_native_form():
    model = nn.Sequential(
        vt.MedianPool2d(3, 1), vt.Conv2d(3, 3, 2, 2, "same"), *make_block()[:2]
    ).eval()
    fused = vt.convert(optimization.fuse(vt.revert(copy.deepcopy(model))))
    assert len(vt.report(fused).converted) == len(list(fused.children())) == 3
    assert_close(fused(IMAGES), model(IMAGES))


def test_eager_quantization_error_mentions_revert():
    model = quantization.QuantWrapper(make_block())
    model.qconfig = quantization.default_qconfig
    prepared = quantization.prepare(model)
    prepared(IMAGES)
    with pytest.raises(TypeError, match="revert"):
        quantization.convert(prepared)(IMAGES)
