"""`torchrl-fe run`."""

import os
from contextlib import nullcontext
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from torchrl_fe.cli.config import read_study
from torchrl_fe.cli.experiment import run_config
from torchrl_fe.cli.output import show
from torchrl_fe.cli.sweeping import run_sweep
from torchrl_fe.support.checks import as_device
from torchrl_fe.support.outputs import as_path
from torchrl_fe.support.progress import show_progress

_SHOWN = ("report", "results", "check", "points", "resumed", "failed", "files")
_LONGEST_POINT = timedelta(days=7)  # for which a rank that is done waits


def run(config: Path, out: Path | None, settings: list[str], device: str, json: bool) -> None:
    """Run the experiment that a config file describes."""
    chosen = as_device(device)
    study = read_study(as_path(config), settings)
    folder = as_path(config).parent
    out = as_path(out or Path("runs") / config.stem)
    group = None
    if "LOCAL_RANK" in os.environ:  # started by torchrun
        if chosen.type == "cuda":
            chosen = as_device(f"cuda:{os.environ['LOCAL_RANK']}")
            torch.cuda.set_device(chosen)
        dist.init_process_group(
            "nccl" if chosen.type == "cuda" else "gloo", timeout=_LONGEST_POINT if study.swept else None
        )
        group = dist.group.WORLD
    with show_progress() if group is None or group.rank() == 0 else nullcontext():
        if study.swept:
            record = run_sweep(study, folder, out, chosen, group)
        else:
            record = run_config(study.points[0].config, folder, out, chosen, group)
    # Not after a failure: that must exit at once, which makes torchrun and the other ranks stop.
    if group is not None:
        dist.destroy_process_group()
    if record:
        show(record if json else {key: record[key] for key in _SHOWN if key in record}, json)
    if record.get("failed"):
        raise ValueError(
            f"{record['failed']} of {record['points']} points failed; results.csv gives each error"
        )
