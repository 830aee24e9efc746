"""`torchrl-fe export`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from torchrl_fe.cli.options import Json, PolicyFile, refuse_flags
from torchrl_fe.cli.output import show
from torchrl_fe.policies.loading import load
from torchrl_fe.policies.safety import SafeSet
from torchrl_fe.support.settings import given


def export(
    policy_file: PolicyFile,
    output: Annotated[Path, Option("--output", "-o", metavar="FILE", help="The .onnx file to write.")],
    precision: Annotated[str, Option(help="The type of its inputs: float32 or float64.")] = "float32",
    dt: Annotated[float | None, Option(help="For a safe set, the control period of its filter.")] = None,
    json: Json = False,
) -> None:
    """Write a policy as an ONNX controller."""
    policy = load(policy_file)
    if not isinstance(policy, SafeSet):
        refuse_flags("a policy that is no safe set", dt=dt)
    policy.export(output, precision=precision, **given(dt=dt))
    show({"saved": str(output)}, json)
