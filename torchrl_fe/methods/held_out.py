"""An estimate of a policy's return from the log alone, in its model."""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torchrl_fe.identification.counts import Counts
from torchrl_fe.identification.diagnosis import Examination
from torchrl_fe.identification.disorder import require_order
from torchrl_fe.identification.race import MOST_LOST, cost_of
from torchrl_fe.identification.regression import MEMBERS
from torchrl_fe.identification.rewards import with_reward_function
from torchrl_fe.identification.sifting import sift
from torchrl_fe.identification.simulators import LogSimulator
from torchrl_fe.identification.small_logs import may_leave_the_device, on_the_cpu_if_small
from torchrl_fe.identification.study import Study
from torchrl_fe.identification.trials import (
    Contender,
    Runs,
    can_act_under,
    course_of,
    joined,
    simulate,
    with_early_stops_as_ends,
)
from torchrl_fe.methods.vrl.fit import fit_vrl
from torchrl_fe.policies.base import Policy
from torchrl_fe.policies.trajectories import Returns
from torchrl_fe.problems.transitions import Transitions, require_transitions
from torchrl_fe.statement.user_functions import call_on_batch, require_function
from torchrl_fe.support.checks import as_floats
from torchrl_fe.support.devices import ignoring_the_default_device
from torchrl_fe.support.options import as_count, refuse_options
from torchrl_fe.support.threads import yielding_the_cores

_MOST_STARTS = 128
_FEWEST_STARTS = 64
_QUANTILE = 0.975
_TOO_UNSURE = 0.15  # of the cost, as a standard deviation over the members
_MOST_STEPS = 1000
_FOR_THE_MODEL = ("periods", "reward", "allowed")  # the options that also apply to a policy that is given


@dataclass(frozen=True)
class Estimate(Returns):
    """`returns` are those of the simulated episodes, undiscounted. They are NaN if there is a `doubt`."""

    halves: tuple[
        float, float
    ]  # the mean in models that lean on each half; far apart if the log is too small
    steps: int  # the length of a simulated episode
    logged: float  # the log's own mean return over at most as many steps
    logged_steps: float  # and the mean length of the episodes behind it
    unfinished: float  # the share of simulated episodes that `steps` cut off
    doubt: str | None = None  # why the log cannot support a figure
    interval: tuple[float, float] = (math.nan, math.nan)  # that holds the true mean about 9 times in 10


@ignoring_the_default_device
@yielding_the_cores()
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
    require_order(data)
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
    codes = *options.values(), None if isinstance(policy, Policy) else policy
    moves = (
        learn is fit_vrl
        and not options.get("device")
        and may_leave_the_device(data, *codes)
        and not getattr(policy, "mask", None)
    )
    data = on_the_cpu_if_small(data) if moves else data
    policy = learn(data, **options) if is_learned else policy
    data = data.to("cpu") if moves else data
    data, reward = with_reward_function(data, options.get("reward"), options.get("periods"))
    sifted = sift(data, options.get("periods"))
    data = with_early_stops_as_ends(sifted.data)
    _require_a_match(policy, data)
    examination = Examination(Study(data, options.get("periods")), reward, seed=seed, jumps=sifted.jumps)
    study = examination.study
    limit = policy.steps if getattr(policy, "horizon", None) else math.inf
    course = course_of(
        study.sequences, lambda longest, _: int(min(wanted or min(longest, _MOST_STEPS), limit))
    )
    log = (course.steps, float(course.returns.mean()), float(course.lengths.double().mean()))
    doubt = examination.caveat(policy.action_limits if isinstance(policy, Policy) else None)
    model = examination.model
    if doubt is None and model is not None:
        distinct = min(len(course.starts), _MOST_STARTS)
        starts = course.some(
            _MOST_STARTS
            if model.wanders.any()
            else distinct
            if model.replays
            else max(distinct, _FEWEST_STARTS)
        ).starts

        def run(judged: Any, judge: LogSimulator, own: Tensor) -> Runs:
            contender, can_act = _contender(judged, study, options.get("allowed"))
            limits = torch.full_like(own, course.steps)
            return simulate(
                judge, [contender], own, limits, seed, can_act, study.sequences, wanders_afresh=True
            )[0]

        # Half of a table lacks steps that the policy needs. That is worth it only where chance would flatter it.
        if examination.is_table and is_learned and not model.is_exact and study.is_large_enough:
            half = study.sequences.share_of_blocks(0.5, seed)
            halves = enumerate((half, ~half))
            runs = joined(
                [
                    run(learn(data[~own], **options), Counts(study.of_part(own)), starts[side::2])
                    for side, own in halves
                ]
            )
        else:
            runs = run(policy, model, starts)
        independent = max(1, min(len(starts), len(study.data) / log[2]))
        doubt = _doubt_of(runs, cost_of(runs.returns, model, course.steps))
        if doubt is None:
            first, second = (runs.mean + runs.shifts.repeat(3)[1:3]).tolist()
            unfinished = float((~runs.finished).double().mean())
            return Estimate(
                runs.returns.to(device), (first, second), *log, unfinished, None, _interval(runs, independent)
            )
    return Estimate(
        course.returns.new_full((1,), math.nan, device=device), (math.nan, math.nan), *log, math.nan, doubt
    )


def _doubt_of(runs: Runs, cost: float) -> str | None:
    if runs.lost_share > MOST_LOST:
        return f"in {runs.lost_share:.0%} of its simulated episodes the policy goes where the log never did"
    if runs.deviation > _TOO_UNSURE * cost:
        return (
            f"models that all fit the log disagree on it by {runs.deviation:.2g}, so the log shows too little of what "
            "its actions do"
        )
    return None


def _interval(runs: Runs, independent: float) -> tuple[float, float]:
    """By Student's distribution, from the luck of the log's episodes and the disagreement of the members."""
    import scipy.special  # slow to load

    freedom = max(1.0, independent - 1)
    by_luck = (
        float(scipy.special.stdtrit(freedom, _QUANTILE))
        * float(runs.returns.std(correction=0))
        / math.sqrt(freedom)
    )
    width = math.hypot(by_luck, float(scipy.special.stdtrit(MEMBERS - 1, _QUANTILE)) * runs.deviation)
    return runs.mean - width, runs.mean + width


def _require_a_match(policy: Any, data: Transitions) -> None:
    if isinstance(policy, Policy) and (
        policy.observed != data.dimension or policy.action_names != data.action_names
    ):
        raise ValueError(
            "policy has other states or actions than the log; pass one that was made for this system"
        )


def _contender(
    policy: Any, study: Study, allowed: Any
) -> tuple[Contender, Callable[[Tensor], Tensor] | None]:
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

        return Contender(act), None
    bound = policy.obeying(allowed)
    bound = bound if bound.device == study.data.device else copy.copy(bound).to(study.data.device)
    return Contender.of(bound), can_act_under(bound.mask, len(bound.actions))
