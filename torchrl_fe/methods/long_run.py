"""`long_run`: where a policy spends its time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchrl_fe.bellman.assembly import assemble
from torchrl_fe.bellman.stationary import MarkovChain
from torchrl_fe.bellman.table import Table
from torchrl_fe.evaluation.controllers import actions_from, type_of_the_states
from torchrl_fe.evaluation.starts import starts_within
from torchrl_fe.geometry.box import Box
from torchrl_fe.geometry.kuhn import KuhnMesh
from torchrl_fe.geometry.mesh import Mesh
from torchrl_fe.geometry.ticks import as_layout
from torchrl_fe.laws.mesh import MeshLaw
from torchrl_fe.methods.hjb.schemes import model_for_the_long_run
from torchrl_fe.methods.on_mesh.edges import nearest_outside
from torchrl_fe.methods.on_mesh.warm_start import layout_like
from torchrl_fe.models.base import Model, OwnActions
from torchrl_fe.models.discrete import StepModel
from torchrl_fe.policies.base import Policy
from torchrl_fe.policies.mesh import MeshPolicy
from torchrl_fe.problems.control import ControlProblem
from torchrl_fe.problems.system import System
from torchrl_fe.simulation.survey import Survey
from torchrl_fe.statement.problem import Problem, undiscounted
from torchrl_fe.statement.user_functions import require_function
from torchrl_fe.support.checks import as_floats
from torchrl_fe.support.devices import ignoring_the_default_device
from torchrl_fe.support.memory import require_memory
from torchrl_fe.support.threads import yielding_the_cores

_BYTES_OF_A_LINK = 100


@dataclass(frozen=True)
class LongRun:
    """The stationary distribution under a policy, on the vertices of a mesh.

    Attributes:
        states: `[n, d]`.
        shares: `[n]`, of the time at each. They add up to 1.
        actions: those that the policy takes there.
        reward: the mean, for each unit of time.
    """

    states: Tensor
    shares: Tensor
    actions: Tensor
    reward: float
    domain: Box
    state_names: Sequence[str] | None = None

    def mean(self, function: Callable[[Tensor], Any] | None = None) -> Tensor:
        """Of the state, or of a function of a batch of states."""
        visited = self.shares > 0
        values = self.states[visited] if function is None else torch.as_tensor(function(self.states[visited]))
        return torch.tensordot(self.shares[visited], values.to(self.shares), 1)

    def marginal(self, axis: int) -> tuple[Tensor, Tensor]:
        """The rising values that one variable takes, and the share of each."""
        ticks, order = self.states[:, axis].sort(stable=True)
        ticks, counts = ticks.unique_consecutive(return_counts=True)
        return ticks, torch.segment_reduce(self.shares[order], "sum", lengths=counts)


@ignoring_the_default_device
@yielding_the_cores()
def long_run(
    policy: Any, system: System | ControlProblem, *, cells: Any = None, starts: Any = None
) -> LongRun:
    """The share of the time that a policy spends at each state, in the long run.

    On whole-number axes it is exact. Elsewhere each arrival is shared among the vertices round it, with its own mean.

    Args:
        policy: a `fe.Policy` with no horizon, or a function from states `[B, d]` to actions.
        system: a `fe.System` or a `fe.ControlProblem`, which need not be the one that the policy was made for.
        cells: as in `solve_dp`; by default the policy's own mesh.
        starts: `[B, d]`, equally likely. They are needed only if the long run depends on the start.
    """
    if not isinstance(system, System | ControlProblem):
        raise ValueError(f"system must be a fe.System or a fe.ControlProblem, got {type(system).__name__}")
    problem = undiscounted(system).as_problem()
    if problem.is_timed or problem.disturbances.are_given or getattr(policy, "horizon", None):
        raise ValueError(
            "a long run needs a policy with no horizon, and a system with no time and no disturbances"
        )
    mesh = _mesh_for(policy, system.domain, cells)
    states = mesh.states()
    actions = _actions_at(states, policy, system, problem)
    model, duration = _model_of(problem, mesh, actions)
    links = mesh.size * model.outcome_count * (mesh.dimension + 1)
    require_memory(
        links * _BYTES_OF_A_LINK, "cpu", f"the long run of {mesh.size:,} vertices", "use fewer cells"
    )
    rows = assemble([model], mesh, states, actions=OwnActions(actions[:, None]))
    rewards = rows.rewards.flatten()
    law = policy.free_law if isinstance(policy, Policy) else None
    is_feasible = (
        law.is_feasible(states, 0.0) if isinstance(law, MeshLaw) else torch.ones_like(rewards).bool()
    )
    counts = is_feasible & rewards.isfinite()
    # A feasible state may lean on a vertex that is not.
    has_an_edge = mesh.domain.continuous and is_feasible.any() and not is_feasible.all()
    proxies = nearest_outside(mesh, ~is_feasible) if has_an_edge else None
    chain = MarkovChain.of(Table(rows, mesh.size, proxies=proxies)).ending_at(~counts.cpu().numpy())
    initial = counts.double() if starts is None else _first_shares(mesh, starts)
    _require_no_end(chain, states, initial)
    if starts is None:
        _require_one_class(chain, states)
    shares = chain.shares_from(initial)
    _require_mixing(chain, states, shares)
    reward = float(shares @ rewards.where(counts, 0)) / duration
    return LongRun(states, shares, actions, reward, system.domain, system.state_names)


def _mesh_for(policy: Any, domain: Box, cells: Any) -> Mesh:
    if isinstance(policy, Policy) and (policy.observed, policy.memory) != (domain.dimension, None):
        raise ValueError(
            f"the policy must act on the system's {domain.dimension} variable(s), with no history"
        )
    device = policy.device if isinstance(policy, Policy) else torch.device("cpu")
    if cells is not None or not domain.continuous:
        return KuhnMesh(domain, as_layout(1 if cells is None else cells, domain), device)
    if not isinstance(policy, MeshPolicy):
        raise ValueError("the policy has no mesh of its own; give cells=")
    return KuhnMesh(domain, layout_like(policy, domain), device)


def _actions_at(states: Tensor, policy: Any, system: System | ControlProblem, problem: Problem) -> Tensor:
    if isinstance(policy, Policy):
        actions = policy.act(states, allowed=None if policy.mask else getattr(system, "allowed", None))
    else:
        require_function("policy", policy)
        own = states.to(type_of_the_states(policy, states), copy=True)
        actions = as_floats("the policy's actions", actions_from(policy, own), states.device)
    shape = (len(states), *problem.actions.shape[1:])
    if actions.numel() != np.prod(shape):
        raise ValueError(
            f"the policy gave actions of shape {list(actions.shape)}; the system takes {list(shape)}"
        )
    return actions.reshape(shape).to(torch.float64 if problem.interval else problem.actions.dtype)


def _model_of(problem: Problem, mesh: Mesh, actions: Tensor) -> tuple[Model, float]:
    """With how long its step lasts."""
    if not problem.step.is_given:
        model = model_for_the_long_run(problem, mesh, actions)
        return model, model.time_step.dt
    Survey(problem, mesh.device).require_a_plain_step(problem.actions, lasts_one=True)
    return StepModel(problem), 1.0


def _first_shares(mesh: Mesh, starts: Any) -> Tensor:
    corners, weights = (
        each.flatten().cpu() for each in mesh.corners(starts_within(mesh.domain, starts, mesh.device))
    )
    return corners.bincount(weights, mesh.size).to(mesh.device)


def _require_no_end(chain: MarkovChain, states: Tensor, initial: Tensor) -> None:
    origins = initial.nonzero()[:, 0].cpu().numpy()
    if not len(origins):
        raise ValueError("the policy cannot do its task from any start, so it has no long run")
    reached = chain.reached_from(origins)
    for node in np.flatnonzero(reached & (chain.chances_to_end > 0))[:1]:
        raise ValueError(
            f"there is no long run, since a trajectory can end at {states[node].tolist()}, or take an action that is "
            "ruled out; let it start again there, or give starts= that never lead there"
        )


def _require_one_class(chain: MarkovChain, states: Tensor) -> None:
    classes, firsts = np.unique(chain.closed_classes(), return_index=True)
    if len(firsts := firsts[classes >= 0]) > 1:
        raise ValueError(
            f"the long run depends on the start: there are {len(firsts)} closed classes, such as those of "
            f"{states[firsts[0]].tolist()} and {states[firsts[1]].tolist()}; give starts="
        )


def _require_mixing(chain: MarkovChain, states: Tensor, shares: Tensor) -> None:
    node = chain.start_that_is_not_forgotten(shares)
    if node is not None:
        raise ValueError(
            f"the long run depends on the start: a trajectory from {states[node].tolist()} takes over a billion steps "
            "to mix with the others; keep the box to one of the parts that it stays in"
        )
