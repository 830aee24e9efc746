"""Making, labelling and saving figures."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from torchrl_fe.support.outputs import FilePath, as_path, replacing
from torchrl_fe.support.seals import sealed_kind
from torchrl_fe.support.text import printable

if TYPE_CHECKING:
    from matplotlib.figure import Figure

PICTURE_FILE = sealed_kind(
    "a picture", [".png", ".jpg", ".jpeg", ".svg", ".pdf", ".eps"], ".png, .jpg, .svg, .pdf or .eps"
)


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


def save_figure(figure: "Figure", path: FilePath) -> None:
    """Write a picture in the format that its name ends in."""
    suffix = as_path(path).suffix.lower()
    with replacing(path, PICTURE_FILE) as draft:
        figure.savefig(draft, format=suffix[1:])


def state_labels(names: Sequence[str] | None, dimension: int) -> list[str]:
    """A label for each axis."""
    return [literal(name) for name in names or [f"x{axis}" for axis in range(dimension)]]
