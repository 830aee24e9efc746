"""The mean change of each observed variable, in every member of an ensemble."""

from typing import NamedTuple

import torch
from torch import Tensor

from torchrl_fe.identification.features import Features
from torchrl_fe.identification.history import states_at
from torchrl_fe.identification.places import Dependence, Places
from torchrl_fe.identification.regression import (
    MEMBERS,
    fit_ensemble,
    fit_nested,
    fit_series,
    robust_shares,
    shares_in_a_series,
)
from torchrl_fe.identification.sequences import Series
from torchrl_fe.identification.structure import WAVES, Structure
from torchrl_fe.identification.study import Study
from torchrl_fe.support.least_squares import ridge, size_of

_ROWS_FOR_THE_NOISE = 10_000
_SLIGHT = 0.1  # of the spread of the moves
_WORK = 4e8  # rows times features squared, in the fit of one variable


class _Rows(NamedTuple):
    """Those whose history is only assumed are all zeros."""

    series: Series
    design: Tensor
    moves: Tensor
    is_known: Tensor  # as 0 or 1

    def centred(self) -> "_Rows":
        design, moves = (self.series.centred(each, self.is_known) for each in (self.design, self.moves))
        return self._replace(design=design, moves=moves)

    def filtered(self, axis: int, uses: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """The design and the target of one variable, whose errors are then independent."""
        both = torch.cat([self.design[:, : len(uses)] * uses, self.moves[:, axis, None]], 1)
        both = self.series.filtered(both, noise) * self.is_known[:, None]
        return both[:, :-1], both[:, -1]


class _Equation(NamedTuple):
    """A first fit of one variable."""

    weights: Tensor  # of as many features as it needs
    uses: Tensor  # a mask of those
    noise: Tensor  # the autoregression of its misses


class Motion:
    """Attributes:
    features: of the states of the structure's memory.
    places: which say what is near.
    dependence: how the misses of each variable depend on the place.
    is_nearly_linear: whether no variable that matters needs more than a slight curve.
    """

    def __init__(self, study: Study, structure: Structure, backend: str, seed: int) -> None:
        data = study.data
        self._study = study
        self._structure = structure
        rows = study.sample
        states = states_at(study.sequences, rows, structure.memory)
        remembered = states.shape[1] - data.dimension
        matters = torch.nn.functional.pad(study.relevance.matters, (0, remembered), value=True)
        inputs = structure.inputs[~structure.unmoved].any(0)
        is_observed = torch.arange(len(inputs), device=rows.device) < data.dimension
        self.places = Places(study, states, matters & (inputs | is_observed), backend)
        self.features = Features(states, study.shapes, self.places.metric, WAVES, (matters & inputs).double())
        sizes = self.features.sizes

        sample = self._rows(Series(rows, torch.zeros_like(rows)), sizes[-1])
        design = sample.design * self._uses(inputs, False)
        fit = fit_nested(design, sample.moves, sizes, study.held_out[rows], study.axes.least_jumps)
        misses = sample.moves - design @ fit.weights
        in_mean, in_size = self.places.dependence(misses, sample.moves, study.axes.least_jumps)
        # A wall cuts misses short.
        self.dependence = Dependence(
            in_mean & ~structure.unmoved & ~structure.has_a_load,
            (in_size | study.axes.has_wall) & ~structure.unmoved,
        )
        in_time = self._rows(study.sequences.series(_ROWS_FOR_THE_NOISE), max(fit.sizes))
        equations = [
            self._equation(axis, fit.weights[:size, axis], in_time) for axis, size in enumerate(fit.sizes)
        ]

        self._size = max(len(each.weights) for each in equations)
        has_noise = bool(structure.has_a_load.any()) or any(len(each.noise) for each in equations)
        many = self._rows(study.sequences.series(int(_WORK / self._size**2), has_noise), self._size)
        self._weights = design.new_zeros(self._size, MEMBERS, data.dimension)
        for axis in (~structure.stands).nonzero()[:, 0].tolist():
            first, uses, noise = equations[axis]
            own, target = (many.centred() if structure.has_a_load[axis] else many).filtered(axis, uses, noise)
            least_jump = study.axes.least_jumps[axis]
            shares = shares_in_a_series(
                target - own @ first, many.series, least_jump, many.is_known, len(noise)
            )
            self._weights[: len(uses), :, axis] = (
                fit_ensemble(own * shares[:, None], target * shares, seed) * uses
            ).T

        # Neither a filter nor centring leaves much to fit a constant to.
        for axis in (~structure.stands).nonzero()[:, 0].tolist():
            misses = many.moves[:, axis, None] - many.design @ self._weights[..., axis]
            least_jump = study.axes.least_jumps[axis]
            shares = robust_shares(misses[:, 0] - misses[:, 0].quantile(0.5), least_jump) ** 2 * many.is_known
            if structure.has_a_load[axis] or len(equations[axis].noise):
                self._weights[sizes[0] - 1, :, axis] += shares @ misses / shares.sum()

        fitted = sample.design[:, : self._size] @ self._weights[:, 0]
        linear = sample.design[:, : sizes[0]]
        is_slight = size_of(fitted - linear @ ridge(linear, fitted)) <= _SLIGHT * sample.moves.std(0)
        self.is_nearly_linear = bool(is_slight[study.relevance.matters].all())

    def mean(self, states: Tensor, actions: Tensor) -> Tensor:
        """`[B, d]`, by the best fit."""
        return self.features(states, actions, self._size) @ self._weights[:, 0]

    def of_every_member(self, states: Tensor, actions: Tensor) -> Tensor:
        """`[B, members, d]`"""
        moves = self.features(states, actions, self._size) @ self._weights.flatten(1)
        return moves.view(len(states), MEMBERS, -1)

    def _rows(self, series: Series, size: int) -> _Rows:
        study = self._study
        memory = self._structure.memory
        states = states_at(study.sequences, series.rows, memory)
        is_known = (study.sequences.run_ages[series.rows] >= (memory.steps if memory else 0)).double()
        design = self.features(states, study.data.actions[series.rows], size)
        return _Rows(
            series, design * is_known[:, None], study.moves(series.rows) * is_known[:, None], is_known
        )

    def _uses(self, inputs: Tensor, is_unmoved: bool) -> Tensor:
        """A mask of the features, from one of the variables."""
        own = self.features.linear_in(inputs)
        uses = torch.cat([own, own.new_full((self.features.sizes[-1] - len(own),), not is_unmoved)])
        uses[self.features.sizes[0] - 1] = True
        return uses

    def _equation(self, axis: int, weights: Tensor, rows: _Rows) -> _Equation:
        """From the weights that plain least squares gave."""
        linear = self.features.sizes[0]
        has_a_load = bool(self._structure.has_a_load[axis])
        rows = rows.centred() if has_a_load else rows
        is_unmoved = bool(self._structure.unmoved[axis])
        weights = weights[:linear] if is_unmoved else weights
        uses = self._uses(self._structure.inputs[axis], is_unmoved)[: len(weights)]
        least_jump = self._study.axes.least_jumps[axis]
        curves = rows.design[:, linear : len(weights)] @ weights[linear:, None]
        design = torch.cat([rows.design[:, :linear] * uses[:linear], curves], 1)
        fit = fit_series(design, rows.moves[:, axis], rows.series, least_jump, rows.is_known)
        weights = torch.cat([fit.weights[:-1], fit.weights[-1] * weights[linear:]])
        # Misses that persist, and that near rows share, are the fit's own error. Filtering would not make them noise.
        if (not len(fit.noise) and not has_a_load) or (self.dependence.in_mean[axis] and fit.noise.sum() > 0):
            return _Equation(weights, uses, fit.noise[:0])
        held_out = self._study.held_out[rows.series.rows]
        if len(weights) > linear and held_out.any():  # the curves may only have been following the noise
            design, target = rows.filtered(axis, uses, fit.noise)
            sizes = [size for size in self.features.sizes if size <= len(weights)]
            again = fit_nested(design, target[:, None], sizes, held_out, least_jump, fit.shares[:, None])
            weights = again.weights[: again.sizes[0], 0]
        return _Equation(weights, uses[: len(weights)], fit.noise)
