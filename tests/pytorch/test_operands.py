"""No operand reaches a kernel unchecked, on any route."""

import pytest
import torch
import voxwin_torch as vt
import voxwin_torch.functional as VF
from pytorch.cases import CASES, Case, run_with_gradients
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from voxwin_torch import operators
from voxwin_torch.bridge import Call

from voxwin import ops
from voxwin.shapes import Bins

ERRORS = (RuntimeError, TypeError, ValueError)
CHANGES = {
    "dtype": lambda t: t.float() if t.is_floating_point() else t.short(),
    "more channels": lambda t: torch.cat([t] * 3, min(1, t.dim() - 1)),
    "longer": lambda t: torch.cat([t] * 3, -1),
    "shorter": lambda t: t[..., 1:],
    "rank": lambda t: t[0],
}
each_change = pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
POINTWISE = (ops.Normalization, ops.Resampling)
WINDOW_OPS = [op_def for op_def in operators.OPS if op_def.params_type not in POINTWISE]
each_op = pytest.mark.parametrize("op_def", WINDOW_OPS, ids=lambda op_def: op_def.name)


class Recorder(TorchDispatchMode):
    """Records the arguments of the first call of each op."""

    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.calls.setdefault(op, args)
        return op(*args, **kwargs or {})


@pytest.fixture(scope="module")
def recorded_calls():
    with Recorder() as recorder:
        for case in CASES.values():
            inputs = case.make_inputs()
            run_with_gradients(case.call, inputs)
            case.call(*[x.detach() for x in inputs])
    return recorder.calls


@pytest.fixture
def op(op_def):
    return getattr(torch.ops.voxwin, op_def.name).default


@each_op
def test_custom_op_passes_opcheck(op, recorded_calls):
    def prepare_arg(arg):
        is_float = isinstance(arg, torch.Tensor) and arg.is_floating_point()
        return arg.detach().clone().requires_grad_() if is_float else arg

    args = [prepare_arg(arg) for arg in recorded_calls[op]]
    assert set(torch.library.opcheck(op, args).values()) == {"SUCCESS"}


GROUPS = ops.Normalization((Bins(3, 1),), 4, 2)


