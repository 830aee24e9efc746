import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import torchrl_fe


def test_every_triton_kernel_compiles_for_sm_90_without_fused_arithmetic():
    pytest.importorskip("triton")
    script = Path(__file__).with_name("compile_for_h100.py")
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    done = subprocess.run([sys.executable, script], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    sources = (path.read_text() for path in Path(torchrl_fe.__file__).parent.glob("kernels/cuda/*.py"))
    kernels = {name for source in sources for name in re.findall(r"def (\w+_kernel)\(", source)}
    (count,) = re.findall(r"registers (\d+)", done.stdout)
    assert int(count) <= 128  # for the walk, at k = 16 in 4-D and float64
    assert set(done.stdout.splitlines()) == {f"registers {count}", *(f"{name} unfused" for name in kernels)}
