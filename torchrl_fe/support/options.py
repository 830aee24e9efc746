"""Checks numbers, switches and choices. It does without torch, so that `--help` can."""

import math
import numbers
from collections.abc import Collection
from typing import Any

_LONGEST_HISTORY = 200  # steps; every earlier variable is tried, and the work grows with their square


def _scalar(value: Any) -> Any:
    return value.item() if getattr(value, "ndim", None) == 0 else value


def as_count(name: str, value: Any, least: int = 1) -> int:
    """A whole number of at least `least`, in whatever type it came."""
    value = _scalar(value)
    whole = isinstance(value, numbers.Real) and not isinstance(value, bool) and float(value).is_integer()
    if not whole or value < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, got {value!r}")
    return int(value)


def as_number(name: str, value: Any, low: float = 0, high: float = math.inf, ends: str = "()") -> float:
    """A number in an interval, whose `ends` are written as in mathematics: "(]" is low < value <= high."""
    value = _scalar(value)
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        number = float(value)
        if low < number < high or (number == low and ends[0] == "[") or (number == high and ends[1] == "]"):
            return number
    raise ValueError(f"{name} must be a number in {ends[0]}{low:g}, {high:g}{ends[1]}, got {value!r}")


def as_switch(name: str, value: Any) -> bool:
    """True or false, in any of the types that mean it. Text is refused, since "false" is true in Python."""
    value = _scalar(value)
    if not isinstance(value, numbers.Integral) or value not in (0, 1):
        raise ValueError(f"{name} must be True or False, got {value!r:.80}")
    return bool(value)


def as_names(name: str, value: Any, count: int | None = None) -> list[str] | None:
    """A list of labels, or None."""
    if value is None:
        return None
    if isinstance(value, str) or not hasattr(value, "__len__") or count not in (None, len(value)):
        raise ValueError(f"{name} needs {count or 'a list of'} name(s), got {value!r:.80}")
    return [str(label) for label in value]


def refuse_options(reason: str, **options: Any) -> None:
    """Raise if any of these was given, since it would have no effect. `reason` follows its name."""
    for name, value in options.items():
        if value is not None:
            raise ValueError(f"{name} {reason}; leave it out")


def require_choice(name: str, value: Any, choices: Collection[Any]) -> None:
    """Raise unless `value` is one of `choices`."""
    if value not in list(choices):
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}")


def as_history(name: str, value: Any) -> int:
    """A user's number of steps, checked."""
    steps = as_count(name, value, least=0)
    if steps > _LONGEST_HISTORY:
        raise ValueError(
            f"{name} = {steps:,} is above the limit of {_LONGEST_HISTORY} steps; lower it, or sample more slowly"
        )
    return steps