@pytest.mark.parametrize(
    ("name", "params", "shapes"),
    [
        ("norm_with_statistics", GROUPS, [(2, 4, 3), (4,), (4,)]),
        ("norm_with_statistics", GROUPS, [(2, 4, 3), None, (4,)]),
        ("norm", ops.Normalization((), 4, 4, True), [(3, 4), (4,), None]),
        ("resample", ops.Resampling((Bins(3, 7),), "linear", scales=(2.5,)), [(2, 4, 3)]),
    ],
)
def test_bind_op_supports_autograd_vmap_and_compile(name, params, shapes):
    def call(*operands):
        rest = list(operands)
        tensors = [rest.pop(0) if shape else None for shape in shapes]
        out = operators.bind_op(name, Call(params), tensors)()
        return out[0] if isinstance(out, tuple) else out

    inputs = Case(call, [shape for shape in shapes if shape]).make_inputs()
    assert torch.autograd.gradcheck(call, inputs, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(call, inputs)
    stacked = [torch.stack([x, 2 * x]) for x in inputs]
    assert_close(torch.func.vmap(call)(*stacked)[1], call(*[2 * x for x in inputs]))
    torch.compiler.reset()
    assert_close(
        run_with_gradients(ROUTES["compiled"](call), inputs), run_with_gradients(call, inputs)
    )


def test_float_calls_dispatch_no_native_window_op(recorded_calls):
    native_ops = [str(op) for op in recorded_calls if op.namespace == "aten"]
    words = ("conv", "pool", "im2col", "col2im", "index_select", "gather", "scatter")
    assert native_ops and not [name for name in native_ops if any(word in name for word in words)]


@each_op
@each_change
def test_custom_op_validates_operands(op_def, op, change, recorded_calls):
    args = [arg.detach() if torch.is_tensor(arg) else arg for arg in recorded_calls[op]]
    for i, tensor in enumerate(args[: len(op_def.operands)]):
        if tensor is None:
            continue
        changed = change(tensor)
        # A single operand may have any float dtype, and a pool any channel count.
        is_valid = (
            change is CHANGES["dtype"] and "conv" not in op_def.name and tensor.is_floating_point()
        )
        is_valid |= (
            change is CHANGES["more channels"]
            and len(op_def.operands) == 1
            and "fold" not in op_def.name
        )
        is_valid |= op_def.name == "conv_bias" and changed.dim() == tensor.dim()
        if not is_valid:
            with pytest.raises(ERRORS, match=r"must have|must be"):
                op(*args[:i], changed, *args[i + 1 :])


@each_op
def test_custom_op_validates_geometry(op_def, op, recorded_calls):
    args, axes_index = recorded_calls[op], len(op_def.operands)
    numbers = args[axes_index]
    invalid_axes = [[], numbers[:-1], numbers * 4]
    invalid_axes += [[*numbers[:i], -70, *numbers[i + 1 :]] for i in range(len(numbers))]
    for axes in invalid_axes:
        with pytest.raises(ERRORS):
            op(*args[:axes_index], axes, *args[axes_index + 1 :])


def test_custom_op_rejects_mixed_devices(recorded_calls):
    op = torch.ops.voxwin.conv.default
    x, weight, *rest = recorded_calls[op]
    with pytest.raises(RuntimeError, match="one device"):
        op(x, weight.to("meta"), *rest)


def wrap_in_mode(call):
    def run_in_mode(*inputs):
        with Recorder():
            return call(*inputs)

    return run_in_mode


ROUTES = {
    "eager": lambda call: call,
    "mode": wrap_in_mode,
    "compiled": lambda call: torch.compile(call, backend="aot_eager", fullgraph=True),
}


@pytest.mark.parametrize("wrap_call", ROUTES.values(), ids=ROUTES)
@pytest.mark.parametrize("name", ["conv3d", "conv_transpose2d"])
def test_backward_raises_after_operand_data_is_replaced(name, wrap_call):
    call = wrap_call(CASES[name].call)
    for change in CHANGES.values():
        for position in (0, 1):
            inputs = CASES[name].make_inputs()
            loss = call(*inputs).sum()
            inputs[position].data = change(inputs[position].data)
            with pytest.raises(ERRORS, match=r"has changed|must have"):
                loss.backward()


@pytest.mark.parametrize("trains_input", [False, True])
def test_backward_raises_after_model_cast(trains_input):
    model = vt.Conv2d(2, 3, 3)
    loss = model(torch.randn(1, 2, 5, 5, requires_grad=trains_input)).sum()
    model.double()
    with pytest.raises(RuntimeError, match=r"from .*float32.* to .*float64"):
        loss.backward()


@pytest.mark.parametrize("name", ["conv1d causal", "max_pool3d", "median_pool2d", "max_unpool2d"])
@each_change
def test_backward_raises_if_unpack_hook_changes_metadata(name, change):
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, change):
        loss = CASES[name].call(*CASES[name].make_inputs()).sum()
    with pytest.raises(RuntimeError, match="has changed"):
        loss.backward()


@pytest.mark.parametrize("index", [-2, 10**9])
def test_backward_raises_on_overwritten_indices(index):
    x = torch.randn(1, 2, 8, 8, requires_grad=True)
    out, indices = VF.max_pool2d(x, 2, return_indices=True)
    unpooled = VF.max_unpool2d(out, indices, 2)
    indices.data.fill_(index)
    for result, source in ((out, x), (unpooled, out)):
        with pytest.raises(ValueError, match="indices"):
            torch.autograd.grad(result.sum(), source)


def test_backward_accepts_changed_weight_strides():
    case = CASES["conv3d"]
    inputs = case.make_inputs()
    expected = torch.autograd.grad(case.call(*inputs).sum(), inputs)
    loss = case.call(*inputs).sum()
    inputs[1].data = inputs[1].data.to(memory_format=torch.channels_last_3d)
    assert_close(torch.autograd.grad(loss, inputs), expected)


@pytest.mark.parametrize("size", [0, 8])
def test_freed_storage_raises(size):
    x, weight = torch.randn(1, 2, 9, requires_grad=True), torch.randn(2, 2, 3)
    loss = VF.conv1d(x, weight).sum()
    weight.untyped_storage().resize_(size)
    for call in (loss.backward, lambda: VF.conv1d(x, weight), lambda: VF.max_pool1d(weight, 2)):
        with pytest.raises(RuntimeError, match="freed or resized"):
            call()
