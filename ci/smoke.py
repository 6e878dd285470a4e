"""Checks an installed voxwin: `smoke.py numpy|torch|tensorflow [--framework-first]`.

The named framework must be the only one installed.
"""

import importlib
import importlib.resources
import subprocess
import sys
from pathlib import Path

import numpy as np

framework = sys.argv[1]
if "--framework-first" in sys.argv:
    importlib.import_module(framework)
voxwin = importlib.import_module("voxwin")

rng = np.random.default_rng(0)
x, weight = rng.random((1, 32, 24, 24, 24), np.float32), rng.random((32, 32, 3, 3, 3), np.float32)
y = voxwin.conv(x, weight)
np.testing.assert_allclose(
    y[0, :, 0, 0, 0], np.tensordot(weight, x[0, :, :3, :3, :3], 4), rtol=1e-4
)
assert (importlib.resources.files("voxwin") / "py.typed").is_file()

for module, extra in (
    ("voxwin_torch", "torch"),
    ("voxwin_tf", "tensorflow"),
    ("voxwin.dask", "dask"),
):
    try:
        adapter = importlib.import_module(module)
    except ImportError as error:
        assert extra != framework and f"voxwin[{extra}]" in str(error), error
        continue
    assert extra == framework, f"{module} imported without {extra}"
    library = importlib.import_module(framework)
    if framework == "torch":
        arguments = library.from_numpy(x), library.from_numpy(weight)
        actual, expected = adapter.functional.conv3d(*arguments), library.conv3d(*arguments)
    else:
        arguments = np.moveaxis(x, 1, -1), weight.transpose(2, 3, 4, 1, 0)
        actual, expected = adapter.convolution(*arguments), library.nn.convolution(*arguments)
    np.testing.assert_allclose(actual, expected, rtol=1e-4)

if framework == "torch":
    program = "import torch; torch.conv3d(torch.ones(1, 8, 32, 32, 32), torch.ones(8, 8, 3, 3, 3))"
    command = [Path(sys.executable).with_name("voxwin"), "run", "python", "-c", program]
    stderr = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert "voxwin ran 1 call" in stderr, stderr
print(f"voxwin works with {' '.join(sys.argv[1:])}")
