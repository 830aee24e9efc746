"""Copies of what the user stated, with some of it changed."""

import copy
import inspect
from typing import Any, TypeVar

Stated = TypeVar("Stated")


def rebuilt(original: Stated, kind: Any, changes: dict[str, Any]) -> Stated:
    """Run the constructor of `kind` again on a copy, so that a subclass and extra attributes survive."""
    names = inspect.signature(kind).parameters
    if unknown := [name for name in changes if name not in names]:
        raise ValueError(
            f"{type(original).__name__} has no {unknown[0]!r} to replace; it has {', '.join(names)}"
        )
    kept = {name: value for name, value in vars(original).items() if name in names}
    result = copy.copy(original)
    kind.__init__(result, **kept | changes)
    return result
