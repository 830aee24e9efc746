"""`torchrl-fe run`."""

import os
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

import torch
import torch.distributed as dist
from typer import Argument, Option

from torchrl_fe.cli.options import DeviceName, Json, choose_device
from torchrl_fe.cli.output import show
from torchrl_fe.support.outputs import as_path
from torchrl_fe.support.progress import show_progress


def run(
    config: Annotated[Path, Argument(metavar="CONFIG.toml", help="What to learn, and how to score it.")],
    out: Annotated[Path | None, Option(metavar="DIR", help="By default runs/<name of the config>.")] = None,
    device: DeviceName = None,
    json: Json = False,
) -> None:
    """Run the experiment that a config file describes."""
    from torchrl_fe.cli.experiment import run_config  # only this command needs pydantic

    chosen = choose_device(device)
    group = None
    if "LOCAL_RANK" in os.environ:  # started by torchrun
        if chosen.type == "cuda":
            chosen = choose_device(f"cuda:{os.environ['LOCAL_RANK']}")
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
