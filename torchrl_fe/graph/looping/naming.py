"""Names for arrays, from the variables of the source that made them, so that a reader can follow one by the other."""

import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

from torch import Tensor

_PACKAGE = "torchrl_fe."
_PLUMBING = (f"{_PACKAGE}graph.", f"{_PACKAGE}support.")
_REWRITING = f"{_PACKAGE}graph.looping.rewriting"  # whose variables are worth naming, but which is no origin
# For what no variable held.
_NOUNS = {
    "add": "sum",
    "sub": "difference",
    "mul": "product",
    "div": "ratio",
    "cat": "entries",
    "take": "found",
}
_NOUNS |= {"where": "chosen", "amax": "most", "amin": "least", "argmax": "first_best", "sum": "sum"}
_DEPTH_OF_FIELDS = 3


def calling_frames(outermost: FrameType) -> list[FrameType]:
    """Those of this package inside that one, from the outside in."""
    frames = []
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame is not outermost:
        module = frame.f_globals.get("__name__", "")
        if module.startswith(_PACKAGE) and (module == _REWRITING or not module.startswith(_PLUMBING)):
            frames.append(frame)
        frame = frame.f_back
    return frames[::-1]


def origin_of(frames: list[FrameType]) -> str:
    """The innermost function, with its module."""
    frames = [frame for frame in frames if frame.f_globals["__name__"] != _REWRITING]
    if not frames:
        return ""
    function = frames[-1].f_code.co_qualname.partition(".<")[0]
    return f"{frames[-1].f_globals['__name__'].removeprefix(_PACKAGE)}.{function}"


def noun_for(operator: str) -> str:
    """A name for the result of one of torch's."""
    return _NOUNS.get(operator, "part")


def variables_in(frames: list[FrameType]) -> Iterator[tuple[str, Tensor]]:
    """The tensors that local variables hold, themselves or as records."""
    for frame in frames:
        for name, value in frame.f_locals.items():
            held = _fields_of(value) if isinstance(value, tuple) else {name: value}
            yield from ((name, each) for name, each in held.items() if isinstance(each, Tensor))


def fields_in(frames: list[FrameType]) -> Iterator[tuple[str, Tensor]]:
    """The tensors in the fields of what local variables hold, the nearest first."""
    holders = [value for frame in frames[::-1] for value in frame.f_locals.values()]
    for _ in range(_DEPTH_OF_FIELDS):
        fields = [pair for holder in holders for pair in _fields_of(holder).items()]
        yield from ((name, value) for name, value in fields if isinstance(value, Tensor))
        holders = list({id(value): value for _, value in fields}.values())


def _fields_of(holder: Any) -> dict[str, Any]:
    if not type(holder).__module__.startswith(_PACKAGE):
        return {}
    if isinstance(holder, tuple):
        return holder._asdict()  # type: ignore[attr-defined]
    fields = getattr(holder, "__dict__", {})
    return fields | fields.get("_buffers", {})
