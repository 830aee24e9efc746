"""The `torchrl-fe` command."""

import atexit
import gc
import sys
from collections.abc import Sequence

import typer

from torchrl_fe.cli import commands
from torchrl_fe.support.errors import NotConverged
from torchrl_fe.support.text import printable

_OBJECTS_BETWEEN_COLLECTIONS = 200_000

app = typer.Typer(
    help="Near-optimal controllers from logs, simulators and differential equations.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (
    commands.fit,
    commands.act,
    commands.evaluate,
    commands.inspect,
    commands.run,
    commands.plot,
    commands.export,
):
    # A state such as -0.5,0 looks like an option.
    app.command(context_settings={"ignore_unknown_options": command is commands.act})(command)


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a command. An error becomes one line on standard error."""
    if arguments is None:
        _collect_garbage_seldom()
    try:
        app(arguments, prog_name="torchrl-fe")
    except (ValueError, OSError, NotConverged) as error:
        print(f"error: {printable(' '.join(str(error).split()))}", file=sys.stderr)
        sys.exit(1)


def _collect_garbage_seldom() -> None:
    """In the command's own process. Torch and numba make a million lasting objects, and each collection visits all."""
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    atexit.register(gc.freeze)
