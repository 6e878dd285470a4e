"""`python tests/kernel_cases.py COUNT [FIRST_SEED]` checks COUNT random cases."""

import sys

import numpy as np
from fuzz.convolution import check_convolution
from fuzz.filters import check_footprint, check_separable
from fuzz.fusion import check_fusion
from fuzz.harness import GuardedAllocator
from fuzz.norms import check_norm
from fuzz.patches import check_patches
from fuzz.pooling import check_average, check_filters, check_selection
from fuzz.ranks import check_masked_selection, check_permuted_pool, check_rank_filter
from fuzz.resampling import check_resampling

CHECKS = [check_patches, check_selection, check_average, check_norm, check_resampling]
CHECKS += [check_filters, check_fusion, *[check_convolution] * 4]
CHECKS += [check_permuted_pool, check_rank_filter, check_masked_selection]
CHECKS += [check_footprint, check_separable]


def check_seed(seed):
    rng = np.random.default_rng(seed)
    with GuardedAllocator(rng) as arrays:
        CHECKS[seed % len(CHECKS)](rng, arrays)


if __name__ == "__main__":
    count, first = int(sys.argv[1]), int(sys.argv[2]) if len(sys.argv) > 2 else 0
    for seed in range(first, first + count):
        print(f"seed {seed}", end="\r", flush=True)
        check_seed(seed)
    print(f"{count} cases passed")
