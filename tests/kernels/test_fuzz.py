import kernel_cases
import pytest


@pytest.mark.parametrize("first_seed", range(0, 1000, 100))
def test_random_cases_match_reference(first_seed):
    for seed in range(first_seed, first_seed + 100):
        print(f"python tests/kernel_cases.py 1 {seed}")
        kernel_cases.check_seed(seed)
