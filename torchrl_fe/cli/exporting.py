"""`torchrl-fe export`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from torchrl_fe.cli.options import Json, PolicyFile, require_separate
from torchrl_fe.cli.output import show
from torchrl_fe.policies.loading import load


def export(
    policy_file: PolicyFile,
    output: Annotated[Path, Option("--output", "-o", metavar="FILE", help="The .onnx file to write.")],
    json: Json = False,
) -> None:
    """Write a policy as an ONNX controller."""
    require_separate(output, policy_file)
    load(policy_file).export(output)
    show({"saved": str(output)}, json)
