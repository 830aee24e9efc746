"""An estimate of a policy's return from the log alone, in models of each half of it."""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torchrl_fe.identification.diagnosis import Examination
from torchrl_fe.identification.glitches import find_outliers, without
from torchrl_fe.identification.history import with_memory
from torchrl_fe.identification.rewards import with_reward_function
from torchrl_fe.identification.study import Study
from torchrl_fe.identification.trials import (
    Actor,
    Runs,
    course_of,
    simulate,
    spread_over,
    with_early_stops_as_ends,
)
from torchrl_fe.logs.recording import UserCode
from torchrl_fe.methods.vrl.fit import fit_vrl
from torchrl_fe.methods.vrl.race import MOST_LOST, actor_of
from torchrl_fe.models.constraints import permitted
from torchrl_fe.policies.base import Policy
from torchrl_fe.policies.trajectories import Returns
from torchrl_fe.problems.transitions import Transitions, require_transitions
from torchrl_fe.statement.user_functions import call_on_batch, require_function
from torchrl_fe.support.checks import as_floats
from torchrl_fe.support.devices import ignoring_the_default_device
from torchrl_fe.support.options import as_count, refuse_options

_MOST_STARTS = 100  # in each half
_FEWEST_STARTS = 32
_MOST_STEPS = 1000
_SMALL_LOG = 60_000
_FOR_THE_MODEL = ("periods", "reward", "allowed")  # the options that also apply to a policy that is given


@dataclass(frozen=True)
class Estimate(Returns):
    """`returns` are those of the simulated episodes, undiscounted. They are NaN if there is a `doubt`."""

    halves: tuple[float, float]  # the mean in the model of each half; far apart if the log is too small
    steps: int  # the length of a simulated episode
    logged: float  # the log's own mean return over at most as many steps
    logged_steps: float  # and the mean length of the episodes behind it
    unfinished: float  # the share of simulated episodes that `steps` cut off
    doubt: str | None = None  # why the log cannot support a figure


@ignoring_the_default_device
def estimate_return(
    data: Transitions,
    learn: Callable[..., Policy] = fit_vrl,
    *,
    policy: Any = None,
    steps: int | None = None,
    seed: int = 0,
    **options: Any,
) -> Estimate:
    """What a policy may earn from the starts of the log's episodes, in a free-running model. It is no bound.

    Args:
        learn: the policy is `learn(data, **options)`, unless one is given.
        policy: a `Policy`, or any function from states `[B, d]` to actions. The options may then be `periods`,
            `reward` and `allowed`.
        steps: by default the length of the longest episode, up to 1,000.
    """
    require_transitions(data)
    seed = as_count("seed", seed, least=0)
    wanted = None if steps is None else as_count("steps", steps)
    is_learned = policy is None
    if not is_learned:
        unused = {name: value for name, value in options.items() if name not in _FOR_THE_MODEL}
        refuse_options(
            "does not apply to a policy that is given", **unused, learn=None if learn is fit_vrl else learn
        )
        require_function("policy", policy)
    # A few hundred episodes are small work, which a GPU would only wait through. The user's own code stays there.
    device = data.device
    codes = data.reward_function, *options.values(), None if isinstance(policy, Policy) else policy
    moves = (
        learn is fit_vrl
        and not options.get("device")
        and not any(map(_is_users_code, codes))
        and not getattr(policy, "mask", None)
    )
    data = data.to("cpu") if moves and len(data) <= _SMALL_LOG else data
    policy = learn(data, **options) if is_learned else policy
    data = data.to("cpu") if moves else data
    data, reward = with_reward_function(data, options.get("reward"), options.get("periods"))
    data = with_early_stops_as_ends(without(find_outliers(data), data))
    study = _study_for(policy, data, options.get("periods"))
    limit = policy.steps if getattr(policy, "horizon", None) else math.inf
    course = course_of(
        study.sequences, lambda longest, _: int(min(wanted or min(longest, _MOST_STEPS), limit))
    )
    log = (course.steps, float(course.returns.mean()), float(course.lengths.double().mean()))

    whole = Examination(study, reward)
    doubt = whole.doubt
    runs = []
    half = study.sequences.share_of_blocks(0.5, seed)
    count = min(max(math.ceil(len(course.starts) / 2), _FEWEST_STARTS), _MOST_STARTS)
    starts = study.data.states[spread_over(course.starts, 2 * count)]
    for side, own in enumerate((half, ~half) if doubt is None else ()):
        assert whole.model is not None
        # Half of a table lacks steps that the policy needs. That is worth it only where chance would flatter it.
        is_split = not whole.is_table or (is_learned and not whole.model.is_exact and study.is_large_enough)
        model = (Examination(study.of_part(own), reward).model if is_split else None) or whole.model
        judged = learn(study.data[~own], **options) if is_split and whole.is_table else policy
        actor, can_act = _actor(judged, study, options.get("allowed"))
        runs += simulate(model, [actor], starts[side::2], course.steps, 2 * seed + side, can_act)
    if runs:
        both = Runs(*map(torch.cat, zip(*runs, strict=True)))
        if both.lost_share <= MOST_LOST:
            return Estimate(
                both.returns.to(device),
                (runs[0].mean, runs[1].mean),
                *log,
                float((~both.finished).double().mean()),
            )
        doubt = f"in {both.lost_share:.0%} of its simulated episodes the policy goes where the log never did"
    return Estimate(
        course.returns.new_full((1,), math.nan, device=device), (math.nan, math.nan), *log, math.nan, doubt
    )


def _is_users_code(value: Any) -> bool:
    return callable(value) or isinstance(value, UserCode)


def _study_for(policy: Any, data: Transitions, periods: Any) -> Study:
    """Of the log, in the states that the policy acts on."""
    study = Study(data, periods)
    if not isinstance(policy, Policy):
        return study
    if policy.observed != data.dimension or policy.action_names != data.action_names:
        raise ValueError(
            "policy has other states or actions than the log; pass one that was made for this system"
        )
    if policy.memory is None:
        return study
    return Study(with_memory(data, policy.memory)[0], [*study.periods, *[None] * len(policy.memory.kept)])


def _actor(policy: Any, study: Study, allowed: Any) -> tuple[Actor, Callable[[Tensor], Tensor] | None]:
    """The policy as a simulation calls it, and a test of whether it has any action at a state."""
    coding = study.coding
    if not isinstance(policy, Policy):
        refuse_options("applies only to a fe.Policy", allowed=allowed)

        def act(states: Tensor, step: int, running: Tensor) -> Tensor:
            answer = call_on_batch("policy", policy, states.clone())
            actions = as_floats("the result of policy", answer, states.device)
            if actions.numel() != len(states) * coding.levels[0].numel():
                raise ValueError(
                    f"policy returned shape {list(actions.shape)}; return an action for each state"
                )
            return actions.reshape(len(states), *coding.levels.shape[1:])

        return act, None
    bound = policy.obeying(allowed)
    bound = bound if bound.device == study.data.device else copy.copy(bound).to(study.data.device)
    mask = bound.mask
    return actor_of(bound), None if mask is None else lambda states: permitted(
        mask, states, len(bound.actions)
    ).any(1)
