"""A sparse matrix along a row of narrow pixels, as permutations of whole vectors."""

import numpy as np

from voxwin.plans.grids import ceil_div
from voxwin.plans.machine import Machine
from voxwin.runtime.isa import kernels
from voxwin.runtime.memory import Array

WORD = 4  # bytes per lane; an element has one or two lanes


def get_term_bytes(
    pixel_count: int, taps: int, channels: int, itemsize: int, machine: Machine
) -> list[int]:
    """Upper bounds on the bytes of a row's start indices, terms and permutations."""
    vectors, index = (
        ceil_div(pixel_count * channels, machine.count_lanes(max(itemsize, WORD))),
        kernels.INDEX_BYTES,
    )
    return [
        (vectors + 1) * index,
        taps * channels * 2 * index,
        taps * channels * 2 * machine.vector,
    ]


def build_permutation_terms(
    tap_starts: Array, taps: Array, channels: int, itemsize: int, machine: Machine
) -> tuple[Array, Array]:
    """Each output vector's first term index, and the terms followed by their permutations."""
    sizes = get_term_bytes(len(tap_starts) - 1, len(taps), channels, itemsize, machine)
    starts, terms, permutations = (np.empty(size, np.uint8).view(np.intp) for size in sizes)
    count = kernels.list_resampling_terms(
        tap_starts, taps, channels, itemsize, starts, terms, permutations
    )
    terms, permutations = terms.reshape(-1, 2)[:count], permutations.view(f"V{2 * machine.vector}")
    # An integer scale factor repeats a few permutations, which then stay in cache.
    distinct, indices = np.unique(permutations[:count], return_inverse=True)
    terms[:, 1] = indices * permutations.itemsize + terms.strides[0] * np.arange(count, 0, -1)
    return starts, np.concatenate([terms.ravel(), distinct.view(np.intp)])
