"""What each member of a model missed at each row. A simulation adds that back, as the system's noise."""

import torch
from torch import Tensor

from torchrl_fe.identification.grouping import NEAREST
from torchrl_fe.identification.places import Dependence, Places
from torchrl_fe.identification.regression import ordinary_size
from torchrl_fe.identification.sequences import Series
from torchrl_fe.identification.simulators import Luck
from torchrl_fe.identification.study import Study

_NEAREST_IN_NOISE = 48  # where nearness says only how large a miss is
_SERIAL = 0.15  # the correlation of one miss with the next; it is -0.5 if all the noise is the sensor's
_UNSURE = 8.0  # standard errors; a smaller share of real noise may be only the error of these estimates
_NOISELESS = 0.01  # of the spread of the moves


class Misses:
    """They come back in the logged order, which keeps a sensor's noise, a drifting load and a set point as they were.

    Those that depend on the place come from a near row instead.

    Attributes:
        series: the rows.
        values: `[rows, members, d + 1]`, with the reward's last.
        ordinary: `[rows, d + 1]`, those of the first member about their mean, with 0 in place of a jump.
        jumps: `[rows, d]`, what those lack, unless they are local.
        matter: `[d + 1]`, where those are not negligible.
        is_serial: `[d + 1]`, where one tells of the next.
        is_local: `[d + 1]`, which come from a near row.
        is_by_chance: `[d + 1]`, which are noise, and not the fit's own error.
        sensor_noise: `[d]`, the standard deviation of a reading.
    """

    def __init__(
        self,
        study: Study,
        series: Series,
        states: Tensor,
        values: Tensor,
        places: Places,
        dependence: Dependence,
    ) -> None:
        self.series = series
        self.values = values
        self._places = places
        self._positions = study.sequences.positions

        # A wrong reading makes one step miss upwards and the next downwards.
        best = values[:, 0] - values[:, 0].quantile(0.5, dim=0)
        limit = ordinary_size(best, torch.nn.functional.pad(study.axes.least_jumps, (0, 1)))
        is_ordinary = best.abs() <= limit
        self.ordinary = ordinary = (best - (best * is_ordinary).sum(0) / is_ordinary.sum(0)) * is_ordinary
        variance = ordinary.square().mean(0) + 1e-300
        covariance = (ordinary * ordinary.roll(1, 0) * (series.ages > 0)[:, None]).mean(0)
        self.matter = variance > _NOISELESS**2 * study.outputs(study.sample).var(0)
        is_misread = self.matter & (covariance < -_SERIAL * variance)
        is_misread[-1] = False
        reading = (-covariance).minimum(variance / 2) * is_misread
        real = 1 - 2 * reading / variance
        real = real.where(real > _UNSURE / len(best) ** 0.5, 0).sqrt().where(is_misread, 1)
        self.sensor_noise = reading[:-1].sqrt()
        # Real jumps last. Those that the steps on either side mostly take back are the tails of a sensor's noise.
        jumps = best * ~is_ordinary
        taken_back = -(jumps * (best.roll(1, 0) + best.roll(-1, 0))).sum(0)
        lasting = jumps * ~(is_misread & (taken_back > jumps.square().sum(0) / 2))
        self.real = values[:, 0] - (1 - real) * (ordinary + jumps - lasting)  # what the system itself made

        self.is_serial = self.matter & (covariance.abs() > _SERIAL * variance)
        self.is_local = (dependence.in_mean & ~is_misread) | (
            dependence.in_size & self.matter & ~self.is_serial
        )
        self.is_by_chance = ~(dependence.in_mean & self.is_local)
        self.jumps = (lasting * ~self.is_local)[:, :-1]
        self._nearest = _NEAREST_IN_NOISE if self.is_by_chance[:-1].all() else NEAREST
        self._index = places.index(states, study.data.actions[series.rows]) if self.is_local.any() else None

    def logged(self, members: Tensor, origins: Tensor, step: int) -> Tensor:
        """So many steps after these rows. After the end of an episode comes the next."""
        rows, count, outputs = self.values.shape
        places = ((self._positions[origins] + step) % rows * count + members[:, None]) * outputs
        return self.values.take(places + torch.arange(outputs, device=places.device))

    def fresh(self, draws: Tensor, with_jumps: bool = True) -> Tensor:
        """Of any row, without the sensors' noise."""
        rows = (draws * len(self.real)).long()
        return (
            self.real[rows]
            if with_jumps
            else self.real[rows] - torch.nn.functional.pad(self.jumps[rows], (0, 1))
        )

    def of_a_step(self, states: Tensor, actions: Tensor, luck: Luck) -> Tensor:
        if self._index is None:
            return luck.misses
        count = min(self._nearest, len(self.values))
        found = self._index.search(self._places.of(states, actions), count)[0][:, 0]
        rows = found.gather(1, (luck.draws * count).long()[:, None])[:, 0]
        return self.values[rows, luck.members].where(self.is_local, luck.misses)
