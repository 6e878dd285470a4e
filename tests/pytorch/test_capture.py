"""Compiling, exporting and tracing."""

import io
import subprocess
import sys

import pytest
import torch
import voxwin_torch as vt
import voxwin_torch.functional as VF
from pytorch.cases import (
    CASES,
    Extensions,
    assert_same_training_step,
    each_case,
    make_native_and_converted,
    run_with_gradients,
    to_channels_last,
)
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.export import Dim
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
needs_torchscript = pytest.mark.skipif(
    not hasattr(torch.jit, "trace"), reason="PyTorch dropped TorchScript"
)


@pytest.fixture(autouse=True)
def reset_compiler():
    torch.compiler.reset()


def make_networks():
    """Each network with the shapes of two inputs."""
    return {
        "converted": (make_native_and_converted()[1], [(2, 1, 8, 10, 12), (3, 1, 14, 8, 10)]),
        "extensions": (Extensions(), [(2, 1, 20, 17), (3, 1, 23, 30)]),
    }


@pytest.fixture(params=["converted", "extensions"])
def network(request):
    model, shapes = make_networks()[request.param]
    return model, *[torch.randn(shape) for shape in shapes]


def parametrize_networks(flag):
    """Parametrize over the networks and ``flag``. The extensions are slow with it set."""
    cases = [("converted", False), ("converted", True), ("extensions", False)]
    cases.append(pytest.param("extensions", True, marks=pytest.mark.slow))
    return pytest.mark.parametrize(("network", flag), cases, indirect=["network"])


def make_dynamic_shapes(x):
    return [{dim: Dim.DYNAMIC for dim in range(x.dim()) if dim != 1}]


@each_case
def test_compile_captures_each_call_in_one_graph(case):
    compiled = torch.compile(case.call, fullgraph=True, backend="aot_eager")
    inputs = case.make_inputs()
    assert_close(run_with_gradients(compiled, inputs), run_with_gradients(case.call, inputs))


def test_dynamic_compile_does_not_recompile(network):
    model, *inputs = network
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=counter)
    for x in inputs:
        assert_same_training_step(compiled, model, x)
    assert counter.frame_count == 1
    assert "voxwin.conv" in counter.graphs[0].code


def test_compile_supports_size_dependent_windows():
    up = vt.ConvTranspose2d(3, 3, 3, 2, 1)

    def call(x):
        pooled = VF.adaptive_avg_pool2d(VF.avg_pool2d(x, x.shape[2:], 1, 1), x.shape[2:])
        return pooled + up(x[..., ::2, ::2], output_size=x.shape)

    compiled = torch.compile(call, fullgraph=True, dynamic=True, backend="eager")
    for size in range(4, 16):  # more sizes than the compiler would recompile for
        x = torch.randn(2, 3, size, size + 1)
        assert_close(compiled(x), call(x))


