"""Hard constraints, by a second function that is solved first (Elbert, Ebbesen and Guzzella 2013).

C is the least clearance that the best behaviour keeps from now on. V takes the best of the actions that keep C at 0
or more, and where there is none, the action that falls short by least. A penalty would instead be smeared into the
values of feasible states.
"""

import math
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchrl_fe.bellman.backups import RULED_OUT, clearances_of
from torchrl_fe.bellman.clearances import bends_of, flattened, room_to
from torchrl_fe.bellman.driver import Iteration
from torchrl_fe.bellman.judging import Following
from torchrl_fe.bellman.search import Effort
from torchrl_fe.bellman.table import Table
from torchrl_fe.geometry.curved import Curved
from torchrl_fe.methods.on_mesh.drift import harmless_loss
from torchrl_fe.methods.on_mesh.scheme import Scheme, Settled
from torchrl_fe.simulation.limits import FAR, TOUCHING
from torchrl_fe.support.archives import Archive
from torchrl_fe.support.errors import NotConverged

_FOR_THE_SAFEST = Effort(scans=False, precision=2e-3)
_EXTRA = 0.1  # cells, for each unit of caution beyond the first
_NEAR = 1.5  # cells
_MOST_ROUNDS = 2000
_LONG_SPELL = 1.25  # times the sweeps before it


class Viability(NamedTuple):
    """What the constraints leave of one step. It does not depend on V."""

    following: Curved  # C after the step
    lasting: Tensor  # [node]: C before it, but for the state's own clearance
    levels: Tensor  # [node, m]: the clearance of each, less its doubt
    doubts: Tensor  # [node]
    safest: Tensor | None  # [node, c], of an interval
    most: Tensor  # [node]: `lasting`, less its doubt
    least: Tensor  # [node]: what an action must keep, after its doubt
    is_dead: Tensor  # [node]: whether every action is ruled out

    @property
    def needed(self) -> Tensor:
        """`[node]`: what an action must keep, before its doubt."""
        return self.least + self.doubts


def curved(scheme: Scheme, clearance: Tensor) -> Curved:
    """C, as the rows read it."""
    mesh: Any = scheme.mesh
    return Curved(mesh, clearance if scheme.chain is None else scheme.chain.least(clearance))


def viability_of(
    scheme: Scheme, levels: Tensor, following: Curved, t: float = 0.0, searches: bool = True
) -> Viability:
    """From the clearance that each level keeps, and that a search of any interval finds."""
    mesh: Any = scheme.mesh
    lasting, columns = levels.max(1)
    safest = None if scheme.interval is None else scheme.levels[columns]
    if safest is not None and searches and (lasting < FAR).any():
        own = scheme.shard
        beyond_reach = torch.full_like(lasting[own], FAR + 1)
        after = Following(torch.zeros_like(lasting), following, t)
        found = scheme.searches[-1].best(
            scheme.states[own], [safest[own]], after, _FOR_THE_SAFEST, beyond_reach
        )
        safest = scheme.gathered(found.commands)
        lasting = scheme.gathered(found.clearance)
    # The same for every action, so that the safest stays the safest.
    doubts = doubt(scheme, torch.column_stack([levels, lasting])).amax(1)
    most = lasting - doubts
    is_dead = lasting == RULED_OUT
    lasting = flattened(mesh, lasting.where(~is_dead, FAR))
    # The deeper a failure counts, the further to the safe side a smeared cliff has its zero.
    deeper = (lasting * scheme.caution.factor).clamp(min=-FAR)
    lasting = lasting.where(lasting >= TOUCHING, lasting.minimum(deeper))
    if is_dead.any():
        room = room_to(mesh, is_dead)
        lasting = lasting.minimum(room)
        most = most.minimum(room)
    least = most.clamp(min(scheme.margin, TOUCHING), scheme.margin)
    return Viability(following, lasting, levels - doubts[:, None], doubts, safest, most, least, is_dead)


def viability_before(scheme: Scheme, table: Table, following: Curved, searches: bool = True) -> Viability:
    """By the rows of the scheme's table."""
    return viability_of(
        scheme, table.per_node(partial(clearances_of, following=following)), following, 0.0, searches
    )


def doubt(scheme: Scheme, clearances: Tensor) -> Tensor:
    """How far `[node, k]` may be overstated between the vertices, by how much it bends near its zero."""
    mesh: Any = scheme.mesh
    bends = bends_of(
        mesh, clearances, lambda least, most: (least > RULED_OUT) & (least < _NEAR) & (most > -_NEAR)
    )
    factor = scheme.caution.factor
    caution = factor[:, None] if isinstance(factor, Tensor) else factor
    return caution * (bends + TOUCHING).clamp_(min=0) + _EXTRA * (caution - 1)


