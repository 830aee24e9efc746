"""`torchrl-fe run`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from torchrl_fe.cli.options import DeviceName, Json, choose_device
from torchrl_fe.cli.output import show
from torchrl_fe.progress import show_progress


def run(
    config: Annotated[Path, Argument(metavar="CONFIG.toml", help="What to learn, and how to score it.")],
    out: Annotated[Path | None, Option(metavar="DIR", help="By default runs/<name of the config>.")] = None,
    device: DeviceName = None,
    json: Json = False,
) -> None:
    """Run the experiment that a config file describes."""
    from torchrl_fe.cli.experiment import run_config  # only this command needs pydantic

    with show_progress():
        record = run_config(config, out or Path("runs") / config.stem, choose_device(device))
    show(record if json else {key: record[key] for key in ("report", "results", "files")}, json)
