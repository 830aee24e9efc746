"""Making, labelling and saving figures."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torchrl_fe.policies.files import replacing
from torchrl_fe.text import printable

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def new_figure(panels: int) -> tuple["Figure", Any]:
    """A figure, and its panels side by side."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(5.2 * panels, 4.2), dpi=120, layout="constrained")
    return figure, figure.subplots(1, panels, squeeze=False)[0]


def literal(text: str) -> str:
    """A user's words, which matplotlib must not read as a formula."""
    return printable(text).replace("$", r"\$")


def save_figure(figure: "Figure", path: str | os.PathLike[str]) -> None:
    formats = figure.canvas.get_supported_filetypes()
    suffix = Path(path).suffix[1:].lower()
    if suffix not in formats:
        raise ValueError(f"{path} does not end in a picture format; use .png, .svg or .pdf")
    with replacing(path) as partial:
        figure.savefig(partial, format=suffix)
