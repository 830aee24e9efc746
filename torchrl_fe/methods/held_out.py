"""An estimate of a learner's return from the log alone: fit on half, simulate in a model of the other half."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torchrl_fe.evaluation.rollout import rollout
from torchrl_fe.methods.vrl.fit import fit_vrl
from torchrl_fe.models.actions import infer_actions, places_in
from torchrl_fe.models.constraints import Allowed, permitted
from torchrl_fe.models.steps import Step, StepFunction
from torchrl_fe.policies.base import Policy
from torchrl_fe.policies.trajectories import Returns
from torchrl_fe.problems.transitions import Transitions
from torchrl_fe.support.checks import as_count

_FEWEST_EPISODES = 4
_STRETCHES = 10  # that a log with fewer episodes is cut into
_MOST_STARTS = 100
_MOST_STEPS = 1000


@dataclass(frozen=True)
class Estimate(Returns):
    """`returns` are those of the simulated episodes, undiscounted."""

    halves: tuple[float, float]  # the mean with each half held out; far apart if the log is too small
    steps: int  # the length of a simulated episode
    logged: float  # the log's own mean return over at most as many steps
    logged_steps: float  # and the mean length of the episodes behind it
    unfinished: float  # the share of simulated episodes that `steps` cut off


def estimate_return(
    data: Transitions,
    learn: Callable[..., Policy] = fit_vrl,
    *,
    steps: int | None = None,
    seed: int = 0,
    **options: Any,
) -> Estimate:
    """What `learn(data, **options)` may earn from the starts of the log's episodes. It is no bound.

    `steps` is by default the length of the longest episode, up to 1,000.
    """
    generator = torch.Generator().manual_seed(as_count("seed", seed, least=0))
    rows = torch.arange(len(data), device=data.device)
    episodes = rows * 0 if data.episodes is None else data.episodes.unique(return_inverse=True)[1]
    if episodes.max() + 1 < _FEWEST_EPISODES:
        episodes = (episodes * _STRETCHES + rows * _STRETCHES // len(data)).unique(return_inverse=True)[1]
    lengths = episodes.bincount()
    steps = min(int(lengths.max()), _MOST_STEPS) if steps is None else as_count("steps", steps)
    order = episodes.argsort(stable=True)
    firsts = lengths.cumsum(0) - lengths
    sides = (torch.randperm(len(lengths), generator=generator) % 2).to(data.device)
    flagged = data
    if not data.terminated.any() and (lengths == lengths.max()).sum() > 1:
        # Returns can only be compared if the model stops where the log did, short of its time limit.
        stopped = order[(firsts + lengths - 1)[:-1][lengths[:-1] < lengths.max() - 1]]
        flagged = data.replace(terminated=data.terminated.index_fill(0, stopped, True))
    actions, columns = infer_actions(data.actions)
    if len((2 * columns + sides[episodes]).unique()) < 2 * len(actions):
        raise ValueError("the log is too small to split: each half of its episodes must take every action")
    returns = []
    ended = []
    allowed = options.get("allowed")
    for side in (0, 1):
        held_out = sides[episodes] == side
        policy = learn(data[~held_out], **options)
        steps = steps if policy.horizon is None else min(steps, policy.steps)
        starts = data.states[order[firsts[sides == side]]]
        starts = starts[:: len(starts) // _MOST_STARTS + 1].to(policy.device)
        simulator = _simulator(flagged[held_out].to(policy.device), policy, options.get("periods"), generator)
        if allowed is not None:
            starts = starts[permitted(allowed, starts, len(actions)).any(1)]
            simulator = _until_stuck(simulator, allowed, len(actions))
        if not len(starts):
            raise ValueError("no action is allowed where the held-out episodes start")
        run = rollout(policy, simulator, starts, steps, allowed=allowed)
        returns.append(run.returns)
        ended.append(run.terminated)
    early = rows - firsts[episodes[order]] < steps
    logged = float(data.total_rewards()[order][early].sum()) / len(lengths)
    halves = (float(returns[0].mean()), float(returns[1].mean()))
    unfinished = 1 - float(torch.cat(ended).double().mean())
    return Estimate(torch.cat(returns), halves, steps, logged, int(early.sum()) / len(lengths), unfinished)


def _until_stuck(step: StepFunction, allowed: Allowed, action_count: int) -> StepFunction:
    def stopping(states: Tensor, actions: Tensor) -> Step:
        taken = step(states, actions)
        return taken._replace(
            terminated=taken.terminated | ~permitted(allowed, taken.next_states, action_count).any(1)
        )

    return stopping


def _simulator(data: Transitions, policy: Policy, periods: Any, generator: torch.Generator) -> StepFunction:
    """Each step does what one neighbour did, drawn by its weight. No penalty or support rule applies."""
    plain = data.replace(rewards=data.total_rewards(), durations=None, terminal_rewards=None)
    model = fit_vrl(plain, horizon=1, scale="std", periods=periods, merge_repeats=False)
    predictor = model.predictor
    duration = None if policy.horizon is None else policy.horizon / policy.steps

    def step(states: Tensor, actions: Tensor) -> Step:
        found, separations = predictor.sites.search(states)
        weights = predictor.sites.weigh(found, separations)[0]
        columns = places_in(model.actions, actions)
        each = torch.arange(len(states), device=states.device)
        draws = torch.rand(len(states), 1, generator=generator).to(states.device)
        ranks = (weights[each, columns].cumsum(1) < draws).sum(1).clamp(max=found.shape[2] - 1)
        site = found[each, columns, ranks]
        arrivals = predictor.follow(states, columns, site)
        return Step(arrivals, predictor.steps.rewards[site], predictor.steps.discounts[site] == 0, duration)  # type: ignore[arg-type]

    return step
