"""Installs that cannot be written to, and processes that cannot have all the machine's memory."""

import os
import re
import subprocess
import sys

import pytest

import torchrl_fe as fe
from torchrl_fe.support import memory

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="these limits are Linux's")

TOO_LARGE = """
import psutil, resource, torchrl_fe as fe
problem, solve = fe.systems.pendulum(2), fe.solve_hjb
used = psutil.Process().memory_info()
limit = used.{used} + 10**9
resource.setrlimit(resource.{kind}, (limit, limit))
try:
    solve(problem, 80)
except ValueError as error:
    print(error)
"""


def python(code, **environment):
    done = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, env=os.environ | environment
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize(("kind", "used"), [("RLIMIT_AS", "vms"), ("RLIMIT_DATA", "data")])
def test_work_past_a_ulimit_is_refused(kind, used):
    printed = python(TOO_LARGE.format(kind=kind, used=used))
    # The call's own threads take some address space.
    assert re.search(r"(0\.9|1\.0) GB are free under this process's ulimit", printed)


@pytest.mark.parametrize(
    ("membership", "folder", "files"),
    [
        ("0::/pod/job", "pod", ("memory.max", "memory.current", "inactive_file")),
        ("0::/", "", ("memory.max", "memory.current", "inactive_file")),
        (
            "4:memory:/docker/abc",
            "memory",
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
        ),
    ],
)
def test_work_past_a_containers_limit_is_refused(membership, folder, files, tmp_path, monkeypatch):
    (tmp_path / "pod/job").mkdir(parents=True)
    (tmp_path / "pod/job/memory.max").write_text("max\n")
    (tmp_path / folder).mkdir(exist_ok=True)
    (tmp_path / folder / files[0]).write_text("1000000000\n")
    (tmp_path / folder / files[1]).write_text("900000000\n")
    (tmp_path / folder / "memory.stat").write_text(f"anon 5\n{files[2]} 200000000\n")
    (tmp_path / "cgroup").write_text(f"3:cpu:/\n{membership}\n")
    monkeypatch.setattr(memory, "_CGROUPS", tmp_path)
    monkeypatch.setattr(memory, "_MEMBERSHIP", tmp_path / "cgroup")
    with pytest.raises(ValueError, match=r"0\.3 GB are free in this container"):
        fe.solve_hjb(fe.systems.pendulum(2), 40)


def test_a_policy_acts_where_no_cache_can_be_written(tmp_path):
    """Root may write anywhere, so the refusal is put where numba tries each folder."""
    fe.solve_hjb(fe.systems.line(), 4).save(tmp_path / "policy")
    code = (
        "import tempfile, torchrl_fe as fe\n"
        "def refuse(*_, **__): raise PermissionError\n"
        "tempfile.TemporaryFile = refuse\n"
        f"print(fe.load({str(tmp_path / 'policy')!r}).act([0.9]).item())\n"
        "from torchrl_fe.kernels.cpu.location import _locate\n"
        "print(_locate.stats.cache_path)"
    )
    assert python(code).split() == ["1.0", "None"]
