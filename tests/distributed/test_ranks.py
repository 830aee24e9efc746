"""Real processes on loopback."""

import json
import os
import runpy
import subprocess
import sys
import time
from pathlib import Path

import pandas as pd
import psutil
import pytest
import torch

import torchrl_fe as fe

WORK = Path(__file__).with_name("shared_work.py")
PROBLEM = """
import os
import torchrl_fe as fe

def make(failing_rank="none"):
    pendulum = fe.systems.pendulum()
    def dynamics(x, u):
        if os.environ.get("RANK") == failing_rank and x.any() and len(x) > 4000:  # any() stops a trace
            raise ValueError("this rank's own fault")
        return pendulum.dynamics(x, u)
    return pendulum.replace(dynamics=dynamics)
"""


def torchrun(ranks, *arguments, **options):
    launch = [
        "-m",
        "torch.distributed.run",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
        "--local-addr=127.0.0.1",
    ]
    command = [sys.executable, *launch, f"--nproc-per-node={ranks}", *map(str, arguments)]
    environment = os.environ | {
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    }
    return subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options
    )


def finish(job):
    try:
        return *job.communicate(timeout=300), job.returncode
    finally:
        job.terminate()


def write_config(folder, text):
    (folder / "mine.py").write_text(PROBLEM)
    (folder / "job.toml").write_text(text + '\nsource.system = "mine.py:make"\nevaluation.steps = 5\n')
    return (
        "-m",
        "torchrl_fe",
        "run",
        folder / "job.toml",
        "--out",
        folder / "out",
        "--device",
        "cpu",
        "--json",
    )


def test_three_ranks_give_the_results_of_one_with_a_third_of_the_table(tmp_path):
    expected, table_bytes = runpy.run_path(str(WORK))["run_all"](None)
    _, errors, status = finish(torchrun(3, WORK, tmp_path))
    assert status == 0, errors
    for rank in range(3):
        results, held = torch.load(tmp_path / f"{rank}.pt")
        assert held == pytest.approx(table_bytes / 3, rel=0.01)
        for name, found in results.items():
            tolerance = (
                2e-5 if name in ("replay", "obstacles") else 2e-9
            )  # those two are solved to the default tol
            torch.testing.assert_close(found, expected[name], rtol=0, atol=tolerance, msg=name)


def test_a_rank_that_fails_ends_the_job_with_its_error(tmp_path):
    command = write_config(
        tmp_path, 'algorithm = "hjb"\noptions.cells = 64\nsource.options.failing_rank = "1"'
    )
    _, errors, status = finish(torchrun(2, *command))
    assert status != 0
    assert "error: this rank's own fault" in errors


def test_a_killed_job_resumes_on_another_number_of_ranks(tmp_path):
    settings = 'algorithm = "ferl"\ncheckpoint_seconds = 0\nsource.total_steps = 40001'
    command = write_config(tmp_path, settings + "\noptions = {cells = 8, trajectories = 100}")
    job, deadline = torchrun(2, *command), time.monotonic() + 200
    while not list(tmp_path.glob("out/checkpoint-*")) and job.poll() is None and time.monotonic() < deadline:
        time.sleep(0.01)
    for process in [*psutil.Process(job.pid).children(recursive=True), job]:
        process.kill()
    job.communicate()
    (checkpoint,) = tmp_path.glob("out/checkpoint-*")
    reached = fe.FERL.load(checkpoint).segments
    assert 0 < reached < 40_001
    printed, errors, status = finish(torchrun(1, *command))
    assert status == 0, errors
    report = json.loads(printed)["report"]
    assert report["segments"] == 40_001
    assert not checkpoint.exists()
    assert report["curve"][0]["segments"] > reached
    assert "Resuming from the checkpoint" in errors


def test_ranks_share_the_points_of_a_sweep(tmp_path):
    command = write_config(tmp_path, 'algorithm = "hjb"\nsweep.options.cells = [4, 6, 8]')
    printed, errors, status = finish(torchrun(2, *command))
    assert (status, json.loads(printed)["points"]) == (0, 3), errors
    assert pd.read_csv(tmp_path / "out/results.csv")["vertices"].tolist() == [4 * 5, 6 * 7, 8 * 9]
