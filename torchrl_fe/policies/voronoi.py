"""The policy that Voronoi RL learns from a log."""

import dataclasses
from typing import Any, Self

import torch
from torch import Tensor

from torchrl_fe.geometry.neighbours import NeighbourAverage, Neighbours
from torchrl_fe.kernels.averaging import Averaging, Trend
from torchrl_fe.kernels.metric import Metric
from torchrl_fe.laws.base import Time
from torchrl_fe.laws.between_levels import BetweenLevels
from torchrl_fe.laws.coverage import NearTheLog
from torchrl_fe.laws.voronoi import VoronoiLaw
from torchrl_fe.models.constraints import Allowed
from torchrl_fe.models.predictors import Displacement, Jumping, Predictor, SiteSteps
from torchrl_fe.policies.base import Policy
from torchrl_fe.policies.explanation import Explanation
from torchrl_fe.policies.trajectories import PlanRecorder, Trajectories
from torchrl_fe.support.devices import ignoring_the_default_device
from torchrl_fe.support.options import as_count

_MEDIAN_SAMPLE = 4096
# The name in a file of each field of `SiteSteps`.
_STEP_NAMES = {
    "log_rows": "site_log_rows",
    "rewards": "site_rewards",
    "discounts": "site_discounts",
    "next_states": "site_next_states",
    "successors": "site_successors",
}


