"""What each command takes. Its work is imported only when it runs, so that `--help` need not wait for torch."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from torchrl_fe.cli.options import AllowedName, DeviceName, Json, PolicyFile, Time, reads_logs, takes_settings
from torchrl_fe.methods.ferl.settings import FerlSettings
from torchrl_fe.methods.vrl.settings import VoronoiSettings


@reads_logs
@takes_settings(VoronoiSettings, FerlSettings)
def fit(
    logs: Annotated[list[Path], Argument(metavar="LOG...", help="Log files, or Minari folders.")],
    output: Annotated[Path, Option("--output", "-o", metavar="POLICY", help="Where to save the policy.")],
    algorithm: Annotated[str, Option(help="vrl, or ferl to learn on a mesh.")] = "vrl",
    allowed: AllowedName = None,
    action_range: Annotated[
        list[str] | None, Option(metavar="LOW,HIGH", help="The actuator's range. Repeat for each column.")
    ] = None,
    estimate: Annotated[bool, Option(help="Estimate the return from held-out episodes.")] = True,
    estimate_steps: Annotated[
        int | None, Option(min=1, help="Over how many; by default the longest episode's.")
    ] = None,
    details: Annotated[bool, Option("--details", help="Also list how the log was read and solved.")] = False,
    device: DeviceName = "cpu",
    json: Json = False,
    *,
    settings: dict[str, Any],
    reading: dict[str, Any],
) -> None:
    """Learn a policy from a log."""
    from torchrl_fe.cli import fitting

    if action_range:
        settings["actions"] = fitting.actuator_range(action_range)
    fitting.fit(
        logs, output, algorithm, allowed, estimate, estimate_steps, details, device, json, settings, reading
    )


def act(
    policy_file: PolicyFile,
    states: Annotated[str, Argument(metavar="STATES", help="A file of states, or one state as in 0.1,-2.")],
    t: Time = None,
    allowed: AllowedName = None,
    device: DeviceName = "cpu",
    json: Json = False,
) -> None:
    """Print the action for each state, one to a line."""
    from torchrl_fe.cli import using

    using.act(policy_file, states, t, allowed, device, json)


def evaluate(
    policy_file: PolicyFile,
    env: Annotated[str, Option(metavar="ID", help="A Gymnasium environment, such as CartPole-v1.")],
    episodes: int = 100,
    seed: int = 0,
    gamma: Annotated[float | None, Option(help="Discount the returns.")] = None,
    max_steps: Annotated[int, Option(help="Stop an episode that the environment does not.")] = 10_000,
    action_names: Annotated[
        str | None, Option(help="For word actions, their order there: left,right.")
    ] = None,
    allowed: AllowedName = None,
    device: DeviceName = "cpu",
    json: Json = False,
) -> None:
    """Score a policy on a Gymnasium environment."""
    from torchrl_fe.cli import using

    using.evaluate(policy_file, env, episodes, seed, gamma, max_steps, action_names, allowed, device, json)


@reads_logs
def inspect(
    files: Annotated[list[Path], Argument(metavar="LOG...|POLICY", help="Logs, or a saved policy.")],
    at: Annotated[str | None, Option(help="Explain a policy's decision at this state, as in 0.1,-2.")] = None,
    t: Time = None,
    allowed: AllowedName = None,
    sparsity: Annotated[bool, Option("--sparsity", help="Find the gaps in a log.")] = False,
    picture: Annotated[
        Path | None, Option("--output", "-o", metavar="FILE", help="Draw a log's columns there.")
    ] = None,
    json: Json = False,
    *,
    reading: dict[str, Any],
) -> None:
    """Show how a log is read, or how a policy was made."""
    from torchrl_fe.cli import using

    using.inspect(files, at, t, allowed, sparsity, picture, json, reading)


def run(
    config: Annotated[Path, Argument(metavar="CONFIG.toml", help="What to learn, and how to score it.")],
    out: Annotated[Path | None, Option(metavar="DIR", help="By default runs/<name of the config>.")] = None,
    settings: Annotated[
        list[str] | None, Option("--set", metavar="KEY=VALUE", help="Change a key, as in options.cells=64.")
    ] = None,
    device: DeviceName = "cpu",
    json: Json = False,
) -> None:
    """Run the experiment that a config file describes."""
    from torchrl_fe.cli import running

    running.run(config, out, settings or [], device, json)


def plot(
    policy_file: PolicyFile,
    output: Annotated[Path, Option("--output", "-o", metavar="FILE", help="A .png, .svg or .pdf file.")],
    axes: Annotated[str | None, Option(help="The state variables to draw over, as in 0,2.")] = None,
    at: Annotated[str | None, Option(help="A state whose other variables are held, as in 0,0,0.1,0.")] = None,
    coverage: Annotated[bool, Option("--coverage", help="Draw where there was data instead.")] = False,
    t: Time = None,
    allowed: AllowedName = None,
    device: DeviceName = "cpu",
    json: Json = False,
) -> None:
    """Draw a policy's values and actions, or a safe set."""
    from torchrl_fe.cli import using

    using.plot(policy_file, output, axes, at, coverage, t, allowed, device, json)


def export(
    policy_file: PolicyFile,
    output: Annotated[Path, Option("--output", "-o", metavar="FILE", help="The .c or .onnx file to write.")],
    precision: Annotated[str, Option(help="The type of its inputs: float32 or float64.")] = "float32",
    max_bytes: Annotated[int | None, Option(help="The flash that a C controller may take.")] = None,
    system: Annotated[
        str | None, Option(metavar="NAME|FILE.py:NAME", help="Report what --max-bytes costs in this problem.")
    ] = None,
    env: Annotated[
        str | None, Option(metavar="ID", help="Report that in this Gymnasium environment.")
    ] = None,
    allowed: AllowedName = None,
    dt: Annotated[float | None, Option(help="For a safe set, the control period of its filter.")] = None,
    listed: Annotated[bool, Option("--listed", help="For a safe set, give only its listed actions.")] = False,
    json: Json = False,
) -> None:
    """Write a policy as a controller in C or ONNX."""
    from torchrl_fe.cli import exporting

    exporting.export(policy_file, output, precision, max_bytes, system, env, allowed, dt, listed, json)
