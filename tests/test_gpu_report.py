"""The command for a GPU's owner, at toy sizes: it must not first be run on their machine."""

import importlib
import os
import re
import subprocess
import sys

import gpu_report
import pytest
import torch

# Of the packages that the project declares, a machine with a GPU may lack any of these.
OPTIONAL = [
    *("bs4", "gymnasium", "h5py", "hdf5storage", "hypothesis", "lz4", "matplotlib", "minari", "onnx"),
    *("onnxruntime", "openpyxl", "pandas", "PIL", "psutil", "pyarrow", "pydantic", "rich", "safetensors"),
    *("scipy", "stable_baselines3", "tensordict", "threadpoolctl", "torchrl", "typer", "xdist"),
]


@pytest.mark.parametrize(
    ("row", "sizes"),
    [
        ("neighbours", [100]),
        ("backup", [6]),
        ("plans", [200]),
        ("dubins", [4]),
        ("rollouts", [8, 2]),
        ("segments", [50]),
    ],
)
def test_each_row_gives_a_figure(row, sizes, real_device):
    assert re.match(r"[\d.e-]+(M| s)", getattr(gpu_report, row)(torch.device(real_device), *sizes))


def test_a_row_that_fails_or_runs_out_of_time_says_so():
    assert gpu_report.last_line(["-c", "print(1); print(2)"], 60) == ("2", True)
    assert gpu_report.last_line(["-c", "print('1 failed'); exit(1)"], 60) == ("failed: 1 failed", False)
    assert gpu_report.last_line(["-c", "while True: pass"], 0.1) == ("out of time", False)


def test_a_row_is_skipped_only_for_a_package_that_is_missing():
    assert (
        gpu_report.result_of(importlib.import_module, "absent_package.part")
        == "skipped: needs absent_package"
    )
    with pytest.raises(ModuleNotFoundError):
        gpu_report.result_of(importlib.import_module, "torchrl_fe.absent_part")


def printed_without(packages, *options):
    """By the report's run of pytest, in a Python that cannot import these packages."""
    program = (
        f"import sys; sys.modules.update(dict.fromkeys({packages})); sys.path.insert(0, 'experiments'); "
        "import gpu_report, pytest; sys.exit(pytest.main(gpu_report.pytest_arguments()[2:] + sys.argv[1:]))"
    )
    environment = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    command = [sys.executable, "-c", program, *options]
    done = subprocess.run(command, cwd=gpu_report.ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_no_device_test_is_lost_with_its_module_for_a_missing_package():
    found, expected = (
        re.findall(r"^tests/\S+::.*", printed_without(packages, "--collect-only", "-qq"), re.MULTILINE)
        for packages in (OPTIONAL, ["xdist"])
    )
    assert len(expected) > 100
    assert found == expected


def test_a_test_that_needs_a_missing_package_is_skipped_by_name():
    printed = printed_without(
        OPTIONAL, "tests/kernels/test_neighbours.py", "-k", "follows_the_rule or many_queries"
    )
    assert "needs hypothesis" in printed
    assert "needs scipy" in printed
