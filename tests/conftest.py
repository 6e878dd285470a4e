import sys

import numpy as np
import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """PyTorch 2.9 has no Dynamo on Python 3.14, so a test that reaches it is skipped there."""
    try:
        return (yield)
    except Exception as error:
        torch = sys.modules.get("torch")
        if torch and torch.__version__ < "2.10" and "Python 3.14+" in str(error):
            pytest.skip(str(error))
        raise
