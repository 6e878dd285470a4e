"""Results do not depend on the input's strides, alignment, byte order or storage."""

import numpy as np
import pytest
from core.operations import OPERATIONS, assert_close, assert_same, run_operation

import voxwin


def make_flipped(array, directory):
    return np.flip(np.flip(array).copy())


def make_strided(array, directory):
    return np.repeat(array, 3, axis=-1)[..., ::3]


def make_unaligned(array, directory):
    out = np.ndarray(array.shape, array.dtype, np.empty(array.nbytes + 1, np.uint8), 1)
    out[...] = array
    return out


def make_struct_field(array, directory):
    """Strides that are not a multiple of ``itemsize``."""
    records = np.empty(array.shape, [("flag", np.uint8), ("value", array.dtype)])
    records["value"] = array
    return records["value"]


def make_read_only(array, directory):
    return np.frombuffer(array.tobytes(), array.dtype).reshape(array.shape)


def make_memmap(array, directory):
    path = directory / f"{len(list(directory.iterdir()))}.npy"
    np.save(path, array)
    return np.load(path, mmap_mode="r")


def make_fortran(array, directory):
    return np.asfortranarray(array)


def make_big_endian(array, directory):
    return array.astype(array.dtype.newbyteorder(">"))


operations = pytest.mark.parametrize("name", OPERATIONS)


def assert_matches(name, actual, expected):
    assert actual.dtype == expected.dtype
    if any(word in name for word in ("conv", "avg", "lp", "fold")) and name != "unfold":
        assert_close(actual, expected)  # the layout may change the order of a sum
    else:
        assert_same(actual, expected)


@pytest.fixture
def x(rng):
    return rng.standard_normal((2, 4, 18, 38), np.float32)


@operations
@pytest.mark.parametrize(
    "convert",
    [
        make_fortran,
        make_flipped,
        make_strided,
        make_unaligned,
        make_struct_field,
        make_big_endian,
        make_read_only,
        make_memmap,
    ],
)
def test_result_is_independent_of_storage(x, tmp_path, name, convert):
    view = convert(x, tmp_path)
    out = OPERATIONS[name](view, lambda array: convert(array, tmp_path))
    assert type(out) is np.ndarray
    assert_matches(name, out, run_operation(name, x))


@operations
@pytest.mark.parametrize("axes", [(0, 1), (2,), (3,), (0, 1, 2, 3)])
def test_broadcast_input_matches_dense_copy(x, name, axes):
    view = np.broadcast_to(x.max(axis=axes, keepdims=True), x.shape)
    assert_matches(name, run_operation(name, view), run_operation(name, view.copy()))


@operations
def test_input_is_unmodified_and_output_is_new(x, name):
    before = x.copy()
    out = run_operation(name, x)
    assert_same(x, before)
    assert out.flags.c_contiguous
    assert out.flags.writeable
    assert not np.shares_memory(out, x)


@operations
def test_empty_batch_keeps_output_shape_and_dtype(x, name):
    full, empty = run_operation(name, x), run_operation(name, x[:0])
    assert (empty.shape, empty.dtype) == ((0, *full.shape[1:]), full.dtype)


def test_operations_cover_every_public_function():
    covered = {name.split()[0] for name in OPERATIONS}
    others = {"gaussian_weights", "hann_weights", "get_num_threads", "set_num_threads"}
    assert set(voxwin.__all__) - covered <= others | {"shapes", "conv_plan", "release_memory"}
