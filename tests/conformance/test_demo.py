import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
def test_short_demo_matches_both_frameworks(tmp_path):
    demo, image_path = Path(__file__).parents[2] / "examples" / "demo", tmp_path / "demo.png"
    command = [sys.executable, demo, "--steps=3", "--voxel=3", f"--out={image_path}"]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    differences = [float(line.split()[-1]) for line in lines if line.count(" s ") == 2]
    assert len(differences) == 12
    assert max(differences) < 1e-4
    assert image_path.stat().st_size
