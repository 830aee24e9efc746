"""The policy that Voronoi RL learns from a log."""

import dataclasses
from typing import Any, Self

import torch
from torch import Tensor

from torchrl_fe.checks import as_count, as_states
from torchrl_fe.geometry.sites import Sites
from torchrl_fe.inputs.constraints import Allowed
from torchrl_fe.kernels import resolve_backend
from torchrl_fe.kernels.averaging import Averaging
from torchrl_fe.kernels.metric import Metric
from torchrl_fe.kernels.reference import q_values
from torchrl_fe.policies.base import Policy, Time
from torchrl_fe.policies.explanation import Explanation, remoteness
from torchrl_fe.policies.trajectories import Recorder, Trajectories

_SITE = "site_"
_MEDIAN_SAMPLE = 4096


class VoronoiPolicy(Policy):
    """`act` is the closed loop of Fonteneau and Ernst (2010, section 3.2), and `plan` the open loop (3.1)."""

    kind = "voronoi"

    @classmethod
    def from_sites(
        cls,
        sites: Sites,
        values: Tensor,
        cells: Tensor | None,
        actions: Tensor,
        report: dict[str, Any],
        **settings: Any,
    ) -> Self:
        """`cells` is the matrix V of Algorithm 1, given where it alone can carry a plan from step to step."""
        middle = sites.states[:: len(sites.states) // _MEDIAN_SAMPLE + 1].median(0).values
        low, high = torch.stack([torch.stack(axis.aminmax()) for axis in sites.states.T], 1)
        tensors = {"actions": actions, "bounds": torch.stack([low, middle, high]).double(), "values": values}
        tensors |= {_SITE + name: tensor for name, tensor in sites.tensors().items()}
        if cells is not None:
            tensors["cells"] = cells
        settings |= {"metric": dataclasses.asdict(sites.metric), "averaging": sites.averaging._asdict()}
        settings["arriving"] = sites.arriving and sites.arriving._asdict()
        policy = cls(tensors, settings, report)
        policy.backend, policy._derived["sites"] = sites.backend, sites
        return policy

    @property
    def sites(self) -> Sites:
        sites = self._derived.get("sites")
        if sites is None or sites.backend != self.backend:
            stored = self.named_buffers()
            metric = self.settings["metric"]
            sites = self._derived["sites"] = Sites(
                **{name.removeprefix(_SITE): tensor for name, tensor in stored if name.startswith(_SITE)},
                metric=Metric(tuple(metric["weights"]), tuple(metric["periods"]), metric["norm"]),
                averaging=Averaging(**self.settings["averaging"]),
                arriving=self.settings["arriving"] and Averaging(**self.settings["arriving"]),
                backend=self.backend,
            )
        return sites

    @property
    def steps(self) -> int:
        return len(self.values)

    def nearest_rows(self, x: Any) -> Tensor:
        """`[..., m]`: for each action, the row of the log whose Voronoi cell holds (x, action)."""
        states, batch = as_states("x", x, self.dimension, self.device)
        found = self.sites.index.search(states, 1)[0]
        return self.sites.log_rows[found].long().reshape(*batch, len(self.actions))

    def remoteness(self, x: Any) -> Tensor:
        """How far each state is from the logged ones, as a multiple of what counts as outside the data."""
        states, batch = as_states("x", x, self.dimension, self.device)
        return remoteness(self.sites, self.bounds, states).reshape(batch)

    def explain(self, x: Any, t: Any = 0, *, allowed: Allowed | None = None) -> Explanation:
        """The decision at each state, with the logged rows that predict what each action would do there."""
        states, batch = as_states("x", x, self.dimension, self.device)
        sites, (found, separations) = self.sites, self.sites.search(states)
        rows = sites.log_rows[found].long().where(found >= 0, -1)
        fields = rows, sites.metric.distance(separations), sites.weigh(found, separations, sites.averaging)[0]
        evidence = [field.reshape(batch + field.shape[1:]) for field in fields] + [self.remoteness(x) > 1]
        return Explanation(self.act(x, t, allowed=allowed), self.q_values(x, t, allowed=allowed), *evidence)

    def plan(self, x0: Any, steps: int | None = None, *, allowed: Allowed | None = None) -> Trajectories:
        """The best actions in the model, from each initial state (equations 24-26).

        Each step takes the action that `act` would, then follows the single nearest logged transition of
        that action. `steps` defaults to the horizon. Returns are discounted by the policy's gamma; they are
        the model's estimate, which flatters it.
        """
        if (bound := self.obeying(allowed)) is not self:
            return bound.plan(x0, steps)
        states, batch = as_states("x0", x0, self.dimension, self.device)
        if steps is None and self.horizon is None:
            raise ValueError("this policy has no horizon, so plan needs steps=")
        steps = self.steps if steps is None else as_count("steps", steps)
        if self.horizon is not None and steps > self.steps:
            raise ValueError(f"steps = {steps} goes past the horizon, which is {self.steps} steps")
        sites, cells = self.sites, None if self._allowed else getattr(self, "cells", None)
        recorder, site = Recorder(states, self.actions, steps), None
        for step in range(steps):
            t = step * (self.horizon or 0) / self.steps
            if cells is None or site is None:
                choices = [self._choose(*part) for part in self._parts(recorder.current, t)]
                q, options = (torch.cat(field) for field in zip(*choices, strict=True))
            else:
                options = cells[sites.successors[site]]
                following = sites.discounts[options] * self.values[self._layer(t)][sites.successors[options]]
                q = sites.rewards[options] + following
            column = self._best(recorder.current, q, recorder.running)
            site = options.gather(1, column[:, None])[:, 0]
            arrivals = sites.follow(recorder.current, column, site)
            rewards, discounts = sites.rewards[site], sites.discounts[site]
            recorder.add(self.actions[column], arrivals, rewards, rewards, discounts, discounts == 0)
        return recorder.finish(batch)

    def _layer(self, t: Time) -> int | Tensor:
        """How many steps are left after one taken at `t`."""
        if self.horizon is None:
            return 0
        done = t * (self.steps / self.horizon) + 0.5  # the nearest step, since clocks jitter
        last = self.steps - 1
        return last - (done.long().clamp(max=last) if isinstance(done, Tensor) else min(int(done), last))

    def _choose(self, states: Tensor, t: Time) -> tuple[Tensor, Tensor]:
        """Q, and the nearest site of each action."""
        found, separations = self.sites.search(states)
        return self._read(states, found, separations, t), found[..., 0]

    def _q_values(self, states: Tensor, t: Time) -> Tensor:
        sites, layer = self.sites, self._layer(t)
        plain_query = self._allowed is None and isinstance(layer, int)
        if (
            plain_query
            and sites.moves is not None
            and resolve_backend(sites.backend, states.device) == "numba"
        ):
            if "quick" not in self._derived:
                from torchrl_fe.policies.quick import QuickValues  # it loads numba

                self._derived["quick"] = QuickValues(sites, self.values)
            return self._derived["quick"](states, layer)
        return self._read(states, *sites.search(states), t)

    def _read(self, states: Tensor, found: Tensor, separations: Tensor, t: Time) -> Tensor:
        rows = self.sites.rows(states, found, separations, self._permitted(states))
        values, layer = self.values, self._layer(t)
        if isinstance(layer, int):
            return q_values(rows, values[layer])
        return q_values(
            rows._replace(nodes=rows.nodes + layer[:, None, None] * values.shape[1]), values.view(-1)
        )
