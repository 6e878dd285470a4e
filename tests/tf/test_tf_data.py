"""The ops in ``tf.data`` pipelines."""

import gc

import numpy as np
import pytest
import tensorflow as tf
import voxwin_tf as vt

import voxwin

VOLUMES = np.random.default_rng(0).random((6, 1, 4, 4, 4, 2), np.float32)
EXPECTED = voxwin.median_pool(VOLUMES[:, 0], 3, 2, "same", channels_last=True)


def denoise(x):
    return vt.median_pool(x, 3, 2, "SAME")


def make_pretraced_function():
    function = tf.function(denoise)
    function.get_concrete_function(tf.TensorSpec(VOLUMES.shape[1:]))
    return function


def denoise_in_cond(x):
    return tf.cond(tf.reduce_sum(x) > 0, lambda: denoise(x), lambda: x[:, ::2, ::2, ::2])


def make_unoptimized_options():
    options = tf.data.Options()
    options.autotune.enabled = options.experimental_optimization.apply_default_optimizations = False
    return options


PIPELINES = {
    "map": lambda data: data.map(denoise),
    "parallel": lambda data: data.map(denoise, num_parallel_calls=4),
    "pretraced": lambda data: data.map(make_pretraced_function()),
    "branch": lambda data: data.map(denoise_in_cond),
    "fused-with-batch": lambda data: data.map(denoise).batch(2).unbatch(),
    "interleave": lambda data: data.interleave(
        lambda x: tf.data.Dataset.from_tensors(x).map(denoise), 1
    ),
    "captured": lambda data: (lambda inner: tf.data.Dataset.range(1).flat_map(lambda _: inner))(
        data.map(denoise)
    ),
    "unoptimized": lambda data: data.map(denoise).with_options(make_unoptimized_options()),
    "scan": lambda data: data.scan(0, lambda state, x: (state, denoise(x))),
}


@pytest.mark.parametrize("pipeline", PIPELINES.values(), ids=PIPELINES)
def test_dataset_iterator_runs_kernels_and_restores_from_checkpoint(
    pipeline, tmp_path, pop_kernel_names
):
    dataset = pipeline(tf.data.Dataset.from_tensor_slices(VOLUMES))
    assert dataset.element_spec.shape == (1, 2, 2, 2, 2)
    gc.collect()
    np.testing.assert_array_equal(np.concatenate(list(dataset)), EXPECTED)
    assert pop_kernel_names() == ["select"] * len(VOLUMES)
    first, second = iter(dataset), iter(dataset)
    next(first)
    tf.train.Checkpoint(data=second).restore(
        tf.train.Checkpoint(data=first).save(tmp_path / "ckpt")
    )
    np.testing.assert_array_equal(np.concatenate(list(second)), EXPECTED[1:])


@pytest.mark.parametrize("dtype", [tf.bfloat16, tf.bool, tf.uint16])
def test_max_pool_with_argmax_in_dataset_keeps_dtype_with_dynamic_sizes(dtype, pop_kernel_names):
    x = tf.cast([[[0], [1], [0]]], dtype)
    dataset = tf.data.Dataset.from_generator(
        lambda: [x], output_signature=tf.TensorSpec([None, None, 1], dtype)
    )
    [(y, argmax)] = dataset.map(lambda x: vt.max_pool_with_argmax(x, 2, 1, "VALID"))
    assert y.dtype == dtype and np.ravel(y).tolist() == np.ravel(argmax).tolist() == [1, 1]
    assert pop_kernel_names() == ["select_with_indices"]


def test_dataset_snapshot_is_reused_only_for_same_op(tmp_path, pop_kernel_names):
    def read_snapshot(function):
        dataset = tf.data.Dataset.from_tensor_slices(VOLUMES).map(function)
        result = np.concatenate(list(dataset.snapshot(str(tmp_path))))
        del dataset
        gc.collect()
        return result, len(pop_kernel_names())

    for expected_count in (len(VOLUMES), 0):
        result, call_count = read_snapshot(denoise)
        np.testing.assert_array_equal(result, EXPECTED)
        assert call_count == expected_count
    result, call_count = read_snapshot(lambda x: vt.min_pool(x, 3, 2, "SAME"))
    assert call_count == len(VOLUMES) and (result < EXPECTED).all()
