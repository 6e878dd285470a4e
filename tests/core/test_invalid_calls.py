"""Invalid calls, each with its exception type and a pattern for its message."""

import numpy as np
import pytest

import voxwin
from voxwin import primitives

X = np.ones((2, 4, 8, 9), np.float32)
W = np.ones((6, 4, 3, 3), np.float32)
P = np.ones((2, 36, 6, 7), np.float32)
INDICES = np.zeros(X.shape, np.int64)
READ_ONLY = np.broadcast_to(np.float32(0), X.shape)

VALUE_ERRORS = [
    (lambda: voxwin.conv(X[0, 0], W), "x must be .* rank 2"),
    (
        lambda: voxwin.conv(X[0], W[0]),
        r"x has 8 channels.* unbatched volume, pass x\[None, None\] and",
    ),
    (lambda: voxwin.conv(X[0], W[None]), r"rank 3.* unbatched volume, pass x\[None, None\]$"),
    (lambda: voxwin.conv(X[0], W[None], channels_last=True), r"pass x\[None, \.\.\., None\]$"),
    (lambda: voxwin.conv(X[0, 0], W[0, 0]), r"unbatched image, pass .* weight\[None, None\]"),
    (lambda: voxwin.conv_transpose(X[0], W[0]), "unbatched volume"),
    (lambda: voxwin.conv_plan(X[0], W[0]), "unbatched volume"),
    (lambda: voxwin.conv(X[None, None], W), "x must be .* rank 6"),
    (lambda: voxwin.conv(X, W[0]), "weight must have x's rank 4, but has rank 3"),
    (lambda: voxwin.conv(X, W[:, :3]), "x has 4 channels.* expects 3"),
    (lambda: voxwin.conv(X, W[:, :1], groups=4), "groups=4 does not divide the 6"),
    (lambda: voxwin.conv(X, W, groups=0), "groups must be at least 1, got 0"),
    (lambda: voxwin.conv(X, W, np.ones(4)), r"bias must have shape \(6,\), got \(4,\)"),
    (lambda: voxwin.conv(X, W[..., :0]), "window on axis 1 must be at least 1, got 0"),
    (lambda: voxwin.conv(X, W, stride=(1, 0)), "stride on axis 1 must be at least 1, got 0"),
    (lambda: voxwin.conv(X, W, padding=-1), "padding on axis 0 must be at least 0, got -1"),
    (lambda: voxwin.conv(X, W, padding=(1, (1, 2, 3))), "padding on axis 1 .* pair"),
    (lambda: voxwin.conv(X, W, padding="SAME"), "padding must be one of .* got 'SAME'"),
    (lambda: voxwin.conv(X, W, dilation=4), "window on axis 0 spans 9 elements.* 8"),
    (lambda: voxwin.conv(X, W, border="mirror"), "border must be one of .* got 'mirror'"),
    (lambda: voxwin.conv(X, W, method="fft"), "method must be one of .* got 'fft'"),
    (lambda: voxwin.conv_plan(X, W, form="bias"), "form must be one of .* got 'bias'"),
    (lambda: voxwin.conv_plan(X, W[:0]), "nothing to plan"),
    (lambda: voxwin.conv_transpose(X, W), "x has 4 channels.* expects 6"),
    (lambda: voxwin.conv_transpose(X, W[:4], np.ones(6)), r"bias must have shape \(4,\)"),
    (lambda: voxwin.conv_transpose(X, W[:4], output_padding=1), "output_padding on axis 0"),
    (lambda: voxwin.conv_transpose(X, W[:4], padding=5), "8 elements on axis 0, which leave no"),
    (lambda: voxwin.max_pool(X, 0), "window on axis 0 must be at least 1, got 0"),
    (lambda: voxwin.max_pool(X, (2, -2)), "window on axis 1 must be at least 1, got -2"),
    (lambda: voxwin.max_pool(X, (2, 2, 2)), "window has 3 entries for 2 spatial axes"),
    (lambda: voxwin.max_pool(X, (2, 2, 2, 2)), "window has 4 entries for 2 spatial axes"),
    (lambda: voxwin.max_pool(X[0, 0], 2), "x must be .* rank 2"),
    (lambda: voxwin.max_pool(1.0, ()), "x must be .* rank 0"),
    (lambda: voxwin.min_pool(X, (2, 10)), "window on axis 1 spans 10 elements.* 9"),
    (lambda: voxwin.median_pool(X, 2, dilation=0), "dilation on axis 0 must be at least 1"),
    (lambda: voxwin.avg_pool(X, 2, rounding="up"), "rounding must be one of .* got 'up'"),
    (lambda: voxwin.avg_pool(X, 2, divisor_override=0), "divisor_override must be at least 1"),
    (lambda: voxwin.lp_pool(X, 0, 2), "p must be positive, got 0"),
    (lambda: voxwin.lp_pool(X, np.nan, 2), "p must be positive, got nan"),
    (lambda: voxwin.adaptive_avg_pool(X, (2, -1)), "output_size on axis 1 .* got -1"),
    (lambda: voxwin.global_max_pool(X[:, :, :0]), "needs elements on axis 0"),
    (lambda: voxwin.max_unpool(X, INDICES[:1], 2), r"indices must have x's shape \(2, 4, 8, 9\)"),
    (lambda: voxwin.max_unpool(X, INDICES, 0, output_size=20), "window on axis 0"),
    (lambda: voxwin.max_unpool(X, INDICES, 2, output_size=(1, 2, 3)), "output_size has 3 entries"),
    (lambda: voxwin.max_unpool(X, INDICES, 2, output_size=(16, 22)), "22 on axis 1 pools to 11"),
    (lambda: voxwin.unfold(X, 3, -1), "stride on axis 0 must be at least 1, got -1"),
    (lambda: voxwin.unfold(X[:, :, :0], 1, 1, 1, border="wrap"), "'wrap' needs elements on axis 0"),
    (lambda: voxwin.fold(P, (8, 8), 3), r"grid of \(6, 7\).* needs \(6, 6\)"),
    (lambda: voxwin.fold(P[:, 1:], (8, 9), 3), "35 channels.* 9 taps"),
    (lambda: voxwin.fold(P[0, 0], 8, (3,)), r"must have shape \(3, 6\), got \(6, 7\)"),
    (lambda: voxwin.fold(P, (8, 9), 3, reduce="max"), "reduce must be one of .* got 'max'"),
    (lambda: voxwin.fold(P, (8, 9), 3, weights="box"), "weights must be one of .* got 'box'"),
    (lambda: voxwin.fold(P, (8, 9), 3, weights=np.ones(3)), r"weights .* \(3, 3\), got \(3,\)"),
    (lambda: voxwin.fold(P, (8, 9), 3, weights=-W[0, 0]), "weights must be finite, not negative"),
    (lambda: voxwin.fold(P, (8, 9), 3, weights=W[0, 0] * np.nan), "weights must be finite"),
    (lambda: voxwin.gaussian_weights(3, 0), "sigma must be positive, got 0"),
    (lambda: voxwin.hann_weights((2, 2, 2, 2)), "window must have 1 to 3 axes"),
    (lambda: voxwin.bias_add(X, np.ones(9)), "bias has size 9 on axis 1, where x has 4"),
    (lambda: voxwin.images2neibs(X[0], 2), r"x must be \(N, C, H, W\).* rank 3"),
    (lambda: voxwin.images2neibs(X, 2), "must tile axis 1 exactly.* 9 elements"),
    (lambda: voxwin.images2neibs(X, 2, mode="wrap"), "mode must be one of .* got 'wrap'"),
    (lambda: voxwin.neibs2images(P, (2, 3), X.shape), r"neibs must have shape \(96, 6\)"),
    (lambda: voxwin.neibs2images(P, (2, 3), (8, 9)), "original_shape has 2 entries"),
    (lambda: voxwin.extract_image_patches(X, 2, 1, 0, "valid"), "rates on axis 0 .* got 0"),
    (lambda: voxwin.extract_image_patches(X, 2, 1, 1, "same"), "auto_pad must be one of"),
    (lambda: voxwin.set_num_threads(0), "threads must be at least 1, got 0"),
    (lambda: voxwin.map_patches(abs, X, 4, 5), "stride 5 on axis 0 leaves gaps"),
    (lambda: voxwin.map_patches(abs, X, 4, batch_size=0), "batch_size must be at least 1"),
    (lambda: voxwin.map_patches(abs, X, 4, border="nearest"), "border must be one of"),
    (lambda: voxwin.map_patches(abs, X, 4, weights=np.eye(4)), "weights is zero at positions"),
    (lambda: voxwin.map_patches(abs, X, 4, out=X[:, ::-1]), "out must not share memory"),
    (lambda: voxwin.map_patches(abs, X, 4, out=READ_ONLY), "out must be writeable"),
    (lambda: voxwin.map_patches(abs, X, 4, out=P), r"out must have shape \(2, 4, 8, 9\)"),
    (
        lambda: voxwin.map_patches(lambda p: p[..., 1:], X, 4),
        r"size \(4, 3\) for a window of \(4, 4\), and may be scaled or cropped",
    ),
    (lambda: voxwin.map_patches(lambda p: p[:1], X, 4), r"fn must return shape \(4, 4, 4, 4\)"),
]

