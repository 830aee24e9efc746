"""The command for a GPU's owner, at toy sizes: it must not first be run on their machine."""

import re

import gpu_report
import pytest
import torch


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
