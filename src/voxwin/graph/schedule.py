"""A fused network, ready to run and to print."""

from collections.abc import Sequence

import numpy as np

from voxwin.graph import memory
from voxwin.graph.buffers import Arrays, Buffer
from voxwin.graph.fusion import Fusion
from voxwin.graph.network import Network, Value
from voxwin.graph.steps import FusedStep, format_shape
from voxwin.plans.layouts import find_dense_layouts
from voxwin.runtime.memory import Array
from voxwin.runtime.threads import ThreadSettings


class Schedule:
    """The steps that compute ``results``, and the ``arena_bytes`` that their intermediates need."""

    def __init__(self, network: Network, results: Sequence[Value]) -> None:
        if any(result not in network.values for result in results):
            raise ValueError("results contains a value of another network")
        if any(not 3 <= len(result.shape) <= 5 for result in results):
            shapes = [result.shape for result in results]
            raise ValueError(f"results must have 1 to 3 spatial axes, got shapes {shapes}")
        fusion = Fusion(network, results)
        self.steps, self.inputs, self.outputs = fusion.steps, fusion.inputs, fusion.outputs
        self._layout = memory.ArenaLayout(self.steps)
        self.arena_bytes = self._layout.size
        for number, step in enumerate(self.steps, 1):
            step.out.name = step.out.name or f"t{number}"

    def run(
        self,
        inputs: Sequence[Array],
        outputs: Sequence[Array],
        settings: ThreadSettings | None = None,
    ) -> None:
        """Write ``outputs``, which must not overlap each other or ``inputs``."""
        arrays = _match_buffers("inputs", self.inputs, inputs)
        arrays |= _match_buffers("outputs", self.outputs, outputs)
        for out in outputs:
            if not out.flags.writeable or not find_dense_layouts(
                out.shape, out.strides, out.itemsize
            ):
                raise ValueError(
                    "outputs must be writable, and dense channels-first or channels-last, "
                    f"got writeable={out.flags.writeable}, strides={out.strides}"
                )
        arena = memory.allocate_arena(self.arena_bytes)
        for buffer, placement in self._layout.placements.items():
            arrays[buffer] = np.ndarray(buffer.shape, buffer.dtype, arena, *placement)
        for alias, buffer in self._layout.aliases.items():
            arrays[alias] = arrays[buffer]
        with np.errstate(all="ignore"):
            # Python runs several times slower between kernels, which evict it from the caches,
            # and all other cores idle meanwhile. So every step is bound before the first runs.
            for call in [step.bind(arrays, settings) for step in self.steps]:
                call()

    def __str__(self) -> str:
        convolutions = sum([isinstance(step, FusedStep) and bool(step.conv) for step in self.steps])
        lines = [
            f"convolutions: {convolutions}, other passes: {len(self.steps) - convolutions}, "
            f"arena: {self.arena_bytes / 1e6:.1f} MB, "
            f"results: {sum([out.nbytes for out in self.outputs]) / 1e6:.1f} MB"
        ]
        for step in self.steps:
            notes = [step.name, "in place" * (step.out in self._layout.aliases), step.reason]
            line = f"{step.out.name:>6} {format_shape(step.out.shape):<18} = {step}"
            lines.append(f"{line}  # {'; '.join(filter(None, notes))}" if any(notes) else line)
        return "\n".join(lines)


def _match_buffers(kind: str, buffers: Sequence[Buffer], arrays: Sequence[Array]) -> Arrays:
    if len(arrays) != len(buffers):
        raise ValueError(f"this schedule takes {len(buffers)} {kind}, got {len(arrays)}")
    pairs = dict(zip(buffers, arrays, strict=True))
    for buffer, array in pairs.items():
        if not isinstance(array, np.ndarray) or isinstance(array, np.ma.MaskedArray):
            raise TypeError(f"{buffer} must be a plain NumPy array, got {type(array).__name__}")
        if array.shape != buffer.shape:
            raise ValueError(f"{buffer} must have shape {buffer.shape}, got {array.shape}")
        if array.dtype != buffer.dtype:
            raise TypeError(f"{buffer} must be {buffer.dtype}, got {array.dtype}")
    return pairs
