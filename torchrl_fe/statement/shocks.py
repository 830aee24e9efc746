"""What is random in a step: a few values, each with its chance."""

import itertools
from collections.abc import Callable
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from torchrl_fe.statement.user_functions import call_on_batch, with_time
from torchrl_fe.support.checks import as_floats
from torchrl_fe.support.devices import ignoring_the_default_device
from torchrl_fe.support.options import as_count
from torchrl_fe.support.tracing import seldom_any

_MOST_POINTS = 1_000_000
_ROUNDING = 1e-6  # of a sum of chances


class Shocks:
    """The values `w` that a `System`'s step may get.

    Args:
        values: `[K]` or `[K, q]`, which give `w` `[B]` or `[B, q]`.
        probabilities: `[K]`, or a function `(x, u) -> [B, K]`. By default all are equal.
    """

    markov_axis: int | None = None  # the only one that the chances depend on, if they come from a matrix

    @ignoring_the_default_device
    def __init__(self, values: Any, probabilities: Any = None) -> None:
        self.values = as_floats("values", values, "cpu").double().clone()
        count = len(self.values) if self.values.ndim else 0
        if self.values.ndim > 2 or not count:
            raise ValueError(f"values must have shape [K] or [K, q], got {list(self.values.shape)}")
        self.probabilities: Tensor | Callable[..., Any] = probabilities
        if not callable(probabilities):
            given = [1 / count] * count if probabilities is None else probabilities
            self.probabilities = checked_chances(
                "probabilities", as_floats("probabilities", given, "cpu"), (count,)
            )

    @classmethod
    @ignoring_the_default_device
    def gaussian(cls, mean: Any = 0.0, std: Any = 1.0, count: int = 7) -> Self:
        """Gauss-Hermite points, which get the moments right up to the power 2 count - 1.

        Lists give independent shocks `[B, q]`, with `count` points for each.
        """
        nodes, weights = map(torch.from_numpy, np.polynomial.hermite_e.hermegauss(as_count("count", count)))
        mean, std = torch.broadcast_tensors(as_floats("mean", mean, "cpu"), as_floats("std", std, "cpu"))
        if mean.ndim > 1 or (std < 0).any():
            raise ValueError("mean and std must be numbers or lists, and std cannot be negative")
        if len(nodes) ** mean.numel() > _MOST_POINTS:
            raise ValueError(
                f"{mean.numel()} shocks of count = {count} points each make {len(nodes) ** mean.numel():,} values, but "
                f"at most {_MOST_POINTS:,} are taken; lower count, or list a sample of them with fe.Shocks(values)"
            )
        places = torch.tensor(list(itertools.product(range(len(nodes)), repeat=mean.numel())))
        values = mean + std * nodes[places].view(-1, *mean.shape)
        return cls(values, (weights / weights.sum())[places].prod(1))

    @classmethod
    @ignoring_the_default_device
    def markov(cls, matrix: Any, axis: int) -> Self:
        """`w` is the next mode, 0, 1, ..., of a chain whose present mode is the state variable `axis`.

        Args:
            matrix: `[K, K]`; row i holds the chances of each next mode after mode i.
        """
        matrix = as_floats("matrix", matrix, "cpu")
        matrix = checked_chances("matrix", matrix, (len(matrix) if matrix.ndim else 1,) * 2)
        axis = as_count("axis", axis, least=0)

        def rows(x: Tensor, u: Tensor) -> Tensor:
            modes = x[:, axis].round().long()
            if seldom_any((modes < 0) | (modes >= len(matrix))):
                raise ValueError(
                    f"the modes on axis {axis} must run from 0 to {len(matrix) - 1}; make that the box"
                )
            return matrix.to(x.device)[modes]

        shocks = cls(range(len(matrix)), rows)
        shocks.markov_axis = axis
        return shocks

    def chances(self, states: Tensor, actions: Tensor, t: float | Tensor = 0.0) -> Tensor:
        """`[B, K]`."""
        shape = (len(states), len(self.values))
        if isinstance(self.probabilities, Tensor):
            return self.probabilities.to(states.device).expand(shape)
        name = "the result of probabilities"
        function = with_time(self.probabilities, 2, t)
        answer = call_on_batch("probabilities", function, states.clone(), actions.clone())
        return checked_chances(name, as_floats(name, answer, states.device), shape)

    def draw(self, states: Tensor, actions: Tensor, t: float | Tensor, generator: torch.Generator) -> Tensor:
        """One value for each state. The generator is the CPU's, so that a seed means the same on any device."""
        draws = torch.rand(len(states), generator=generator, dtype=torch.float64)
        return self.drawn(draws.to(states.device), self.chances(states, actions, t))

    def drawn(self, draws: Tensor, chances: Tensor | None) -> Tensor:
        """The value for each uniform draw `[B]`, by the `chances` of its state, or else by the fixed ones."""
        values = self.values.to(draws.device)
        if chances is not None:
            return values[(chances.cumsum(1)[:, :-1] <= draws[:, None]).sum(1)]
        assert isinstance(self.probabilities, Tensor)
        return values[
            torch.searchsorted(self.probabilities.cumsum(0)[:-1].to(draws.device), draws, right=True)
        ]


def checked_chances(name: str, chances: Tensor, shape: tuple[int, ...]) -> Tensor:
    """The chances, scaled to add up to exactly 1."""
    if chances.shape != shape:
        raise ValueError(f"{name} has shape {list(chances.shape)}; it must be {list(shape)}")
    sums = chances.double().sum(-1, keepdim=True)
    if seldom_any((chances < 0).any(-1, keepdim=True) | ((sums - 1).abs() > _ROUNDING * shape[-1])):
        worst = float(sums.flatten()[(sums - 1).abs().argmax()])
        raise ValueError(
            f"{name} must be chances that add up to 1, but some are negative or add up to {worst:.9g}; "
            "divide by their sum"
        )
    return chances / sums
