"""The backward sweeps of a safety problem, over a horizon or until they settle."""

import math
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from torchrl_fe.bellman.table import Table
from torchrl_fe.bellman.worst_case import safety_q_values
from torchrl_fe.geometry.kuhn import KuhnMesh
from torchrl_fe.laws.safety import ABSENT
from torchrl_fe.models.safety import SafetyModel
from torchrl_fe.support.archives import Archive
from torchrl_fe.support.errors import NotConverged
from torchrl_fe.support.monitoring import monitored

_SETTLED = 0.1  # these four are in changes of the clearance over a cell
_PLATEAU = 1.5
_STILL = 1e-7
_NEAR = 2.0
_OF_THE_PEAK = 0.7
_GROWTH = 1.6  # of the change, from one doubling to the next


@dataclass(frozen=True)
class Sweeps:
    """They carry the best Q, and not V. The rows read both functions exactly, and V would only add their kinks."""

    model: SafetyModel
    mesh: KuhnMesh

    def over_time(self, steps: int) -> tuple[Tensor, Table]:
        """The layers of a law, and the rows of the first step."""
        dt = self.model.time_step.dt
        own = self._own(steps * dt)
        table = self._table((steps - 1) * dt)
        layers = own.new_empty(steps + 1, len(own), len(self.model.actions) + 2)
        layers[..., -2:] = own
        layers[0, :, :-2] = self._final(own)[:, None]
        with monitored("Backward induction", partial(self._signature, table, own, steps)) as (
            resumed,
            callback,
        ):
            known = 1 if resumed is None else len(resumed.tensors["layers"])
            if resumed is not None:
                layers[:known] = resumed.tensors["layers"]
            values = layers[known - 1, :, :-2].amax(1)
            for layer in range(known, steps + 1):
                if self.model.problem.is_timed:
                    table = self._table((steps - layer) * dt)
                    layers[layer, :, -2:] = self._own((steps - layer) * dt)
                q = table.gathered(safety_q_values(table.rows, self.mesh, values))
                layers[layer, :, :-2] = q
                values = q.amax(1)
                callback(layer / steps, partial(Archive, "safety", {"layers": layers[: layer + 1]}, {}))
        return layers, table

    def for_ever(self, unit: float, max_sweeps: int) -> tuple[Tensor, Table, int]:
        """The horizon doubles until the values near zero stop moving. A discount would call too much safe."""
        own = self._own(0.0)
        table = self._table(0.0)
        values = self._final(own)
        # Longer can only be harder to stay clear, and easier to arrive.
        ratchet = torch.minimum if not self.model.problem.target.is_given else torch.maximum
        # What runs away would fall without end, and the cliff beside it would eat into the set.
        floor = 2 * min(float(values.min()), 0) - max(float(values.max()), unit)
        # With all the time in the world, no action would be better for reaching a target than waiting.
        haste = 0.0 if not self.model.problem.target.is_given else _SETTLED * unit / max(self.mesh.resolution)
        # Near the peak of the target's function, errors of interpolation would drown that.
        ceiling = (
            math.inf
            if not self.model.problem.target.is_given
            else min(_PLATEAU * unit, _OF_THE_PEAK * abs(float(values.max())))
        )
        across = math.ceil(math.sqrt(max(self.mesh.resolution)))
        with monitored("Solving for the safe set", partial(self._signature, table, own, 0)) as (
            resumed,
            callback,
        ):
            sweeps = 0 if resumed is None else resumed.contents["sweeps"]
            earlier = 1.0 if resumed is None else resumed.contents["change"]
            values = values if resumed is None else resumed.tensors["values"].to(values.device)
            while sweeps < max_sweeps:
                before = values
                for _ in range(min(max(sweeps, across), max_sweeps - sweeps)):
                    q = table.gathered(safety_q_values(table.rows, self.mesh, values))
                    q.clamp_(floor, ceiling).sub_(haste)
                    values = ratchet(values, q.amax(1)) if sweeps else q.amax(1)
                    sweeps += 1
                is_near = (before.minimum(values) < _NEAR * unit) & (before.maximum(values) > -_NEAR * unit)
                change = float(((before - values).abs() * is_near).max()) / unit
                # A slow drift moves little at first, but twice as much each time.
                is_dying_out = max(change, earlier) < _SETTLED and change < _GROWTH * earlier
                earlier = change if sweeps > across else 1.0
                if sweeps > across and (change < _STILL or is_dying_out):
                    q += (values - q.amax(1))[:, None]
                    if haste:  # where the corners of a cell disagree on the way, waiting must still lose
                        q -= _SETTLED / 2 * unit * (q < q.amax(1, keepdim=True))
                    return torch.cat([q, own], 1)[None], table, sweeps
                callback(
                    0.0, partial(Archive, "safety", {"values": values}, {"sweeps": sweeps, "change": earlier})
                )
        raise NotConverged(
            f"after {sweeps} sweeps the edge of the set still moves, as it does if part of the system is slow; "
            "give a horizon, or raise max_sweeps"
        )

    def _table(self, t: float) -> Table:
        return Table.build([self.model], self.mesh, self.mesh, self.mesh.backend, t=t)

    def _own(self, t: float) -> Tensor:
        return self.model.functions.own(self.mesh.states(), t).clamp_(-ABSENT, ABSENT)

    def _final(self, own: Tensor) -> Tensor:
        return own[:, 0] if not self.model.problem.target.is_given else own.amin(1)

    def _signature(self, table: Table, own: Tensor, steps: int) -> Tensor:
        signature = table.operator().signature()
        for step in range(steps * self.model.problem.is_timed):
            t = step * self.model.time_step.dt
            signature = signature + (1 + step) * (
                self._table(t).operator().signature() + self._final(self._own(t))[:, None]
            )
        return torch.column_stack([signature, own.clamp(-1e9, 1e9), self._final(own) + steps])
