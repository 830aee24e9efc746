"""Progress of long work. Nothing is shown unless the caller is inside `show_progress()`."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.progress import Progress

_display: ContextVar["Progress | None"] = ContextVar("display", default=None)
_SECONDS_BETWEEN_LINES = 5.0


@contextmanager
def show_progress() -> Iterator[None]:
    """Show the library's progress on standard error: bars on a terminal, else a line now and then."""
    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as display:
        token = _display.set(display)
        try:
            yield
        finally:
            _display.reset(token)


@contextmanager
def stage(description: str) -> Iterator[Callable[[float], None]]:
    """Yield a function that takes the share of this stage that is done, from 0 to 1."""
    display = _display.get()
    if display is None:
        yield lambda share: None
        return
    task = display.add_task(description, total=1.0)
    last_line = time.monotonic()

    def reached(share: float) -> None:
        nonlocal last_line
        display.update(task, completed=share)
        if display.disable and time.monotonic() - last_line > _SECONDS_BETWEEN_LINES:
            display.console.print(f"{description}: {share:.0%}")
            last_line = time.monotonic()

    try:
        yield reached
    finally:
        display.remove_task(task)


def chunks(description: str, total: int, size: int) -> Iterator[slice]:
    """Slices that cover `range(total)`, reported as one stage."""
    with stage(description) as reached:
        for start in range(0, total, size):
            yield slice(start, min(start + size, total))
            reached(min(start + size, total) / total)


def counted(description: str, total: int) -> Iterator[int]:
    """`range(total)`, reported as one stage."""
    return (each.start for each in chunks(description, total, 1))
