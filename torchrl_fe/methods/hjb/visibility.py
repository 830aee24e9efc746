"""Refuses a mesh that misses a target, which would otherwise give a plausible value of zero."""

import torch
from torch import Tensor

from torchrl_fe.equations.integration import MIDPOINT, advance
from torchrl_fe.equations.problem import ControlProblem
from torchrl_fe.equations.rows import every_action
from torchrl_fe.equations.schemes import Scheme
from torchrl_fe.geometry.mesh import Mesh

_PROBES = 1 << 18


def require_visible_targets(
    problem: ControlProblem, mesh: Mesh, scheme: Scheme, seen: Tensor, pays: bool
) -> None:
    """`seen` is the range of prizes that the rows met in the terminal set; `pays`, whether any row earns."""
    if problem.is_terminal is None and pays:
        return
    probes = problem.domain.sample(_PROBES, torch.Generator().manual_seed(0)).to(mesh.device)
    fault = _missed_terminal_set(problem, probes, seen, pays) if problem.is_terminal else None
    if fault is None and not pays:
        starts, held = every_action(probes[: _PROBES // len(problem.actions)], problem.actions)
        arrival = advance(problem, starts, held, *scheme.holds[0], MIDPOINT, problem.gamma)
        earned = arrival.rewards + arrival.prizes
        if earned.max() > 0:
            fault = f"the target near {_place(arrival.states[earned.argmax()])}: no step from a vertex earns anything"
    if fault is not None:
        raise ValueError(
            f"the mesh cannot see {fault}; raise cells above {mesh.cells}, or make it a cell wide"
        )


def _missed_terminal_set(problem: ControlProblem, probes: Tensor, seen: Tensor, pays: bool) -> str | None:
    lowest, highest = seen.tolist()
    if lowest > highest:
        return "the target: is_terminal is false on every vertex and step"
    probes = probes[problem.in_terminal_set(probes)]
    prizes = problem.prizes(probes)
    # Half of all the rewards' range, so that an R that merely varies between vertices does not count.
    if len(probes) and (best := float(prizes.max())) - highest > (max(best, 0) - min(lowest, 0)) / 2:
        return f"the target near {_place(probes[prizes.argmax()])}, where is_terminal pays {best:g}"
    if not pays and problem.terminal_reward is not None:
        return "a target: every end in is_terminal that it finds pays 0"
    return None


def _place(state: Tensor) -> list[float]:
    return [float(f"{coordinate:.4g}") for coordinate in state.tolist()]
