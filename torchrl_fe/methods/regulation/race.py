"""Where the linear law takes over from a mesh. Both are run from the vertices, and their union from other states."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from functools import cached_property
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchrl_fe.geometry.kuhn import KuhnMesh
from torchrl_fe.laws.linear import Handover, HandoverFindings
from torchrl_fe.laws.mesh import MeshLaw
from torchrl_fe.methods.regulation.regulator import Regulator
from torchrl_fe.methods.regulation.runs import RegulatorRunner, RegulatorRuns
from torchrl_fe.policies.mesh import MeshPolicy
from torchrl_fe.simulation.closed_loop import Feedback
from torchrl_fe.simulation.limits import TOUCHING

_CLEARLY = 2e-3  # of the cost: a smaller gain over the linear law is not worth a change of law
_BEATEN = 0.1  # of the cost
_AT_THE_CENTRE = 1e-2  # of the level, where the factor is 1
_HANDICAPS = (0.02, 0.06, 0.2, 0.6, 1.0)  # on the mesh's advantage
_LOCAL_HANDICAPS = (0.06, 0.6)
_TRIED_STARTS = 512
_WHOLE_LOSS = 0.05  # beyond which a loss weighs only as a gain does
_WEIGHT_OF_A_LOSS = 20  # beside a gain, since the linear law is what the user would have had
# Commands that were made for the solver's step may stall if they are taken sooner.
_PERIODS_IN_A_STEP = 4
_MOST_SHORTER = 8  # times the regulator's period


def with_a_handover(policy: MeshPolicy, regulator: Regulator, starts: Tensor | None) -> MeshPolicy:
    """The policy, with the linear law wherever that earns more. It must be no worse from the user's `starts`."""
    law = policy.mesh_law
    level = _unbeaten_level(law, regulator)
    work = law.work + regulator.work_of_a_step * float(regulator.runs_from(law.mesh).steps.sum())  # type: ignore[arg-type]
    if not level:
        return policy.after_work(work)
    race = _Race(law, regulator, level)
    race.from_the_vertices()
    race.handicap_the_mesh(starts)
    work += regulator.work_of_a_step * race.steps
    return policy.with_law(race.result()).after_work(work)


def _unbeaten_level(law: MeshLaw, regulator: Regulator) -> float:
    """Within which the mesh knows of nothing better, such as a prize that the linear law's paths never meet."""
    states = law.mesh.states()
    levels = regulator.linear.levels(states)
    gains = law.vertex_values[0] - regulator.linear.values(states)
    is_beaten = law.keeps_clear(states, 0.0) & (gains > _BEATEN * (levels + _AT_THE_CENTRE * regulator.level))
    level = float(levels.where(is_beaten, math.inf).min()) / 2
    return min(level, regulator.level) if level > _AT_THE_CENTRE**2 * regulator.level else 0.0


class _Trial(NamedTuple):
    """Starts between the vertices, with what the linear law does from them."""

    starts: Tensor
    weights: Tensor
    by_the_law: Tensor
    counts: Tensor  # whether it does the task


