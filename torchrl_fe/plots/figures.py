"""Making, labelling and saving figures."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torchrl_fe.archives import replacing
from torchrl_fe.text import printable

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def new_figure(panels: int, stacked: bool = False) -> tuple["Figure", Any]:
    """A figure, and its panels side by side or stacked over one horizontal axis."""
    from matplotlib.figure import Figure

    if stacked:
        figure = Figure(figsize=(8, 0.6 + 1.4 * panels), dpi=120, layout="constrained")
        return figure, figure.subplots(panels, 1, sharex=True, squeeze=False)[:, 0]
    figure = Figure(figsize=(5.2 * panels, 4.2), dpi=120, layout="constrained")
    return figure, figure.subplots(1, panels, squeeze=False)[0]


def literal(text: str) -> str:
    """A user's words, which matplotlib must not read as a formula."""
    return printable(text).replace("$", r"\$")


def save_figure(figure: "Figure", path: str | os.PathLike[str]) -> None:
    suffix = Path(path).suffix[1:].lower()
    if suffix not in ("png", "jpg", "jpeg", "svg", "pdf", "eps"):
        raise ValueError(f"{path} does not end in a picture format; use .png, .jpg, .svg, .pdf or .eps")
    with replacing(path) as partial:
        figure.savefig(partial, format=suffix)


def state_labels(names: Sequence[str] | None, dimension: int) -> list[str]:
    return [literal(name) for name in names or [f"x{axis}" for axis in range(dimension)]]
