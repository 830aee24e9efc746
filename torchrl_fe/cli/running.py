"""`torchrl-fe run`."""

import os
from contextlib import nullcontext
from pathlib import Path

import torch
import torch.distributed as dist

from torchrl_fe.cli.experiment import run_config
from torchrl_fe.cli.output import show
from torchrl_fe.support.checks import as_device
from torchrl_fe.support.outputs import as_path
from torchrl_fe.support.progress import show_progress


def run(config: Path, out: Path | None, device: str, json: bool) -> None:
    """Run the experiment that a config file describes."""
    chosen = as_device(device)
    group = None
    if "LOCAL_RANK" in os.environ:  # started by torchrun
        if chosen.type == "cuda":
            chosen = as_device(f"cuda:{os.environ['LOCAL_RANK']}")
            torch.cuda.set_device(chosen)
        dist.init_process_group("nccl" if chosen.type == "cuda" else "gloo")
        group = dist.group.WORLD
    with show_progress() if group is None or group.rank() == 0 else nullcontext():
        record = run_config(as_path(config), as_path(out or Path("runs") / config.stem), chosen, group)
    # Not after a failure: that must exit at once, which makes torchrun and the other ranks stop.
    if group is not None:
        dist.destroy_process_group()
    if record:
        show(record if json else {key: record[key] for key in ("report", "results", "check", "files")}, json)