class _Race:
    """Its findings are written in place, so that one trace of the joint law serves every run."""

    def __init__(self, law: MeshLaw, regulator: Regulator, level: float) -> None:
        assert isinstance(law.mesh, KuhnMesh)
        assert law.steering is not None
        self._mesh = law.mesh
        self._alone = law
        self._regulator = regulator
        self._values = law.steering.values[0]
        self._level = level
        table = self._values.new_tensor([-1, -1, 1]).repeat(1, law.mesh.size, 1)
        self._findings = HandoverFindings(*table[0].T)
        self._joint = dataclasses.replace(
            law, handover=Handover(regulator.linear, self._level, regulator.period, regulator.patience, table)
        )
        self.steps = 0.0

    @cached_property
    def _feedback(self) -> Feedback:
        return self._regulator.feedback(lambda x: self._joint.commands(x, 0.0))

    @cached_property
    def _joint_runner(self) -> RegulatorRunner:
        return RegulatorRunner(self._regulator.course, self._feedback)

    def _earned(self, runs: RegulatorRuns) -> Tensor:
        """What has not arrived is credited with the mesh's value."""
        self.steps += float(runs.steps.sum())
        return runs.returns + runs.decays * self._alone.finite_values(runs.states, 0.0)

    def from_the_vertices(self) -> None:
        """The mesh's commands are run only from beside those where the linear law arrives."""
        linear = self._regulator.linear
        states = self._mesh.states()
        levels = linear.levels(states)
        own = self._regulator.runs_from(self._mesh)
        by_the_law, by_the_mesh = self._earned(own), self._values
        self.steps = 0.0  # those are counted with the solve
        keeps = own.room >= TOUCHING
        advantage = torch.where(own.arrives, _CLEARLY, -1.0).to(levels)
        rivals = (self._mesh.greatest_nearby(own.arrives, 1) & (levels > self._level)).nonzero()[:, 0]
        if len(rivals):
            other = self._joint_runner.runs(states[rivals], self._level)
            self.steps += float(other.steps.sum())  # twice in all, for reading the mesh
            by_the_mesh = by_the_mesh.index_put((rivals,), self._earned(other))
            other_keeps = other.room >= TOUCHING
            costs = (linear.tangent(states) - by_the_law.maximum(by_the_mesh)).abs()
            gains = ((by_the_law - by_the_mesh) / costs + _CLEARLY).nan_to_num(0).clamp(-1, 1)[rivals]
            by_default = torch.where(keeps[rivals], 1.0, -1.0).where(other_keeps | keeps[rivals], _CLEARLY)
            advantage[rivals] = gains.where(keeps[rivals] & other_keeps, by_default)
        self._by_the_law, self._by_the_mesh = by_the_law, by_the_mesh
        self._arrives = own.arrives
        self._rivals = rivals
        self._findings.advantage.copy_(advantage)
        self._findings.room.copy_(self._regulator.room_on(self._mesh))

    def handicap_the_mesh(self, own_starts: Tensor | None) -> None:
        """Between the vertices it may lose what it won at them.

        So it must win by more along the runs that lose; and then everywhere, by as little as ends the losses of others.
        """
        advantage = self._findings.advantage
        if (advantage >= 0).all():
            return
        unbiased = advantage.clone()
        runner = RegulatorRunner(self._regulator.course_in_shorter_steps(self._shorter()), self._feedback)
        has_losses = self._handicap_the_losers(self._trial(own_starts, seed=5), runner)
        if has_losses:
            self._handicap_everywhere(self._trial(own_starts, seed=6), runner)
        if not torch.equal(advantage, unbiased):  # what the mesh earned was without these handovers
            rivals = self._rivals[advantage[self._rivals] < 0]
            runs = self._joint_runner.runs(self._mesh.states(rivals), self._level)
            self._by_the_mesh = self._by_the_mesh.index_put((rivals,), self._earned(runs))

    def _handicap_the_losers(self, trial: _Trial, runner: RegulatorRunner) -> bool:
        """Gives whether there were any."""
        advantage = self._findings.advantage
        unbiased = advantage.clone()

        def along_lost_runs(handicap: float, visited: Tensor) -> None:
            vertices = self._mesh.corners(visited)[0].flatten()
            advantage[vertices] = unbiased[vertices] + handicap

        return self._keep_the_best(trial, runner, _LOCAL_HANDICAPS, along_lost_runs)

    def _handicap_everywhere(self, trial: _Trial, runner: RegulatorRunner) -> None:
        advantage = self._findings.advantage
        before = advantage.clone()
        self._keep_the_best(trial, runner, _HANDICAPS, lambda handicap, _: advantage.copy_(before + handicap))

    def _keep_the_best(
        self,
        trial: _Trial,
        runner: RegulatorRunner,
        handicaps: Sequence[float],
        impose: Callable[[float, Tensor], Any],
    ) -> bool:
        """Of no handicap, and of each in turn until nothing is lost. Gives whether anything was, at first."""
        advantage = self._findings.advantage
        tried: list[tuple[float, Tensor]] = []
        for handicap in (*handicaps, None):
            visits: list[Tensor] = []
            earned = self._earned(runner.runs(trial.starts, self._level, visits))
            if not tried:
                to_beat = trial.by_the_law.where(trial.counts, earned)
            gains = self._gains(trial, earned, to_beat)
            losses = (-gains - _CLEARLY).clamp(0, _WHOLE_LOSS) * trial.counts
            tried.append((float(trial.weights @ (gains - _WEIGHT_OF_A_LOSS * losses)), advantage.clone()))
            if handicap is None or losses.max() <= _CLEARLY:
                break
            impose(handicap, torch.stack(visits)[:, losses > _CLEARLY].flatten(0, 1))
        advantage.copy_(max(tried, key=itemgetter(0))[1])
        return len(tried) > 1

    def _trial(self, own_starts: Tensor | None, seed: int) -> _Trial:
        starts, weights = _tried_starts(self._regulator, own_starts, seed)
        alone = self._regulator.runner.runs(starts, self._level)
        return _Trial(starts, weights, self._earned(alone), alone.arrives & (alone.room >= TOUCHING))

    def _gains(self, trial: _Trial, earned: Tensor, to_beat: Tensor) -> Tensor:
        costs = (self._regulator.linear.tangent(trial.starts) - to_beat).abs()
        return ((earned - to_beat) / costs).nan_to_num(0).clamp(-1, 1)

    def _shorter(self) -> int:
        dt = self._alone.dt
        if dt is None or self._regulator.is_discrete:
            return 1
        return min(math.ceil(_PERIODS_IN_A_STEP * self._regulator.period / dt), _MOST_SHORTER)

    def result(self) -> MeshLaw:
        """With the values that the runs have earned."""
        regulator, law = self._regulator, self._joint
        assert law.steering is not None
        states = self._mesh.states()
        values = self._by_the_law.where(self._arrives & (self._findings.advantage >= 0), self._by_the_mesh)
        values = values.where(values.isfinite(), self._values)
        levels = regulator.linear.levels(states)
        factors = (regulator.linear.tangent(states) - values) / levels
        self._findings.factor.copy_(factors.where(levels > _AT_THE_CENTRE * self._level, 1.0))
        period = law.control_period
        # The mesh's own may be too long for the linear law.
        if period is not None and not regulator.is_discrete:
            period /= max(1, math.floor(period / regulator.period))
        return dataclasses.replace(
            law, steering=law.steering._replace(values=values[None]), control_period=period
        )


def _tried_starts(regulator: Regulator, own: Tensor | None, seed: int) -> tuple[Tensor, Tensor]:
    """From the edge of the level out to the faces, and the user's own, which weigh as much as all the others."""
    linear = regulator.linear
    generator = torch.Generator().manual_seed(seed)
    drawn = linear.domain.sample(_TRIED_STARTS, generator).to(linear.centre.device)
    nearest = (regulator.level / linear.levels(drawn)).clamp(max=1).sqrt()
    powers = torch.rand(_TRIED_STARTS, generator=generator, dtype=torch.float64).to(drawn.device)
    shares = (nearest ** powers.square())[:, None]
    groups = [linear.domain.confined(linear.centre + shares * linear.offsets(drawn))]
    if own is not None:
        groups.append(linear.domain.confined(own[:: len(own) // _TRIED_STARTS + 1].to(drawn)))
    return torch.cat(groups), torch.cat([torch.full_like(each[:, 0], 1 / len(each)) for each in groups])