TYPE_ERRORS = [
    (lambda: voxwin.conv(X.astype(complex), W), "x must be .* got complex128"),
    (lambda: voxwin.conv(X, W.astype(object)), "weight must be .* got object"),
    (lambda: voxwin.conv(X, W, ["a"] * 6), "bias must be .* got <U1"),
    (lambda: voxwin.conv(X, W, groups=1.0), "groups must be an integer, got 1.0"),
    (lambda: voxwin.max_pool(X.astype(np.complex64), 2), "x must be .* got complex64"),
    (lambda: voxwin.max_pool(X, None), "window on axis 0 must be an integer, got None"),
    (lambda: voxwin.max_pool(X, {2: 2}), "window on axis 0 must be an integer"),
    (lambda: voxwin.avg_pool(INDICES.astype("M8[s]"), 2), "x must be .* got datetime64"),
    (lambda: voxwin.avg_pool(X, 2, divisor_override=2.5), "divisor_override must be an integer"),
    (lambda: voxwin.lp_pool(X, "2", 2), "p must be a number, got '2'"),
    (lambda: voxwin.max_unpool(X, X, 2), "indices must be integers, got float32"),
    (lambda: voxwin.unfold(X.astype(object), 2), "x must be .* got object"),
    (lambda: voxwin.fold(P, (8.0, 9), 3), "output_size on axis 0 must be an integer, got 8.0"),
    (lambda: voxwin.fold(P, (8, None), 3), "output_size on axis 1 must be an integer, got None"),
    (lambda: voxwin.fold(P, (8, 9), 3, weights=W[0, 0] * 1j), "weights must be .* got complex64"),
    (lambda: voxwin.bias_add(X, ["a"] * 4), "bias must be .* got <U1"),
    (lambda: voxwin.map_patches(X, abs, 4), "fn must be callable, got ndarray"),
    (lambda: voxwin.map_patches(abs, X, 4, out=INDICES), "out must be float32.* got int64"),
    (lambda: voxwin.map_patches(np.fft.fft, X, 4, out=X + 0), "out must be complex"),
    (lambda: voxwin.map_patches(abs, X, 4, out=[]), "out must be a NumPy array"),
]

