"""Riccati laws for the model of a log: from its slopes, and a quadratic fit to its cost."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torchrl_fe.identification.dynamics import FittedDynamics
from torchrl_fe.identification.history import memory_of, states_at, whole_memory
from torchrl_fe.identification.trials import spread_over
from torchrl_fe.kernels.metric import Metric
from torchrl_fe.laws.memory import Memory
from torchrl_fe.laws.network import Network
from torchrl_fe.methods.regulation.riccati import LinearQuadratic, best_gain
from torchrl_fe.support.least_squares import ridge, size_of

_PROBES = 4000
_JITTER = 0.3  # standard deviations, which parts the variables that a controller kept in step
_NOT_LINEAR = 0.5  # of the spread of a variable's moves, that its slopes may miss
_NOT_QUADRATIC = 0.3  # of the spread of the cost
_EXACT = 0.05  # likewise
_MOST_VARIABLES = 16  # in the cost
_NOISE_STEPS = 3  # back, from which a law predicts the next miss
# Prices on moving fast, as shares of the usual cost. Unlike one on effort, they leave a steady state where it was.
_PRICES = (1e-4, 0.02, 0.3, 3.0, 30.0)
_ALWAYS_TRIED = 3  # of those; the others are tried until a law is gentle
_AT_A_STOP = 0.1  # of the logged states
_SAME_LAW = 0.05  # of their size, by which the actions of two laws differ on the logged states


class LinearController(NamedTuple):
    """A network with one layer, for the states of a memory."""

    name: str
    network: Network
    memory: Memory | None
    caution: int  # the place of its price


class LocalModel:
    """Affine motion and a quadratic cost, fitted to the model's own steps under random actions near the goal.

    Both are of z: a constant 1, the model's state and the action. Each variable is an offset from its centre, in its
    standard deviations.

    Attributes:
        is_exact: whether they are so near the model that a planner would have little to add.
    """

    def __init__(self, model: FittedDynamics, limits: Tensor, seed: int) -> None:
        study = model.study
        data = study.data
        self._model = model
        self._observed = data.dimension
        self._metric = model.motion.places.metric
        rows = study.sample[data.rewards[study.sample].argsort(descending=True, stable=True)]
        logged = states_at(study.sequences, rows, model.memory)
        offsets = self._metric.wrap(logged - logged[0])
        self._centre = logged[0] + offsets[: len(rows) // 10 + 1].mean(0)
        self._spread = offsets.std(0).where(offsets.std(0) > 0, 1)
        self._middle = limits.mean(0)
        self._reach = (limits[1] - self._middle).where(limits[1] > limits[0], 1)

        generator = torch.Generator().manual_seed(seed)
        like = {"generator": generator, "dtype": torch.float64}
        jitter = _JITTER * torch.randn(_PROBES, len(self._centre), **like).to(data.device) * offsets.std(0)  # type: ignore[call-overload]
        states = logged[spread_over(torch.arange(len(rows) // 2, device=data.device), _PROBES)] + jitter
        pushes = 2 * torch.rand(_PROBES, len(self._middle), **like).to(data.device) - 1  # type: ignore[call-overload]
        actions = (self._middle + self._reach * pushes).view(-1, *data.actions.shape[1:])
        if study.coding.is_categorical:
            actions = study.coding.levels[study.coding.columns(actions)].double()
            pushes = (actions.view(_PROBES, -1) - self._middle) / self._reach
        z = torch.cat(
            [torch.ones_like(pushes[:, :1]), self._metric.wrap(states - self._centre) / self._spread, pushes],
            1,
        )
        moves = model.motion.mean(states, actions)
        observations = states[:, : self._observed]
        rewards = model.rewards(
            observations, actions, observations + moves, torch.zeros_like(rows[:1]).expand(_PROBES)
        )

        moves = (moves + model.misses.values[:, 0, :-1].mean(0) * ~model.structure.unmoved) / self._spread[
            : self._observed
        ]
        slopes = ridge(z, moves)
        is_moved = model.moved_weights > 0
        misfit = float((size_of(moves - z @ slopes) / (moves.std(0) + 1e-150) * is_moved).max())
        self._slopes = slopes.T.cpu().numpy()
        self._speed_weights = (is_moved / size_of(moves) / is_moved.sum().clamp(min=1).sqrt()).cpu().numpy()
        self._cost, cost_misfit = _quadratic_cost(z, self._observed, len(self._middle), rewards)
        self._is_usable = misfit < _NOT_LINEAR and cost_misfit < _NOT_QUADRATIC and bool(is_moved.any())
        self.is_exact = model.is_linear and cost_misfit < _EXACT and not data.terminated.any()

    def controllers(self, discount_rate: float, steps_back: int | None) -> Iterator[LinearController]:
        """Each price's law on the observation alone, on the model's state, and on enough to predict its misses too."""
        if not self._is_usable:
            return
        model = self._model
        own = model.memory.steps if model.memory else 0
        kinds: dict[str, tuple[Memory | None, int]] = {"a Riccati law": (None, 0)}
        if model.memory is not None and steps_back != 0:
            kinds["a Riccati law with memory"] = (model.memory, 0)
        order = _NOISE_STEPS if steps_back is None else min(_NOISE_STEPS, steps_back - own)
        if order > 0 and model.misses.is_serial[:-1][model.moved_weights > 0].any():
            kinds["a Riccati law that predicts the noise"] = (self._memory_for_the_noise(order), order)
        for kind, (memory, order) in kinds.items():
            motion, cost, speeds = self._linear_quadratic(memory, order)
            states = states_at(model.study.sequences, model.study.sample, memory)
            last = None
            for caution, price in enumerate(_PRICES):
                if caution >= _ALWAYS_TRIED and last is not None and self._is_gentle(last):
                    break
                found = best_gain(
                    LinearQuadratic(motion, cost + price * speeds.T @ speeds, discount_rate, True)
                )
                if found is None:
                    continue
                network = self._network(found[0], memory)
                pushes = (network(states) - self._middle) / self._reach
                if (
                    last is None
                    or size_of(pushes.clamp(-1, 1) - last.clamp(-1, 1)).max()
                    > _SAME_LAW * size_of(last.clamp(-1, 1)).max()
                ):
                    last = pushes
                    yield LinearController(
                        f"{kind}, at caution {caution}" if caution else kind, network, memory, caution
                    )

    def _is_gentle(self, pushes: Tensor) -> bool:
        """Whether on the logged states a law is seldom at a stop, and never beyond the logged actions."""
        taken = pushes.clamp(-1, 1)
        low, high = (self._model.logged_actions - self._middle) / self._reach
        is_known = bool(((taken - taken.clamp(low, high)).abs() <= _SAME_LAW).all())
        return is_known and bool((pushes.abs() > 1).double().mean() < _AT_A_STOP)

    def _memory_for_the_noise(self, order: int) -> Memory:
        """The model's own state at each of so many steps back, and the changes that lead from there."""
        study = self._model.study
        recent = whole_memory(study, order)
        own = self._model.memory.kept if self._model.memory else ()
        memory = memory_of(study, [*recent.kept, *(place + order * recent.width for place in own)])
        assert memory is not None
        return memory

    def _linear_quadratic(self, memory: Memory | None, order: int) -> tuple[NDArray, NDArray, NDArray]:
        """The motion, the cost and the priced speeds, as maps of a constant, a memory's state and the action."""
        observed, numbers = self._observed, len(self._middle)
        width = observed + numbers
        kept = memory.kept if memory else ()
        unit = np.eye(1 + observed + len(kept) + numbers)
        action = unit[-numbers:]
        own_places = self._model.memory.kept if self._model.memory else ()
        centres, spreads = (each.cpu().numpy() for each in self._frame(own_places))
        own_centres, own_spreads = (each.cpu().numpy() for each in (self._centre, self._spread))

        def past(place: int) -> NDArray:
            """What is not remembered is taken to have been at rest under this action."""
            if place in kept:
                return unit[1 + observed + kept.index(place)]
            column = (place - observed) % width
            return action[column - observed] if column >= observed else 0 * unit[0]

        def step(back: int) -> NDArray:
            """The changes and the action of so many steps ago."""
            return np.stack([past(observed + (back - 1) * width + column) for column in range(width)])

        def z(back: int) -> NDArray:
            observation = unit[1 : 1 + observed] - sum(step(each)[:observed] for each in range(1, back + 1))
            state = np.vstack([observation, *(past(place + back * width) for place in own_places)])
            state = (state * spreads[:, None] + np.outer(centres - own_centres, unit[0])) / own_spreads[
                :, None
            ]
            return np.vstack([unit[0], state, step(back)[observed:] if back else action])

        moves = self._slopes @ z(0)
        for back, shares in enumerate(self._noise(order), 1):
            moves = moves + shares[:, None] * (step(back)[:observed] - self._slopes @ z(back))
        newest = np.vstack([moves, action])
        shifted = [
            newest[place - observed] if place < observed + width else past(place - width) for place in kept
        ]
        motion = np.vstack(
            [0 * unit[0], moves, *(new - past(place) for new, place in zip(shifted, kept, strict=True))]
        )
        speeds = np.vstack([self._speed_weights[:, None] * moves, action - step(1)[observed:]])
        return motion, z(0).T @ self._cost @ z(0) + 1e-9 * action.T @ action, speeds

    def _noise(self, order: int) -> NDArray:
        """`[order, d]`: how each variable's miss follows its last ones."""
        misses = self._model.misses
        columns = misses.ordinary[:, :-1] / size_of(misses.ordinary[:, :-1])
        fits = (
            [ridge(misses.series.lagged(each, order), each[:, None]) for each in columns.T] if order else []
        )
        return (torch.cat(fits, 1) * misses.is_serial[:-1]).cpu().numpy() if fits else np.zeros((0, 0))

    def _frame(self, places: tuple[int, ...]) -> tuple[Tensor, Tensor]:
        """The centres and the scales of the observation, and of these places in a memory."""
        observed = self._observed
        columns = [(place - observed) % (observed + len(self._middle)) for place in places]
        centre, spread = self._centre[:observed], self._spread[:observed]
        centres, spreads = torch.cat([0 * centre, self._middle]), torch.cat([spread, self._reach])
        return torch.cat([centre, centres[columns]]), torch.cat([spread, spreads[columns]])

    def _network(self, gain: NDArray, memory: Memory | None) -> Network:
        """An angle's offset from its centre is taken as the sine of that."""
        kept = memory.kept if memory else ()
        centres, spreads = self._frame(kept)
        weights = -centres.new_tensor(gain).T * self._reach
        constant, slopes = weights[0] + self._middle, weights[1:]
        periods = (*self._metric.periods[: self._observed], *[math.inf] * len(kept))
        wraps = centres.new_tensor(periods).isfinite()
        frequencies = math.tau / centres.new_tensor(periods)[wraps]
        phases = frequencies * centres[wraps]
        on_the_sine = slopes[wraps] / (spreads[wraps] * frequencies)[:, None]
        layer = [
            slopes[~wraps],
            on_the_sine * phases.cos()[:, None],
            -on_the_sine * phases.sin()[:, None],
            constant[None],
        ]
        plain = torch.stack([1 / spreads, -centres / spreads])[:, ~wraps]
        frame = torch.cat([plain, plain.new_tensor([[1], [0]]).expand(2, 2 * len(phases))], 1)
        return Network(Metric((1.0,) * len(periods), periods), frame, False, (torch.cat(layer),))


def _quadratic_cost(z: Tensor, observed: int, numbers: int, rewards: Tensor) -> tuple[NDArray, float]:
    """A convex form whose mean is about 1, and its misfit. It may be of the square of the cost, as suits |error|."""
    size = z.shape[1]
    used = torch.arange(size, device=z.device)
    used = used if size <= _MOST_VARIABLES else torch.cat([used[: 1 + observed], used[-numbers:]])
    first, second = used[torch.triu_indices(len(used), len(used), device=z.device)]
    design = z[:, first] * z[:, second]
    shortfalls = rewards.max() - rewards
    targets = torch.stack([shortfalls, shortfalls.square()], 1)
    targets = targets / (targets.mean(0) + 1e-300)
    weights = ridge(design, targets)
    misfit, power = (size_of(targets - design @ weights) / targets.std(0)).nan_to_num(1, 1).min(0)
    form = z.new_zeros(size, size).index_put_((first, second), weights[:, power]).cpu().numpy()
    form[0, 0] += 1e3  # it changes no law, and lets the form be convex with its constant too
    sizes, directions = np.linalg.eigh((form + form.T) / 2)
    return (directions * sizes.clip(min=0)) @ directions.T, float(misfit)
