"""Runs the sm_90 PTX that Triton really builds, on the CPU, and checks each access to memory for its bounds.

Triton's interpreter runs only the Python source, and rounds `fma` twice. This also tests what the compiler made of
it. It needs a C compiler, and a process of its own, since the interpreter replaces the compiler for a whole process:

    def rollout(starts):  # at the top level of a test file
        return Kernel(function, "triton")(starts)

    states, (usage,) = on_ptx(rollout, starts)
"""

import inspect
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import pytest


class Usage(NamedTuple):
    """What one compiled kernel takes. Spills go to the stack."""

    name: str
    registers: int
    stack_bytes: int
    shared_bytes: int
    ptx: str


def on_ptx(function, *arguments):
    """What `function(*arguments)` returns in a new process, and the `Usage` of each kernel compiled there.

    In that process the "triton" backend takes CPU tensors. The arguments and the result are pickled.
    """
    pytest.importorskip("triton")
    if not shutil.which("cc"):
        pytest.skip("needs cc")
    environment = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join(sys.path)}
    with tempfile.TemporaryDirectory() as folder:
        exchange = Path(folder, "exchange.pickle")
        exchange.write_bytes(pickle.dumps((inspect.getfile(function), function.__name__, arguments)))
        command = [sys.executable, "-m", f"{__name__}.launching", exchange]
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return pickle.loads(exchange.read_bytes())