def shipped_clearance(scheme: Scheme, viability: Viability, t: float = 0.0) -> Tensor:
    """`[node]`: negative where the task cannot be done."""
    if scheme.limits is None:
        return viability.most
    own = scheme.limits.at(scheme.states, t)
    return viability.most.minimum(own - doubt(scheme, own[:, None])[:, 0])


def widest_margin(viability: Viability) -> Tensor:
    """The most that is given away near an edge, in cells."""
    return viability.doubts.where((viability.levels.abs() < 1).any(1), 0).max()


def settled_clearance(scheme: Scheme, table: Table) -> Settled:
    """C with no horizon.

    A flow can switch between the levels of an interval, and so keep about what any action between them would. A search
    costs ten times as much, so for a flow it is made only if the levels leave nothing.
    """
    levels_may_do = scheme.interval is not None and scheme.substeps > 0 and scheme.interval.bounds is None
    for searches in (False, True) if levels_may_do else (True,):
        iteration = ViabilityIteration(scheme, table, searches)
        iteration.run()
        if _has_a_linear_law(scheme) or iteration.viability.most.max() >= TOUCHING:
            break
    return Settled(iteration.viability.following, iteration.sweeps, searches)


def _has_a_linear_law(scheme: Scheme) -> bool:
    return scheme.rests is not None and not scheme.rests.stays


class ViabilityIteration(Iteration):
    """C with no horizon. A round is as many steps as a quarter of the mesh."""

    description = "Finding the feasible set"
    viability: Viability

    def __init__(self, scheme: Scheme, table: Table, searches: bool) -> None:
        self._searches = searches
        self._scheme = scheme
        self._table = table
        self._lasting = torch.full_like(scheme.states[:, 0], FAR)
        self._least_total = math.inf
        self._keeps_falling = torch.ones_like(self._lasting, dtype=torch.bool)  # in each round of a spell
        self._sweeps_before_the_spell = 0
        self.sweeps = 0
        self._harmless_loss = harmless_loss(scheme.mesh, table)  # type: ignore[arg-type]

    def signature(self) -> Tensor:
        return torch.nn.functional.pad(
            self._scheme.signature(), (0, 1 + self._searches)
        )  # which is not that of V

    def state(self) -> Archive:
        return self._state

    def restore(self, saved: Archive) -> None:
        self._lasting = saved.tensors["lasting"].to(self._lasting.device)
        self._keeps_falling = saved.tensors["falling"].to(self._lasting.device)
        self._least_total, self._sweeps_before_the_spell, self.sweeps = saved.contents["progress"]

    def advance(self) -> float:
        scheme = self._scheme
        before = self._lasting
        progress = [self._least_total, self._sweeps_before_the_spell, self.sweeps]
        self._state = Archive(
            "clearances", {"lasting": before, "falling": self._keeps_falling}, {"progress": progress}
        )
        steps = max(scheme.mesh.cells) // 4 + 1
        for _ in range(steps):
            self.sweeps += 1
            self.viability = viability_before(
                scheme, self._table, curved(scheme, self._lasting), self._searches
            )
            self.is_done = torch.equal(self.viability.lasting, self._lasting)
            if self.is_done:
                return 1.0
            self._lasting = self.viability.lasting
        near, near_before = self._lasting.clamp(-1, 1), before.clamp(-1, 1)
        falls = near_before - near > steps * self._harmless_loss
        is_still = not falls.any()
        only_wavers = self._only_wavers(float(near.sum()), falls)
        # Where a linear law keeps the limits, an empty set is not worth watching any longer.
        is_of_no_use = _has_a_linear_law(scheme) and bool(self.viability.most.max() < TOUCHING)
        self.is_done = (is_still or only_wavers or is_of_no_use) and not scheme.is_finite
        if self.sweeps >= _MOST_ROUNDS * steps and not self.is_done:
            raise NotConverged(
                "the feasible set is still shrinking, so perhaps no state can last for ever; give a horizon"
            )
        return float(self.is_done)

    def _only_wavers(self, total: float, falls: Tensor) -> bool:
        """Whether a long spell has passed in which the set was never smaller than before, and nowhere drifted."""
        self._keeps_falling = self._keeps_falling & falls
        is_long = self.sweeps > _LONG_SPELL * self._sweeps_before_the_spell
        is_smallest = total < self._least_total
        if is_long and not is_smallest and not self._keeps_falling.any():
            return True
        if is_long or is_smallest:
            self._least_total = min(total, self._least_total)
            self._sweeps_before_the_spell = self.sweeps
            self._keeps_falling = torch.ones_like(falls)
        return False
