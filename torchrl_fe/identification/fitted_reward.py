"""A log's reward as a function of the step. A planner seeks out its errors, so it gets more care than the motion."""

import torch
from torch import Tensor

from torchrl_fe.identification.regression import fit_nested
from torchrl_fe.identification.study import Study

_KNOTS = 16  # on each variable, at its quantiles, where a controller keeps it
_MOST_VARIABLES = 12
_ROWS_PER_FEATURE = 8
_RIDGE = 1e-7  # the state and the next one may be nearly the same


class KinkedReward:
    """Corrects a smooth fit by a broken line in each variable, since costs such as |error| have kinks.

    Attributes:
        error: its mean absolute error on held-out rows.
    """

    def __init__(self, study: Study, smooth_design: Tensor) -> None:
        """`smooth_design` holds the quadratic features of the study's sample."""
        data = study.data
        rows = study.sample
        self._study = study
        inputs = self._inputs(data.states[rows], data.actions[rows], data.next_states[rows])
        count = min(_KNOTS, len(rows) // (_ROWS_PER_FEATURE * inputs.shape[1]))
        shares = torch.linspace(0, 1, count + 2, dtype=torch.float64, device=data.device)[:-1]
        self._knots = inputs.quantile(shares, dim=0).T
        self._high = inputs.amax(0)
        self._scale = inputs.std(0).reciprocal().nan_to_num(posinf=0)
        self._smooth_size = smooth_design.shape[1]
        design = torch.cat([smooth_design, self._hinges(inputs)], 1)
        each = (count + 1) * min(data.dimension, _MOST_VARIABLES)
        sizes = sorted(
            {
                self._smooth_size + min(more, design.shape[1] - self._smooth_size)
                for more in (0, each, 3 * each)
            }
        )
        fit = fit_nested(design, data.rewards[rows, None].double(), sizes, study.held_out[rows], _RIDGE)
        self._weights = fit.weights[:, 0]
        self.error = float(fit.errors)

    def _inputs(self, states: Tensor, actions: Tensor, arrivals: Tensor) -> Tensor:
        """The arrival comes first, since that alone is often enough."""
        ends = [each[:, :_MOST_VARIABLES].double() for each in (arrivals, states)]
        return torch.cat([*ends, actions.reshape(len(actions), -1)[:, : ends[0].shape[1]].double()], 1)

    def _hinges(self, inputs: Tensor) -> Tensor:
        return ((inputs.minimum(self._high)[..., None] - self._knots).relu_() * self._scale[:, None]).flatten(
            1
        )

    def __call__(self, design: Tensor, states: Tensor, actions: Tensor, arrivals: Tensor) -> Tensor:
        size = self._smooth_size
        hinges = self._hinges(self._inputs(states, actions, arrivals))
        return torch.addmv(design[:, :size] @ self._weights[:size], hinges, self._weights[size:])
