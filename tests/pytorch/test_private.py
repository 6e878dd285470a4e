"""A PyTorch release may drop or change any private name that is only an optimization."""

import importlib
import pathlib
import re
import types

import pytest
import torch
from pytorch.cases import CASES, run_with_gradients, to_channels_last
from torch.autograd import forward_ad, profiler
from torch.testing import assert_close
from voxwin_torch import bridge, private

FUNCTIONS = [
    (torch._C, "_dispatch_keys"),
    (torch._C, "_len_torch_dispatch_stack"),
    (torch._C, "_will_engine_execute_node"),
    (torch._C, "_select_conv_backend"),
    (torch._C, "_conv_determine_backend_memory_format"),
    (torch._C._functorch, "get_interpreter_stack"),
    (torch._C._functorch, "TransformType"),
    (torch._C._functorch, "CInterpreter"),
    (torch._C, "__file__"),
]


@pytest.fixture(autouse=True)
def restore_private():
    before = dict(vars(private))
    yield
    vars(private).update(before)


def run_calls():
    torch.manual_seed(0)
    outputs = []
    for name in ("conv3d", "max_pool3d", "fold 1-D weighted"):
        call, inputs = CASES[name].call, CASES[name].make_inputs()
        inputs[0] = to_channels_last(inputs[0])
        outputs += [
            run_with_gradients(call, inputs),
            torch.func.jvp(call, tuple(inputs), tuple(inputs)),
        ]
        outputs.append(torch.func.functionalize(call)(*inputs))
        with torch.no_grad():
            outputs.append(call(*inputs))
    return outputs


@pytest.mark.parametrize(("owner", "name"), FUNCTIONS, ids=[name for _, name in FUNCTIONS])
@pytest.mark.parametrize("change", ["deleted", "altered"])
def test_results_match_without_private_function(owner, name, change):
    expected = run_calls()
    # PyTorch needs most of these itself, so remove them only while the adapter probes.
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(owner, name)
        if change == "altered":
            patch.setattr(owner, name, lambda *, another: None, raising=False)
        importlib.reload(private)
    assert_close(run_calls(), expected)


@pytest.mark.parametrize("module", [forward_ad, profiler])
def test_results_match_without_private_flag(module):
    expected = run_calls()
    setattr(private, module.__name__.rpartition(".")[2], types.SimpleNamespace())
    assert_close(run_calls(), expected)


@pytest.mark.parametrize("missing", ["function", "library"])
def test_own_thread_pool_is_used_without_torch_parallel_for(monkeypatch, missing):
    expected, load = run_calls(), private.ctypes.CDLL
    stub = (lambda _: object()) if missing == "function" else (lambda _: load("no such file"))
    monkeypatch.setattr(private.ctypes, "CDLL", stub)
    importlib.reload(private)
    assert bridge.get_thread_settings() == (torch.get_num_threads(), 0)
    assert_close(run_calls(), expected, rtol=0, atol=0)


def test_installed_release_has_every_private_function():
    defaulted = [
        name for name, f in vars(private).items() if getattr(f, "__name__", "") == "<lambda>"
    ]
    assert defaulted == (["get_parallel_for"] if torch.__version__ < "2.10" else [])


def test_private_names_appear_only_in_private_module():
    for path in pathlib.Path(private.__file__).parent.rglob("*.py"):
        matches = re.findall(r"\b(?:torch|nn|F)(?:\.\w+)*\._[A-Za-z]\w*", path.read_text())
        assert not matches or path.name == "private.py", path.name
