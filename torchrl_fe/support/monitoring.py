"""Sets up a public call's ranks and checkpoint, and gives its long loops one callback for both."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple, ParamSpec, TypeVar

from torch import Tensor

from torchrl_fe.support.archives import Archive
from torchrl_fe.support.checkpoints import Checkpoint, CheckpointWriter
from torchrl_fe.support.devices import ignoring_the_default_device
from torchrl_fe.support.progress import stage
from torchrl_fe.support.ranks import ALONE, Ranks, current_ranks
from torchrl_fe.support.threads import yielding_the_cores

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
Value = TypeVar("Value")

# Takes the share of the work that is done, and a function that gives the state to resume from.
Callback = Callable[[float, Callable[[], Archive]], None]

_writer: ContextVar[CheckpointWriter | None] = ContextVar("checkpoint", default=None)


class Monitor(NamedTuple):
    """What a long loop gets: where it had come to before a kill, and whom to tell as it goes on."""

    resumed: Archive | None
    callback: Callback


@contextmanager
def _setting(variable: ContextVar[Value], value: Value) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


@contextmanager
def monitored(description: str, signature: Callable[[], Tensor], once: bool = False) -> Iterator[Monitor]:
    """One stage of long work. Stages inside it show their progress, but are not checkpointed.

    Args:
        signature: tells this work from any other. It is called only if there is a checkpoint.
        once: delete the checkpoint when the stage is done, for work that should not be reused.
    """
    writer = _writer.get()
    with stage(description) as reached, _setting(_writer, None):

        def callback(share: float, state: Callable[[], Archive]) -> None:
            reached(share)
            if writer is not None:
                writer.update(state)

        yield Monitor(None if writer is None else writer.begin(signature()), callback)
    if writer is not None and once:
        writer.discard()


def on_one_rank(work: Callable[[], Result]) -> Result:
    """The result of work that is not divided, and that must be the same on every rank."""
    ranks = current_ranks.get()
    with _setting(current_ranks, ALONE):
        return ranks.from_first(work)


def entry_point(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Run a public function under its `group=` and `checkpoint=`, and say in its report if it resumed."""

    @functools.wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        ranks = Ranks(kwargs.get("group"))
        checkpoint: Any = kwargs.get("checkpoint")
        if checkpoint is not None and not isinstance(checkpoint, Checkpoint):
            checkpoint = Checkpoint(checkpoint)
        writer = None if checkpoint is None else CheckpointWriter(checkpoint, ranks)
        with _setting(current_ranks, ranks), _setting(_writer, writer), yielding_the_cores():
            result: Any = function(*args, **kwargs)
        if writer is not None and writer.resumed and hasattr(result, "report"):
            result.report["resumed_from"] = str(checkpoint.path)
        return result

    return ignoring_the_default_device(call)
