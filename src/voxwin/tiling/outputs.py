"""Validates the results of ``fn``, and assigns an output array to each."""

from collections.abc import Iterable
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from voxwin import shapes
from voxwin.arguments import check_unmasked, is_tensor
from voxwin.blending import resolve_weights
from voxwin.runtime.memory import Array
from voxwin.shapes import Shape
from voxwin.tiling import aliasing, pytree, stores
from voxwin.tiling.accumulators import Accumulator, OutputAxes
from voxwin.tiling.layout import PatchLayout
from voxwin.tiling.pytree import Path, format_path
from voxwin.tiling.slabs import SlabAccumulator
from voxwin.tiling.source import Source

_ACCUMULATOR_DTYPES = ("float32", "float64", "complex64", "complex128")


class _Output(NamedTuple):
    array: Any
    result_shape: Shape  # of one patch
    scales: tuple[Fraction, ...]
    accumulator: Accumulator | SlabAccumulator


class Outputs:
    """The output arrays. The first batch sets their structure, channels, scales and dtypes."""

    def __init__(self, source: Source, weights: ArrayLike | str | None, out: Any) -> None:
        self.source, self.library, self.out = source, source.library, out
        self.out_arrays = {} if out is None else pytree.flatten_with_paths(out) or {(): out}
        others: dict[str, Any] = {"x": (source.original, source.x)}
        if not isinstance(weights, str | None):
            others["weights"] = weights
        for path, array in self.out_arrays.items():
            _check_out(format_path("out", path), array, source, others)
            others[format_path("out", path)] = array
        self.weights: Any = weights
        if isinstance(weights, str):
            resolve_weights(weights, (1,))
        elif weights is not None:
            self.weights = resolve_weights(weights, source.spec.shape)
        self.outputs: dict[Path, _Output] = {}

    def initialize(self, results: Any, batch_size: int) -> PatchLayout:
        """Create the outputs, and return the patch layout that the results' scales require."""
        spec, arrays = self.source.spec, self._flatten_results(results)
        if self.out_arrays and self.out_arrays.keys() != arrays.keys():
            raise ValueError(
                f"out must have the structure that fn returns, {_format_paths('out', arrays)}, "
                f"got {_format_paths('out', self.out_arrays)}"
            )
        self.structure = pytree.map_with_path(results, lambda *_: None)
        axes = {
            path: self._infer_axes(path, tuple(arrays[path].shape), batch_size) for path in arrays
        }
        scales = {
            path: spec.infer_scales(
                format_path("fn's result", path), axes[path].get_spatial_shape(array.shape[1:])
            )
            for path, array in arrays.items()
        }
        layout = spec.make_layout(self.source.sample_count, list(scales.values()))
        for path, array in arrays.items():
            self.outputs[path] = self._make_output(path, array, axes[path], scales[path], layout)
        return layout

    def add_batch(self, indices: Array, results: Any) -> None:
        arrays = self._flatten_results(results)
        if arrays.keys() != self.outputs.keys():
            raise ValueError(
                f"fn must return the same structure for every batch, "
                f"{_format_paths('result', self.outputs)}, got {_format_paths('result', arrays)}"
            )
        for path, output in self.outputs.items():
            _check_shape(path, tuple(arrays[path].shape), (len(indices), *output.result_shape))
            _check_result_dtype(path, output.array, arrays[path])
            output.accumulator.add_batch(indices, arrays[path])

    def finish(self) -> Any:
        arrays = {}
        for path, output in self.outputs.items():
            output.accumulator.finish()
            arrays[path] = self.library.attach_metadata(
                output.array, output.scales, bool(self.out_arrays)
            )
        if self.out_arrays:
            return self.out
        return pytree.map_with_path(self.structure, lambda path, _: arrays[path])

    def _flatten_results(self, results: Any) -> dict[Path, Any]:
        arrays = pytree.flatten_with_paths(results) or {(): results}
        for path, array in arrays.items():
            name = format_path("fn's result", path)
            if not hasattr(array, "shape") and not hasattr(array, "__array__"):
                raise TypeError(
                    f"fn must return an array, or a tuple, list or dict of arrays, "
                    f"but {name} is {array!r:.40}"
                )
            arrays[path] = self.library.convert_array(name, array)
        return arrays

    def _infer_axes(self, path: Path, shape: Shape, batch_size: int) -> OutputAxes:
        source = self.source
        rank = len(source.spec.shape)
        if len(shape) != rank + 2 and not (source.is_unbatched and len(shape) == rank + 1):
            expected = shapes.join_shape("B", "C", source.spec.cropped_shape, source.channels_last)
            raise ValueError(
                f"fn must return shape ({', '.join(map(str, expected))}), with the results of a "
                f"batch stacked, got {shape}{_format_location(path)}"
            )
        _check_shape(path, shape, (batch_size, *shape[1:]))
        return OutputAxes(not source.is_unbatched, len(shape) == rank + 2, source.channels_last)

    def _make_output(
        self,
        path: Path,
        results: Any,
        axes: OutputAxes,
        scales: tuple[Fraction, ...],
        layout: PatchLayout,
    ) -> _Output:
        library, layout = self.library, layout.rescale(scales)
        channels = axes.to_channels_first(results, True).shape[1]
        shape = axes.join(layout.sample_count, channels, layout.sizes)
        if not self.out_arrays:
            dtype = library.xp.promote_types(results.dtype, library.xp.float32)
            array = library.empty(shape, dtype, results)
        elif tuple((array := self.out_arrays[path]).shape) != shape:
            name = format_path("out", path)
            raise ValueError(f"{name} must have shape {shape}, got {tuple(array.shape)}")
        weights = self._sample_weights(layout.window)
        in_place = is_tensor(array) or (isinstance(array, np.ndarray) and array.dtype.isnative)
        accumulator_type = Accumulator if in_place else SlabAccumulator
        accumulator = accumulator_type(library, array, axes, layout, weights)
        return _Output(array, tuple(results.shape[1:]), scales, accumulator)

    def _sample_weights(self, shape: Shape) -> Array | None:
        """Weights for a result of ``shape``, by nearest-neighbor sampling at element centers."""
        weights, spec = self.weights, self.source.spec
        if not isinstance(weights, np.ndarray):
            return None if weights is None else resolve_weights(weights, shape)
        for axis, (size, cropped_size) in enumerate(zip(shape, spec.cropped_shape, strict=True)):
            if not size == cropped_size == spec.shape[axis]:
                centers = (2 * np.arange(size) + 1) * cropped_size // (2 * size)
                weights = weights.take(spec.crops[axis][0] + centers, axis)
        return weights