def bounds_of(states: Tensor) -> Tensor:
    """`[3, d]`: the lowest, the median and the highest."""
    middle = states[:: len(states) // _MEDIAN_SAMPLE + 1].sort(0).values
    middle = middle[(len(middle) - 1) // 2]  # CUDA has no deterministic median
    low, high = torch.stack([torch.stack(axis.aminmax()) for axis in states.T], 1)
    return torch.stack([low, middle, high]).double()


class VoronoiPolicy(Policy):
    """`act` is the closed loop of Fonteneau and Ernst (2010, section 3.2), and `plan` the open loop (3.1)."""

    kind = "voronoi"

    @classmethod
    def from_law(
        cls,
        law: VoronoiLaw,
        actions: Tensor,
        settings: dict[str, Any],
        report: dict[str, Any],
        cells: Tensor | None = None,
    ) -> Self:
        """`cells` is the matrix V of Algorithm 1, given where it alone can carry a plan from step to step."""
        predictor = law.predictor
        sites = predictor.sites
        # The keys are the names in a file.
        tensors = {
            "actions": actions,
            "bounds": bounds_of(sites.points),
            "values": law.node_values,
            "site_states": sites.points,
            "site_columns": sites.neighbours.groups,
            **{name: getattr(predictor.steps, field) for field, name in _STEP_NAMES.items()},
        }
        settings = {
            **settings,
            "metric": dataclasses.asdict(sites.metric),
            "averaging": sites.averaging._asdict(),
            "arriving": None,
        }
        if isinstance(predictor, Displacement):
            tensors["site_moves"] = predictor.moves
            tensors["site_trend_frame"] = predictor.trend.frame
            tensors["site_trend_coefficients"] = predictor.trend.coefficients
            tensors["site_node_states"] = predictor.nodes.points
            settings["arriving"] = predictor.nodes.averaging._asdict()
        if law.between is not None:
            settings["between_levels"] = True
        if cells is not None:
            tensors["cells"] = cells
        policy = cls(tensors, settings, report)
        policy.backend = sites.neighbours.backend
        policy._remember(law)
        return policy

    def _derive(self) -> VoronoiLaw:
        stored = self.get_buffer
        saved_metric = self.settings["metric"]
        metric = Metric(tuple(saved_metric["weights"]), tuple(saved_metric["periods"]), saved_metric["norm"])

        def average(points: str, groups: Tensor | None, averaging: str) -> NeighbourAverage:
            neighbours = Neighbours(stored(points), groups, metric, self.backend)
            return NeighbourAverage(neighbours, Averaging(**self.settings[averaging]))

        sites = average("site_states", stored("site_columns"), "averaging")
        steps = SiteSteps(**{field: stored(name) for field, name in _STEP_NAMES.items()})
        predictor: Predictor = Jumping(sites=sites, steps=steps)
        if self.settings["arriving"] is not None:
            predictor = Displacement(
                sites=sites,
                steps=steps,
                moves=stored("site_moves"),
                trend=Trend(stored("site_trend_frame"), stored("site_trend_coefficients")),
                nodes=average("site_node_states", None, "arriving"),
            )
        between = BetweenLevels.of(self.actions) if "between_levels" in self.settings else None
        return VoronoiLaw(predictor, self.values, self.horizon, between=between)

    @property
    def is_continuous(self) -> bool:
        return "between_levels" in self.settings and self._allowed is None

    @property
    def action_limits(self) -> Tensor | None:
        if "between_levels" not in self.settings:
            return None
        return torch.stack(self.actions.reshape(len(self.actions), -1).double().aminmax(dim=0))

    def _decide(self, states: Tensor, t: Time, running: Tensor | None = None) -> Tensor:
        if not self.is_continuous:
            return super()._decide(states, t, running)
        law = self._derived()
        q = law.q_values(states, t)
        assert law.between is not None
        return law.between.actions(q, law.choose(states, q))

    @property
    def predictor(self) -> Predictor:
        """Its model of the log."""
        return self._derived().predictor

    @property
    def steps(self) -> int:
        return len(self.values)

    @ignoring_the_default_device
    def nearest_rows(self, x: Any) -> Tensor:
        """`[..., m]`: for each action, the row of the log whose Voronoi cell holds (x, action)."""
        states, batch = self._as_states("x", x)
        found = self.predictor.sites.neighbours.search(self.predictor.known_part(states), 1)[0]
        return self.predictor.steps.log_rows[found].long().reshape(*batch, len(self.actions))

    @ignoring_the_default_device
    def remoteness(self, x: Any) -> Tensor:
        """How far each state is from the logged ones, as a multiple of what counts as outside the data."""
        states, batch = self._as_states("x", x)
        return self._coverage.remoteness(states).reshape(batch)  # type: ignore[attr-defined]

    def _derive_coverage(self) -> NearTheLog:
        sites = self.predictor.sites.neighbours
        if count := self.settings.get("logged_sites"):  # the others fill the gaps among the ids of a table
            groups = self.get_buffer("site_columns")[:count]
            sites = dataclasses.replace(sites, points=sites.points[:count], groups=groups)
        searched = self.predictor.sites.averaging.neighbours
        return NearTheLog(
            sites, self.predictor.known_part(self.bounds), "site_copies" in self.settings, searched
        )

    @ignoring_the_default_device
    def explain(self, x: Any, t: Any = 0, *, allowed: Allowed | None = None) -> Explanation:
        """The decision at each state, with the logged rows that predict what each action would do there."""
        states, batch = self._as_states("x", x)
        sites = self.predictor.sites
        found, separations = sites.search(self.predictor.known_part(states))
        rows = self.predictor.steps.log_rows[found].long().where(found >= 0, -1)
        evidence = (rows, sites.metric.distance(separations), sites.weigh(found, separations)[0])
        return Explanation(
            self.act(x, t, allowed=allowed),
            self.q_values(x, t, allowed=allowed),
            *(field.reshape(batch + field.shape[1:]) for field in evidence),
            outside=~self.covers(x),  # type: ignore[misc]
        )

    @ignoring_the_default_device
    def plan(self, x0: Any, steps: int | None = None, *, allowed: Allowed | None = None) -> Trajectories:
        """The best actions in the model, from each initial state (equations 24-26).

        Each step takes the action that `act` would, then follows the single nearest logged transition of
        that action. `steps` defaults to the horizon. Returns are discounted by the policy's gamma; they are
        the model's estimate, which flatters it.
        """
        if (bound := self.obeying(allowed)) is not self:
            return bound.plan(x0, steps)
        states, batch = self._as_states("x0", x0)
        if steps is None and self.horizon is None:
            raise ValueError("this policy has no horizon, so plan needs steps=")
        steps = self.steps if steps is None else as_count("steps", steps)
        if self.horizon is not None and steps > self.steps:
            raise ValueError(f"steps = {steps} goes past the horizon, which is {self.steps} steps")
        predictor = self.predictor
        by_cells = "cells" in self._buffers and self.law is self.free_law
        recorder = PlanRecorder(states, self.actions, steps)
        site = None
        for step in range(steps):
            t = step * (self.horizon or 0) / self.steps
            if site is not None and by_cells:
                q, options = self._options_after(site, t)
            else:
                parts = [self._options_at(*part) for part in self._parts(recorder.current, t)]
                q, options = (torch.cat(field) for field in zip(*parts, strict=True))
            column = self.law.choose(recorder.current, q, recorder.running)
            site = options.gather(1, column[:, None])[:, 0]
            arrivals = predictor.follow(predictor.known_part(recorder.current), column, site)
            rewards = predictor.steps.rewards[site]
            discounts = predictor.steps.discounts[site]
            actions = self.decide(recorder.current, t) if self.is_continuous else self.actions[column]
            if self.memory is not None and arrivals.shape[1] < self.dimension:
                arrivals = self.memory.next_states(recorder.current, actions.to(arrivals.dtype), arrivals).to(
                    arrivals.dtype
                )
            recorder.add(actions, arrivals, rewards, discounts)
        return recorder.finish(batch)

    def _options_at(self, states: Tensor, t: Time) -> tuple[Tensor, Tensor]:
        """Q, and the nearest site of each action."""
        law = self.law
        found, separations = self.predictor.sites.search(self.predictor.known_part(states))
        if isinstance(law, VoronoiLaw):
            return law.q_values_from(states, found, separations, t), found[..., 0]
        return law.q_values(states, t), found[..., 0]

    def _options_after(self, site: Tensor, t: Time) -> tuple[Tensor, Tensor]:
        """The same at the next state of a site, with no search."""
        law = self._derived()
        steps = law.predictor.steps
        options = self.get_buffer("cells")[steps.successors[site]]
        following = self.values[law.layer(t)][steps.successors[options]]
        return steps.rewards[options] + steps.discounts[options] * following, options
