import pytest
import torch
from voxwin_torch import dispatch

from voxwin.ops import OpDef, fallback

# MONAI needs an earlier PyTorch, so `make test` names these files in an environment of their own.
collect_ignore = ["test_monai.py", "test_sliding_window.py"]


@pytest.fixture(autouse=True)
def seed_rng():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def disable_fallback(request, monkeypatch):
    """Tests use small tensors, so disable fallback unless they use ``shipped_thresholds``."""
    if "shipped_thresholds" not in request.fixturenames:
        monkeypatch.setattr(fallback, "MIN_WORK", {})
        monkeypatch.setattr(fallback, "get_cpu_flags", frozenset)


@pytest.fixture
def shipped_thresholds(monkeypatch):
    monkeypatch.setattr(dispatch, "_cache", {})


@pytest.fixture
def force_lowering(monkeypatch):
    """A function that sends later calls to the lowering that other devices use."""
    return lambda: monkeypatch.setattr(dispatch, "can_use_kernels", lambda *tensors: False)


@pytest.fixture
def executed_ops(monkeypatch):
    """The name, params and thread settings of each op that runs."""
    calls, run = [], OpDef.run

    def spy(op, params, operands, allocate, settings):
        calls.append((op.name, params, settings))
        return run(op, params, operands, allocate, settings)

    monkeypatch.setattr(OpDef, "run", spy)
    return calls


@pytest.fixture(params=["kernels", "lowered"])
def route(request, force_lowering):
    if request.param == "lowered":
        force_lowering()
    return request.param