ERROR_CASES = [(ValueError, *case) for case in VALUE_ERRORS] + [
    (TypeError, *case) for case in TYPE_ERRORS
]


@pytest.mark.parametrize(
    ("error", "call", "message"), ERROR_CASES, ids=[case[2] for case in ERROR_CASES]
)
def test_invalid_call_raises_before_any_kernel_runs(monkeypatch, error, call, message):
    for name in "unfold", "fold", "select", "scatter", "average", "conv", "conv_input":
        monkeypatch.setattr(primitives, name, lambda *_, **__: pytest.fail("a kernel ran"))
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize(
    ("valid", "invalid"), [(2, 2.0), (1, True), ((2, 1), (2.0, 1)), ((2, 1), (2, True))]
)
def test_argument_cache_rejects_equal_value_of_invalid_type(valid, invalid):
    for call in (
        lambda value: voxwin.max_pool(X, value),
        lambda value: voxwin.unfold(X, 2, dilation=value),
        lambda value: voxwin.conv(X, W, padding=(0, value)),
    ):
        call(valid)
        with pytest.raises(TypeError, match="must be an integer"):
            call(invalid)


@pytest.mark.parametrize("window", [[2, 3], np.array([2, 3]), (np.int8(2), np.uint64(3))])
def test_window_accepts_any_integer_sequence(window):
    assert voxwin.max_pool(X, window).shape == (2, 4, 4, 3)


@pytest.mark.parametrize(
    "index", [np.int64(-2), np.int64(16 * 18), np.int64(2**40), np.uint64(2**64 - 1)]
)
def test_max_unpool_rejects_out_of_range_index(index):
    with pytest.raises(ValueError, match="indices"):
        voxwin.max_unpool(X, np.full(X.shape, index), 2)
