"""Scores a policy as a config asks."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchrl_fe.cli.config import Config
from torchrl_fe.cli.run_sources import Subject
from torchrl_fe.cli.summaries import describe_returns
from torchrl_fe.cli.user_code import find_object
from torchrl_fe.evaluation.episodes import evaluate
from torchrl_fe.evaluation.lookahead import lookahead
from torchrl_fe.evaluation.rollout import rollout
from torchrl_fe.policies.base import Policy
from torchrl_fe.policies.mesh import MeshPolicy
from torchrl_fe.policies.trajectories import Trajectories
from torchrl_fe.policies.voronoi import VoronoiPolicy
from torchrl_fe.problems.control import ControlProblem
from torchrl_fe.simulation.simulator import Simulator
from torchrl_fe.statement.user_functions import require_function
from torchrl_fe.support.checks import as_floats, as_states


def score(
    config: Config, subject: Subject, policy: Policy, group: Any
) -> tuple[dict[str, Any], Trajectories | None]:
    """Returns are discounted in a system, which has its own gamma, and not in an environment."""
    evaluation = config.evaluation
    seed = config.seed + 1
    if env := evaluation.env or config.source.env:
        return describe_returns(
            evaluate(policy, env, evaluation.episodes, seed=seed, group=group).returns
        ), None
    system = subject.system
    if system is None:
        return {}, None
    starts: Any = system.starts if evaluation.starts is None else evaluation.starts
    if starts is None or "episodes" in evaluation.model_fields_set:
        starts = system.domain.sample(evaluation.episodes, torch.Generator().manual_seed(seed))
    step = system.simulator(seed) if config.algorithm == "dp" else system.step
    if isinstance(policy, MeshPolicy) and policy.mesh_law.control_period and config.source.dt is None:
        assert isinstance(subject.stated, ControlProblem)
        step = subject.stated.simulator(policy.mesh_law.control_period, seed=seed)
    dt = step.dt if isinstance(step, Simulator) else 1
    steps = evaluation.steps
    if policy.horizon is not None:
        steps = min(steps, max(1, int(policy.horizon / dt + 1e-9)))
    controller: Any = policy
    if evaluation.lookahead:
        assert isinstance(subject.stated, ControlProblem)
        controller = lookahead(policy, subject.stated, dt)
    starts = as_states("evaluation.starts", starts, system.domain.dimension, policy.device)[0]
    if evaluation.open_loop:
        assert isinstance(policy, VoronoiPolicy)
        controller = policy.plan(starts, steps).actions
    run = partial(rollout, controller, step, starts, steps, gamma=policy.discount, group=group)
    trajectories = run()
    results = describe_returns(trajectories.returns)
    if evaluation.optimum is None:
        return results, trajectories
    optimum = _as_optimum(find_object(evaluation.optimum, subject.folder))
    if policy.horizon is None:  # or cutting a run off would count as a gain or a loss
        returns = run(final_reward=optimum, record=False).returns
    elif steps < int(policy.horizon / dt + 1e-9):
        raise ValueError(f"evaluation.optimum needs runs to the horizon; raise evaluation.steps from {steps}")
    else:
        returns = trajectories.returns
    best = optimum(starts)
    errors = {"loss": best - returns, "value_error": (best - policy.value(starts)).abs()}
    return results | {name: float(error.mean()) for name, error in errors.items()}, trajectories


def _as_optimum(function: Any) -> Callable[[Tensor], Tensor]:
    require_function("evaluation.optimum", function)

    def optimum(states: Tensor) -> Tensor:
        best = as_floats("the result of evaluation.optimum", function(states), states.device)
        if best.shape != states.shape[:1]:
            raise ValueError(
                f"evaluation.optimum gave the shape {list(best.shape)}; give one return for each start"
            )
        return best

    return optimum