def _check_out(name: str, out: Any, source: Source, others: dict[str, Any]) -> None:
    if isinstance(out, np.ndarray):
        check_unmasked(name, out)
        is_writeable = out.flags.writeable
    elif is_tensor(out) and is_tensor(source.x):
        is_writeable = all(n < 2 or step for n, step in zip(out.shape, out.stride(), strict=True))
    elif stores.is_instance(out, "zarr", "Array"):
        is_writeable = not out.read_only
    elif stores.is_instance(out, "h5py", "Dataset"):
        is_writeable = out.file.mode != "r"
    else:
        raise TypeError(
            f"{name} must be a NumPy array, a Zarr or HDF5 array, or a tensor if x is, "
            f"got {type(out).__name__}"
        )
    if not is_writeable:
        raise ValueError(f"{name} must be writeable, got a read-only or broadcast array")
    if _get_dtype_name(out) not in _ACCUMULATOR_DTYPES:
        raise TypeError(f"{name} must be float32, float64 or complex to hold sums, got {out.dtype}")
    for other, value in others.items():
        if aliasing.is_aliased(out, value):
            raise ValueError(f"{name} must not share memory or a file with {other}")


def _check_shape(path: Path, shape: Shape, expected: Shape) -> None:
    if shape != expected:
        raise ValueError(
            f"fn must return shape {expected} for this batch, got {shape}{_format_location(path)}"
        )


def _check_result_dtype(path: Path, out: Any, results: Any) -> None:
    if _is_complex(results) and not _is_complex(out):
        raise TypeError(
            f"{format_path('out', path)} must be complex, since fn returns {results.dtype}"
        )


def _is_complex(array: Any) -> bool:
    return bool(array.is_complex() if is_tensor(array) else array.dtype.kind == "c")


def _get_dtype_name(array: Any) -> str:
    return str(array.dtype).removeprefix("torch.") if is_tensor(array) else array.dtype.name


def _format_location(path: Path) -> str:
    return f" in {format_path('its result', path)}" if path else ""


def _format_paths(name: str, paths: Iterable[Path]) -> str:
    return " and ".join(format_path(name, path) if path else "one array" for path in paths)
