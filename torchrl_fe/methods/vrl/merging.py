"""One site for each state-action pair that was logged more than once, worth the mean of its outcomes.

It is the values of the next states that are averaged. Their mean position may be no state at all.
"""

import dataclasses

import torch
from torch import Tensor

from torchrl_fe.bellman.operators import Mixtures
from torchrl_fe.methods.vrl.nodes import LogModel
from torchrl_fe.models.predictors import Jumping, SiteSteps


class Repeats:
    """Which rows of `logged`, a model with a site for each, belong together."""

    def __init__(self, logged: LogModel, first_rows: Tensor) -> None:
        self._logged = logged
        self._steps = logged.predictor.steps
        self._firsts, self._site_of_row, self._counts = first_rows.unique(
            return_inverse=True, return_counts=True
        )
        self._by_site = self._site_of_row.argsort(stable=True)
        self._carried = self._total(self._steps.discounts)
        # Each row's part in what follows its site.
        self._shares = self._steps.discounts / self._carried.where(self._carried > 0, 1)[self._site_of_row]
        self._going_on = (self._shares > 0).nonzero()[:, 0]

    def _total(self, column: Tensor) -> Tensor:
        return torch.segment_reduce(column[self._by_site], "sum", lengths=self._counts)

    def mean_of_going_on(self, moves: Tensor) -> Tensor:
        """For each site, the mean of `[rows, d]` over its rows that did not terminate."""
        return self._total(self._shares[:, None] * moves).to(moves.dtype)

    def merged(self) -> LogModel:
        """A site with several next states leads to a mixture of their nodes."""
        steps = self._steps
        firsts = self._firsts
        going_on = self._going_on
        followed = firsts.scatter_reduce(0, self._site_of_row[going_on], going_on, "amin", include_self=False)
        merged_steps = SiteSteps(
            log_rows=steps.log_rows[firsts],
            rewards=self._total(steps.rewards) / self._counts,
            discounts=self._carried / self._counts,
            next_states=steps.next_states[followed],
            successors=steps.successors[followed],
        )
        sites = self._logged.predictor.sites
        every_row = sites.neighbours
        assert every_row.groups is not None
        neighbours = dataclasses.replace(
            every_row, points=every_row.points[firsts], groups=every_row.groups[firsts]
        )
        mixtures = self._point_at_mixtures(merged_steps.successors)
        predictor = Jumping(sites=dataclasses.replace(sites, neighbours=neighbours), steps=merged_steps)
        return LogModel(predictor, self._logged.node_states, mixtures)

    def _point_at_mixtures(self, successors: Tensor) -> Mixtures | None:
        node_count = len(self._logged.node_states)
        keys, order = (self._site_of_row * node_count + self._steps.successors)[self._going_on].sort(
            stable=True
        )
        keys, copies = keys.unique_consecutive(return_counts=True)
        owners, outcomes = (keys // node_count).unique_consecutive(return_counts=True)
        mixed = outcomes > 1
        if not mixed.any():
            return None
        weights = torch.segment_reduce(self._shares[self._going_on][order], "sum", lengths=copies)
        entries = mixed.repeat_interleave(outcomes)
        offsets = torch.nn.functional.pad(outcomes[mixed].cumsum(0), (1, 0))
        successors[owners[mixed]] = node_count + torch.arange(len(offsets) - 1, device=keys.device).int()
        return Mixtures(offsets, (keys % node_count)[entries], weights[entries])
