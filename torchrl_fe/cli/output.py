"""Results, as JSON or as lines for people."""

import json
import math
from collections.abc import Iterator
from typing import Any

from torchrl_fe.support.text import printable

# The bound is on solving the discrete problem. People would take it for the accuracy of the answer.
_LESS_MISLEADING = {"error_bound": "solver_tolerance (not the accuracy)"}


def as_json(result: Any) -> str:
    """Strict JSON, indented."""
    return json.dumps(_strict(result), indent=2)


def _strict(value: Any) -> Any:
    """JSON has no infinity, so it becomes null."""
    if isinstance(value, dict):
        return {key: _strict(entry) for key, entry in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(entry) for entry in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def show(result: dict[str, Any], wants_json: bool) -> None:
    """Print a result on standard output."""
    print(as_json(result) if wants_json else "\n".join(map(printable, _lines(result))))


def _lines(result: dict[str, Any], indent: str = "") -> Iterator[str]:
    for key, value in result.items():
        if value is None or value in ([], {}):
            continue
        key = _LESS_MISLEADING.get(key, key)
        if isinstance(value, list) and isinstance(value[0], dict):
            value = {name: [entry[name] for entry in value] for name in value[0]}
        if isinstance(value, dict):
            yield f"{indent}{key}:"
            yield from _lines(value, indent + "  ")
        else:
            yield f"{indent}{key}: {words(value)}"


def words(value: Any) -> str:
    """A value as people read it."""
    if isinstance(value, list | tuple):
        return ", ".join(
            f"({words(part)})" if isinstance(part, list | tuple) else words(part) for part in value
        )
    return f"{value:.6g}" if isinstance(value, float) else str(value)
