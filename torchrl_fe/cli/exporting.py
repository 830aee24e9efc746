"""`torchrl-fe export`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from torchrl_fe.cli.options import Json, PolicyFile
from torchrl_fe.cli.output import show
from torchrl_fe.policies.loading import load


def export(
    policy_file: PolicyFile,
    output: Annotated[Path, Option("--output", "-o", metavar="FILE", help="The .onnx file to write.")],
    precision: Annotated[str, Option(help="The type of its inputs: float32 or float64.")] = "float32",
    json: Json = False,
) -> None:
    """Write a policy as an ONNX controller."""
    load(policy_file).export(output, precision=precision)
    show({"saved": str(output)}, json)
