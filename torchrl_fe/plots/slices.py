"""A line or a plane through the state space, to draw on."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchrl_fe.plots.figures import state_labels
from torchrl_fe.support.checks import as_states
from torchrl_fe.support.options import as_count


class Slice:
    """A grid over one or two `axes` of `bounds` `[3, d]`, with other variables as in the state `at`."""

    def __init__(
        self,
        bounds: Tensor,
        names: Sequence[str] | None,
        axes: Sequence[int] | None,
        at: Any,
        resolution: int,
    ) -> None:
        low, middle, high = bounds.cpu()
        dimension = len(low)
        self.names = state_labels(names, dimension)
        varying = (low < high).nonzero()[:2, 0].tolist() or [0]
        self.axes = varying if axes is None else [as_count("each of axes", axis, least=0) for axis in axes]
        if (
            len(self.axes) not in (1, 2)
            or len(set(self.axes)) < len(self.axes)
            or max(self.axes) >= dimension
        ):
            raise ValueError(
                f"axes must be one or two different numbers from 0 to {dimension - 1}, got {axes}"
            )
        self.held = middle if at is None else as_states("at", at, dimension, "cpu")[0][0].double()
        margin = (low == high) * 0.5
        ends = [(float(low[a] - margin[a]), float(high[a] + margin[a])) for a in self.axes]
        self.ticks = [np.linspace(*end, as_count("resolution", resolution, least=2)) for end in ends]
        grid = torch.from_numpy(np.stack(np.meshgrid(*self.ticks), -1))
        self.states = self.held.repeat(*grid.shape[:-1], 1)
        self.states[..., self.axes] = grid

    def caption(self) -> str:
        others = (axis for axis in range(len(self.names)) if axis not in self.axes)
        return ", ".join(f"{self.names[axis]} = {self.held[axis]:.3g}" for axis in others)

    def mark(self, panel: Any) -> None:
        """Show the state that the slice goes through."""
        if len(self.axes) == 1:
            panel.axvline(float(self.held[self.axes[0]]), color="k", linestyle=":")
        else:
            panel.plot(*self.held[self.axes], "w*", markeredgecolor="k", markersize=10)

    def outline(self, panel: Any, lows: Tensor, widths: Tensor) -> None:
        """The boxes that the slice cuts."""
        from matplotlib.collections import PolyCollection

        lows = lows.cpu()
        widths = widths.cpu()
        cut = (lows <= self.held) & (self.held <= lows + widths * (1 - 1e-9))
        cut[:, self.axes] = True
        lows, widths = (field[cut.all(1)][:, self.axes] for field in (lows, widths))
        panel.set(title="Cells", xlabel=self.names[self.axes[0]])
        if len(self.axes) == 1:
            panel.semilogy(lows + widths / 2, widths, "k.")
            panel.set(ylabel="width")
            return
        squares = lows[:, None] + widths[:, None] * torch.tensor([[0, 0], [1, 0], [1, 1], [0, 1]])
        panel.add_collection(
            PolyCollection(list(squares.numpy()), facecolors="none", edgecolors="black", linewidths=0.15)
        )
        panel.set(xlim=self.ticks[0][[0, -1]], ylim=self.ticks[1][[0, -1]], ylabel=self.names[self.axes[1]])

    def hatch(self, panel: Any, outside: Tensor) -> None:
        mask = outside.cpu().numpy()
        if not mask.any():
            return
        style: dict[str, Any] = {"facecolor": (1, 1, 1, 0.55), "edgecolor": "0.4", "linewidth": 0}
        if len(self.axes) == 1:
            panel.fill_between(
                self.ticks[0], 0, 1, mask, hatch="//", transform=panel.get_xaxis_transform(), **style
            )
        else:
            panel.contourf(*self.ticks, mask, [0.5, 1.5], hatches=["//"], colors=[style["facecolor"]])
        panel.set_title("hatched: outside the data", loc="right", fontsize="x-small")

    def draw(self, panel: Any, field: Tensor, title: str, labels: Sequence[str] | None = None) -> None:
        """Show a number at each state, or, given `labels`, a place in them."""
        from matplotlib import colormaps

        heights = field.cpu().numpy()
        panel.set(title=title, xlabel=self.names[self.axes[0]])
        if len(self.axes) == 1:
            panel.plot(self.ticks[0], heights, drawstyle="steps-mid" if labels else "default")
            if labels:
                panel.set_yticks(range(len(labels)), labels)
            return
        style: dict[str, Any] = {}
        if labels:
            colours = colormaps["coolwarm" if len(labels) <= 5 else "turbo"].resampled(len(labels))
            style = {"cmap": colours, "vmin": -0.5, "vmax": len(labels) - 0.5}
        extent = [ticks[end] for ticks in self.ticks for end in (0, -1)]
        image = panel.imshow(
            heights, origin="lower", extent=extent, aspect="auto", interpolation="none", **style
        )
        panel.set(ylabel=self.names[self.axes[1]])
        bar = panel.figure.colorbar(image, ax=panel)
        if labels:
            stride = len(labels) // 20 + 1
            bar.set_ticks(range(0, len(labels), stride), labels=labels[::stride])
