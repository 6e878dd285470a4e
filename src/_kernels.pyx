# cython: language_level=3, boundscheck=False, wraparound=False, cdivision=True
# cython: auto_pickle=False, binding=False
"""The compiled kernels, built once for each instruction set.

Each entry point takes a plan from `voxwin.plans`, trusts it, and runs it on a `ThreadPool`.
"""

include "kernels/runtime/vectors.pxi"
include "kernels/runtime/elements.pxi"
include "kernels/runtime/views.pxi"
include "kernels/runtime/grid.pxi"
include "kernels/runtime/signals.pxi"
include "kernels/runtime/pace.pxi"
include "kernels/runtime/threads.pxi"
include "kernels/runtime/pages.pxi"
include "kernels/micro/move.pxi"
include "kernels/micro/halves.pxi"
include "kernels/micro/convert.pxi"
include "kernels/micro/accumulate.pxi"
include "kernels/micro/cells.pxi"
include "kernels/micro/moments.pxi"
include "kernels/micro/tally.pxi"
include "kernels/micro/activations.pxi"
include "kernels/micro/epilogue.pxi"
include "kernels/tiles/patches.pxi"
include "kernels/tiles/stage.pxi"
include "kernels/tiles/load.pxi"
include "kernels/tiles/inputs.pxi"
include "kernels/tiles/store.pxi"
include "kernels/pointwise/copy.pxi"
include "kernels/pointwise/blend.pxi"
include "kernels/pointwise/affine.pxi"
include "kernels/pointwise/norm_passes.pxi"
include "kernels/pointwise/norm.pxi"
include "kernels/pointwise/resample_rows.pxi"
include "kernels/pointwise/resample_taps.pxi"
include "kernels/pointwise/resample.pxi"
include "kernels/micro/reduce.pxi"
include "kernels/micro/runs.pxi"
include "kernels/micro/taps.pxi"
include "kernels/axis/spans.pxi"
include "kernels/axis/record.pxi"
include "kernels/axis/lines.pxi"
include "kernels/axis/sweeps.pxi"
include "kernels/axis/shifts.pxi"
include "kernels/axis/splats.pxi"
include "kernels/axis/source.pxi"
include "kernels/axis/separable.pxi"
include "kernels/axis/footprint.pxi"
include "kernels/pool/divisors.pxi"
include "kernels/pool/indices.pxi"
include "kernels/pool/pool.pxi"
include "kernels/pool/winners.pxi"
include "kernels/rank/keys.pxi"
include "kernels/rank/sort.pxi"
include "kernels/rank/network.pxi"
include "kernels/rank/histograms.pxi"
include "kernels/rank/singly.pxi"
include "kernels/rank/rank.pxi"
include "kernels/micro/gemm.pxi"
include "kernels/micro/stencil.pxi"
include "kernels/conv/survey.pxi"
include "kernels/conv/direct/input_tile.pxi"
include "kernels/conv/direct/forward.pxi"
include "kernels/conv/direct/weight_gradient.pxi"
include "kernels/conv/direct/channels.pxi"
include "kernels/conv/direct/depthwise.pxi"
include "kernels/conv/direct/positions.pxi"
include "kernels/conv/direct/columns.pxi"
include "kernels/conv/direct/strategies.pxi"
include "kernels/conv/winograd/transforms.pxi"
include "kernels/conv/winograd/blocks.pxi"
include "kernels/conv/winograd/weights.pxi"
include "kernels/conv/winograd/designed.pxi"
include "kernels/conv/winograd/estimate.pxi"
include "kernels/conv/winograd/repair.pxi"
include "kernels/conv/winograd/guard.pxi"
include "kernels/conv/winograd/forward.pxi"
include "kernels/conv/winograd/weight_gradient.pxi"

VECTOR_BYTES = VECTOR
GRID_AXES = GRID_RANK
VECTOR_REGISTERS = REGISTERS
INDEX_BYTES = sizeof(isize)
TALLY = dict(header_bytes=sizeof(Tally), moments_bytes=sizeof(Moments), sum_bytes=sizeof(double))
GEMM_WIDTH, GEMM_CHUNK = WIDEST, DEPTH_CHUNK
STENCIL = dict(most_taps=MOST_TAPS, short_block=SHORT_BLOCK, long_block=LONG_BLOCK, band=BAND,
               line_bytes=sizeof(Line))
WINOGRAD = dict(most_points=MAX_POINTS, line_lead=LINE_LEAD, size_bytes=sizeof(double))


def supported_isas():
    """The builds that this CPU can run, best first."""
    return ["avx512"] * has_avx512() + ["avx2"] * has_avx2() + ["baseline"]