def test_compile_supports_multiple_named_fold_weights():
    def call(patches):
        folds = [("hann", 6, 4), ("gaussian", 6, 4), ("hann", 4, 2)]
        return [VF.fold(patches, (size,), k, weights=name) for name, size, k in folds]

    patches = torch.randn(2, 4, 3)
    compiled = torch.compile(call, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_close(compiled(patches), call(patches))


@pytest.mark.slow
def test_compile_handles_graph_breaks_in_training_loop(recwarn):
    layers = vt.convert(nn.ModuleList(nn.Conv1d(c, c + 1, c) for c in range(1, 11)))

    def run_step(x):
        for layer in layers:
            x = VF.max_pool1d(layer(x), 2, 1)
            torch._dynamo.graph_break()
        return torch.autograd.grad(x.sum(), list(layers.parameters()))

    x = torch.randn(1, 1, 90)
    assert_close(torch.compile(run_step, backend="eager")(x), run_step(x))
    assert not [warning for warning in recwarn if "Dynamo" in str(warning.message)]


@pytest.mark.slow  # and it needs a C++ compiler
def test_inductor_matches_eager():
    model = vt.convert(nn.Sequential(nn.Conv2d(3, 4, 3), nn.MaxPool2d(2), nn.Conv2d(4, 2, 1)))
    compiled = torch.compile(model, fullgraph=True, dynamic=True)
    for shape in [(2, 3, 9, 12), (4, 3, 15, 11)]:
        assert_same_training_step(compiled, model, to_channels_last(torch.randn(shape)))


def test_compile_supports_torch_func_grad():
    case = CASES["conv2d same reflect"]
    gradient = torch.func.grad(lambda *inputs: case.call(*inputs).sin().sum())
    inputs = case.make_inputs(requires_grad=False)
    compiled = torch.compile(gradient, fullgraph=True, backend="aot_eager")
    assert_close(compiled(*inputs), gradient(*inputs))


def test_compiled_autograd_supports_eager_forward():
    model = vt.convert(nn.Sequential(nn.Conv1d(1, 2, 3), nn.MaxPool1d(2)))
    x = torch.randn(1, 1, 8)
    expected, loss = torch.autograd.grad(model(x).sum(), model[0].weight), model(x).sum()
    with torch._dynamo.config.patch(compiled_autograd=True):
        torch.compile(lambda: loss.backward(), backend="eager")()
    assert_close(model[0].weight.grad, expected[0])


def test_compile_matches_eager_under_autocast():
    model, x = make_native_and_converted()[1], torch.randn(1, 1, 6, 6, 6)
    with torch.autocast("cpu"):
        assert_close(torch.compile(model, fullgraph=True, backend="aot_eager")(x), model(x))


@parametrize_networks("strict")
def test_export_supports_dynamic_sizes(network, strict):
    model, x, other = network
    program = torch.export.export(model, (x,), dynamic_shapes=make_dynamic_shapes(x), strict=strict)
    assert "ops.voxwin" not in program.graph_module.code
    assert_close(program.module()(other), model(other))


@pytest.mark.slow
def test_exported_program_runs_without_voxwin(tmp_path):
    model, x = Extensions(), torch.randn(1, 1, 12, 13)
    torch.export.save(torch.export.export(model, (x,)), tmp_path / "model.pt2")
    torch.save((x, model(x)), tmp_path / "data.pt")
    script = (
        "import sys, torch; sys.modules['voxwin'] = sys.modules['voxwin_torch'] = None;"
        "x, y = torch.load('data.pt');"
        "torch.testing.assert_close(torch.export.load('model.pt2').module()(x), y)"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True, timeout=300)


@needs_torchscript
def test_jit_trace_generalizes_to_other_values_and_sizes(network):
    model, x, other = network
    saved = io.BytesIO()
    torch.jit.save(torch.jit.trace(model, x), saved)
    saved.seek(0)
    assert_close(torch.jit.load(saved)(other), model(other))


@needs_torchscript
@each_case
def test_jit_trace_matches_eager(case):
    traced = torch.jit.trace(
        lambda *inputs: case.call(*inputs), case.make_inputs(), check_trace=False
    )
    inputs = case.make_inputs()
    assert_close(traced(*inputs), case.call(*inputs))


@needs_torchscript
def test_jit_trace_allows_size_dependent_window_only_for_native_ops():
    x, other = torch.randn(1, 2, 4, 5), torch.randn(1, 2, 7, 6)
    traced = torch.jit.trace(lambda x: VF.avg_pool2d(x, x.shape[2:]), x)
    assert_close(traced(other), other.mean((2, 3), keepdim=True))
    with pytest.raises(RuntimeError, match="revert"):
        torch.jit.trace(lambda x: VF.median_pool2d(x, x.shape[2:]), x)


@needs_torchscript
def test_jit_script_error_mentions_revert():
    model = vt.convert(nn.Sequential(nn.Conv1d(1, 1, 3)))
    with pytest.raises(RuntimeError, match="revert"):
        torch.jit.script(model)
    x = torch.randn(1, 1, 5)
    assert_close(torch.jit.script(vt.revert(model))(x), model(x))


@parametrize_networks("dynamo")
def test_onnx_export_matches_eager(network, dynamo, tmp_path):
    import onnxruntime  # Python 3.15 has no build, and runs this file's other tests.

    model, x, other = network
    if dynamo:
        options = {"dynamic_shapes": make_dynamic_shapes(x), "verbose": False}
    else:
        options = {"dynamic_axes": {"x": {dim: f"size{dim}" for dim in make_dynamic_shapes(x)[0]}}}
    path = tmp_path / "model.onnx"
    torch.onnx.export(model.eval(), (x,), path, input_names=["x"], dynamo=dynamo, **options)
    onnxruntime.disable_telemetry_events()
    [out] = onnxruntime.InferenceSession(path).run(None, {"x": other.numpy()})
    assert_close(torch.from_numpy(out), model(other))


@pytest.mark.parametrize("mode", ["real", "symbolic"])
def test_make_fx_matches_eager(mode):
    case = CASES["conv2d same reflect"]
    graph = make_fx(case.call, tracing_mode=mode)(*case.make_inputs())
    inputs = case.make_inputs()
    assert_close(graph(*inputs), case.call(*inputs))


def test_flop_count_matches_native():
    def count_flops(model):
        with FlopCounterMode(display=False) as counter:
            model(torch.randn(2, 1, 6, 6, 6)).sum().backward()
        return counter.get_total_flops()

    native, converted = map(count_flops, make_native_and_converted())
    assert converted == native > 0
