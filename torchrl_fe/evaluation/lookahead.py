"""`lookahead`: acting through the model, wherever a trial shows that it pays."""

import math
from typing import Any

import torch
from torch import Tensor

from torchrl_fe.evaluation.rollout import rollout
from torchrl_fe.policies.base import Policy, require_policy
from torchrl_fe.policies.lookahead import Lookahead
from torchrl_fe.policies.mesh import MeshPolicy
from torchrl_fe.problems.control import ControlProblem
from torchrl_fe.simulation.survey import Survey
from torchrl_fe.support.devices import ignoring_the_default_device

_TRIAL_STARTS = 128
_MOST_TRIAL_STEPS = 300
_OUTLOOKS = 4  # time constants of the discount
_STANDARD_ERRORS = 2


@ignoring_the_default_device
def lookahead(policy: Policy, problem: ControlProblem, dt: float) -> Policy:
    """A policy that simulates each action for `dt`, the control period, and then reads `policy`'s value.

    It sees targets and obstacles exactly, but it also follows every rough slope of a mesh. So a mesh policy is
    first tried both ways, and keeps its own actions unless looking ahead clearly earns more; `report["looks_ahead"]`
    says which. It obeys the problem's constraints, unless `policy` already obeys a function.
    """
    require_policy(policy)
    stated = problem.as_problem()
    levels = stated.actions
    if problem.domain.dimension != policy.dimension or levels.shape[1:] != policy.actions.shape[1:]:
        raise ValueError(
            "problem has other states or actions than the policy; pass the one that it was made for"
        )
    simulator = problem.simulator(dt)
    stated.require_no_noise("lookahead", "use the policy itself")
    if stated.jumps.is_given or stated.disturbances.are_given or stated.has_limits:
        raise ValueError(
            "lookahead cannot honour the problem's jumps, disturbances or limits; use the policy itself"
        )
    if stated.interval is not None and stated.interval.bounds is not None:
        raise ValueError(
            "lookahead cannot honour an Interval whose ends are functions; use the policy itself"
        )
    if policy.mask is None and problem.allowed is not None:
        if levels.double().tolist() != policy.actions.double().tolist():
            raise ValueError(
                f"the problem's constraints are on the actions {levels.tolist()}, but the policy has "
                f"{policy.actions.tolist()}; pass policy.obeying(allowed), with a mask in the policy's order"
            )
        policy = policy.obeying(problem.allowed)
    # Under constraints only looking ahead sees a dead end, so it is not put in question.
    is_tried = isinstance(policy, MeshPolicy) and policy.mask is None and not policy.constrained
    return Lookahead(policy, simulator, not is_tried or _pays(policy, problem, simulator.dt))


def _pays(policy: Any, problem: ControlProblem, dt: float) -> bool:
    starts = problem.domain.sample(_TRIAL_STARTS, torch.Generator().manual_seed(0))
    starts = torch.lerp(starts, starts.mean(0), 0.3).to(policy.device)  # the faces are seldom of interest
    cell = Survey(problem.as_problem(), policy.device).time_to_cross_a_cell(policy.mesh.cells)
    dt = max(dt, cell if policy.horizon is None else policy.horizon / _MOST_TRIAL_STEPS)
    duration = policy.horizon or _OUTLOOKS / (policy.discount.rate or 1e-300)
    steps = max(1, int(min(duration / dt, _MOST_TRIAL_STEPS)))
    simulator = problem.simulator(dt)

    def earned(acting: Policy) -> Tensor:
        run = rollout(acting, simulator, starts, steps, policy.discount, record=False)
        if policy.horizon is not None:
            return run.returns
        rest = math.exp(-policy.discount.rate * steps * dt) * policy.free_law.finite_values(
            run.final_states, 0.0
        )
        return run.returns + rest * ~run.terminated

    gains = earned(Lookahead(policy, simulator, True)) - earned(policy)
    return bool(gains.mean() > _STANDARD_ERRORS * gains.std() / math.sqrt(len(gains)))
