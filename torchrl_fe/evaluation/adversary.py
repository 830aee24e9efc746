"""The worst disturbance, as a policy's own values show it."""

from torch import Tensor

from torchrl_fe.models.base import OwnActions
from torchrl_fe.models.discrete import StepModel
from torchrl_fe.models.steps import Step
from torchrl_fe.policies.base import Policy
from torchrl_fe.problems.control import ControlProblem
from torchrl_fe.problems.system import System
from torchrl_fe.support.discounting import step_worth

_INFEASIBLE = -1e30


class Opposed:
    """A step function in which the disturbance is the one that leaves the least value."""

    takes_time = True

    def __init__(self, policy: Policy, problem: ControlProblem | System, dt: float, seed: int) -> None:
        assert problem.adversary is not None
        self._policy = policy
        self._adversary = problem.adversary
        self._joint = joint = problem.jointly()
        self._dt = dt
        self._step = joint.simulator(seed) if isinstance(joint, System) else joint.simulator(dt, seed=seed)
        # It chooses before luck does.
        self._foresight = (
            None if isinstance(joint, System) else joint.replace(noise=None, jumps=None).simulator(dt)
        )

    def __call__(self, x: Tensor, u: Tensor, t: Tensor) -> Step:
        pairs = self._adversary.joint(u[:, None])
        now = float(t.max())
        rewards, weights, arrivals = self._foreseen(x.double(), pairs, now)
        law = self._policy.law
        points = arrivals.flatten(0, 2)
        is_last = self._policy.horizon is not None and now + 1.5 * self._dt > self._policy.horizon
        values = (
            law.final_values(points) if is_last else law.values(points, now + self._dt).clamp(min=_INFEASIBLE)
        )
        worst = (rewards + (weights * values.view_as(weights)).sum(2)).argmin(1)
        return self._step(x, pairs.take_along_dim(worst[:, None, None], 1)[:, 0], t=t)

    def _foreseen(self, x: Tensor, pairs: Tensor, t: float) -> tuple[Tensor, Tensor, Tensor]:
        joint = self._joint
        if isinstance(joint, System):
            model = StepModel(joint.transition, pairs[0], joint.domain, joint.discount, joint.shocks)
            return model.outcomes(x, OwnActions(pairs), t)[:3]
        assert self._foresight is not None
        step = self._foresight(x[:, None].expand(-1, pairs.shape[1], -1), pairs, t=t)
        worth, discounts = step_worth(*step[1:], joint.discount)
        return worth, discounts[..., None], step.next_states[:, :, None]
