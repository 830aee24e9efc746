"""Runs controllers side by side in a model of a log, from the same starts and with the same luck."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchrl_fe.identification.sequences import Sequences, some_of
from torchrl_fe.identification.simulators import LogSimulator
from torchrl_fe.problems.transitions import Transitions

Actor = Callable[[Tensor, int, Tensor], Tensor]  # from readings, the step's number and who is running

_FEWEST_EPISODES = 4
_STRETCHES = 10  # that a log with fewer episodes is cut into
_PATIENCE = 5  # steps outside the log, after which the model has lost the episode
_RECOVERY = 0.25  # of such a step is forgiven for each one inside
_STEPS_BETWEEN_WAITS = 32


class Runs(NamedTuple):
    """One controller's episodes, undiscounted."""

    returns: Tensor
    lost: Tensor  # whether it left the log, so that its return is a guess
    finished: Tensor

    @property
    def mean(self) -> float:
        return float(self.returns.mean())

    @property
    def lost_share(self) -> float:
        return float(self.lost.double().mean())


class Trajectory(NamedTuple):
    """The episodes of a log, as something to repeat."""

    starts: Tensor  # the rows
    steps: int
    returns: Tensor  # what the log earned from each, in at most that many steps
    lengths: Tensor


def course_of(sequences: Sequences, steps: Callable[[int, bool], int]) -> Trajectory:
    """`steps` chooses their number from the longest episode, and from whether a time limit ended that."""
    data = sequences.data
    order = sequences.order
    opens = sequences.ages[order] == 0
    if data.episodes is None and not sequences.are_runs:
        opens[1:] = False
    if opens.sum() < _FEWEST_EPISODES:
        opens[:: max(1, len(order) // _STRETCHES)] = True
    firsts = opens.nonzero()[:, 0]
    lengths = firsts.diff(append=firsts.new_tensor([len(order)]))
    ended = data.terminated[order[firsts + lengths - 1]]
    longest = int(lengths.max())
    count = steps(longest, sequences.are_runs and bool((~ended & (lengths >= longest - 1)).any()))
    lengths = lengths.clamp(max=count)
    whole = ended | (2 * lengths > lengths[~ended].max()) if not ended.all() else ended
    rewards = data.total_rewards()[order].cpu()  # on CUDA a long running sum rounds differently in each run
    totals = torch.nn.functional.pad(rewards.cumsum(0), (1, 0)).to(data.device)
    returns = totals[firsts + lengths] - totals[firsts]
    return Trajectory(order[firsts][whole], count, returns[whole], lengths[whole])


def with_early_stops_as_ends(data: Transitions) -> Transitions:
    """Where nothing is flagged, returns compare only if a model stops where the log did, short of its limit."""
    if data.episodes is None or data.terminated.any():
        return data
    ids, order = data.episodes.sort(stable=True)
    lengths = ids.unique_consecutive(return_counts=True)[1]
    if (lengths == lengths.max()).sum() < 2:
        return data
    is_another_limit = lengths.bincount()[lengths] >= max(3, len(lengths) / 4)
    is_early = (lengths < 0.9 * lengths.max()) & ~is_another_limit
    stopped = order[(lengths.cumsum(0) - 1)[:-1][is_early[:-1]]]
    return data.replace(terminated=data.terminated.index_fill(0, stopped, True)) if len(stopped) else data


def spread_over(rows: Tensor, count: int) -> Tensor:
    """Exactly so many of these rows, with repeats if there are too few."""
    places = some_of(torch.ones_like(rows, dtype=torch.bool), count)
    return rows[places[torch.arange(count, device=rows.device) % len(places)]]


def simulate(
    simulator: LogSimulator,
    actors: Sequence[Actor],
    starts: Tensor,
    steps: int,
    seed: int = 0,
    can_act: Callable[[Tensor], Tensor] | None = None,
) -> list[Runs]:
    """The episodes of each actor. One also ends where `can_act` is false of its reading."""
    generator = torch.Generator(starts.device).manual_seed(seed)
    count = len(starts)
    states = starts.double().repeat(len(actors), 1)
    returns = torch.zeros_like(states[:, 0])
    running = torch.ones_like(returns, dtype=torch.bool)
    lost = torch.zeros_like(running)
    strayed = torch.zeros_like(returns)
    is_noisy = bool(simulator.sensor_noise.any())
    like: dict[str, Any] = {"generator": generator, "dtype": torch.float64, "device": starts.device}
    for step in range(steps):
        readings = states
        if is_noisy:
            readings = states + (simulator.sensor_noise * torch.randn(starts.shape, **like)).repeat(
                len(actors), 1
            )
        readings = readings.to(starts.dtype)
        running = running if can_act is None else running & can_act(readings)
        parts = zip(actors, readings.split(count), running.split(count), strict=True)
        actions = torch.cat([actor(own, step, going).double() for actor, own, going in parts])
        prediction = simulator.step(states, actions, torch.rand(count, **like).repeat(len(actors)))
        returns += prediction.rewards.where(running, 0)
        strayed = (strayed + (1 + _RECOVERY) * prediction.outside - _RECOVERY).clamp_(min=0)
        lost |= running & (strayed >= _PATIENCE)
        running = running & ~prediction.terminated
        states = prediction.next_states.where(running[:, None], states)
        if step % _STEPS_BETWEEN_WAITS == _STEPS_BETWEEN_WAITS - 1 and not running.any():
            break
    returns = simulator.for_a_new_episode(starts.repeat(len(actors), 1), returns, steps)
    return [
        Runs(*fields)
        for fields in zip(*(each.split(count) for each in (returns, lost, ~running)), strict=True)
    ]
