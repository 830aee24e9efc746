"""Proven bounds on returns, for deterministic systems as in Assumption 4.1 of Fonteneau and Ernst (2010).

The return of N fixed actions is Lipschitz in the state, with L(N) = L_rho + gamma L_f L(N - 1). So a jump to a
logged state with N steps to go changes it by at most L(N) times the jump's length.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchrl_fe import kernels
from torchrl_fe.bellman.induction import BackwardInduction, Layer
from torchrl_fe.geometry.metrics import choose_metric
from torchrl_fe.geometry.neighbours import Neighbours
from torchrl_fe.kernels.metric import Metric
from torchrl_fe.kernels.rows import FlatRows
from torchrl_fe.problems.transitions import Transitions
from torchrl_fe.statement.actions import infer_actions
from torchrl_fe.support.checks import as_states
from torchrl_fe.support.devices import ignoring_the_default_device
from torchrl_fe.support.memory import require_memory
from torchrl_fe.support.options import as_count, as_number
from torchrl_fe.support.pages import on_huge_pages
from torchrl_fe.support.threads import yielding_the_cores

_COMPARED_AT_ONCE = 64  # rows, with all the others; their pairs then stay in the cache
_ALL_PAIRS_UP_TO = 4096  # rows of one action
_CHECKED_NEIGHBOURS = 16


@dataclass(frozen=True)
class Certificate:
    """Open-loop actions, and proven bounds on returns."""

    actions: Tensor  # [..., T] or [..., T, c]
    lower: Tensor  # the true return of those actions is at least this
    upper: Tensor  # no sequence of the log's actions earns more


@ignoring_the_default_device
@yielding_the_cores()
def certify(
    data: Transitions,
    x0: Any,
    *,
    horizon: int,
    lipschitz_dynamics: float,
    lipschitz_reward: float,
    gamma: float = 1.0,
    norm: float | str = 2,
    scale: Any = 1.0,
    periods: Any = None,
    neighbours: int = 8,
) -> Certificate:
    """The open-loop actions from each of `x0` with the best guarantee, and a bound on what any could earn.

    The constants must hold for every action, in the norm given, wherever the system can go. Constants that the
    log contradicts are refused, and so are terminations, across which no return is Lipschitz. A step may jump to
    any of its `neighbours` nearest transitions.
    """
    if data.terminated.any():
        row = int(data.terminated.nonzero()[0])
        raise ValueError(
            f"row {row} terminates, and no return is Lipschitz across an end; certify a task that does not end"
        )
    if data.durations is not None:
        raise ValueError(
            "certify counts steps of one length; if the log's are, pass data.replace(durations=None)"
        )
    starts, batch = as_states("x0", x0, data.dimension, data.device)
    horizon = as_count("horizon", horizon)
    gamma = as_number("gamma", gamma, high=1, ends="(]")
    growth = as_number("lipschitz_dynamics", lipschitz_dynamics, ends="[)")
    slopes = [as_number("lipschitz_reward", lipschitz_reward, ends="[)")]  # L(1), L(2), ...
    for _ in range(horizon - 1):
        slopes.append(slopes[0] + gamma * growth * slopes[-1])
    if slopes[-1] > 1e150:
        raise ValueError(
            f"errors may grow by {growth:g}^{horizon}, so nothing can be proven; shorten the horizon"
        )
    metric = choose_metric(data.states, scale, periods, norm)
    (actions, columns) = infer_actions(data.actions)
    k = min(as_count("neighbours", neighbours), int(columns.bincount().max()))
    needed = len(data) * (16 * horizon + 60 * len(actions) * k)
    require_memory(needed, data.device, f"certifying {horizon:,} steps", "shorten the horizon or the log")
    _refuse_contradictions(data, columns, metric, growth, slopes[0])

    index = Neighbours(data.states.double(), columns, metric)
    rewards = data.rewards.double()
    onward, jumps = (_Jumps.of(index, k, states, rewards, gamma) for states in (data.next_states, starts))

    def earlier(number: int, later: Layer) -> Layer:
        slope = slopes[number - 1]
        return {"lower": onward.best(-slope, later["lower"]), "upper": onward.most(slope, later["upper"])}

    at_the_end = dict.fromkeys(("lower", "upper"), torch.zeros_like(rewards))
    induction = BackwardInduction(horizon - 1, at_the_end, earlier, signature=None)
    induction.run()
    lower = induction.fields["lower"].unbind()
    most = jumps.most(slopes[-1], induction.fields["upper"][-1])
    taken = []
    guarantees = []
    for slope, values in zip(reversed(slopes), reversed(lower), strict=True):
        guarantee, choice = jumps.bounds(-slope, values).max(1)
        site = jumps.sites.gather(1, choice[:, None])[:, 0]
        taken.append(data.actions[site])
        guarantees.append(guarantee)
        jumps = onward.after(site)
    rounding = 8 * horizon * 2.0**-52 * (most - guarantees[0] + horizon * rewards.abs().max()).abs()
    fields = torch.stack(taken, 1), guarantees[0] - rounding, most + rounding
    return Certificate(*(field.reshape(batch + field.shape[1:]) for field in fields))


class _Jumps(NamedTuple):
    """From each of some states to the k nearest transitions of each action, `[B, m k]`."""

    sites: Tensor
    lengths: Tensor
    rewards: Tensor
    discounts: Tensor
    k: int

    @classmethod
    def of(cls, index: Neighbours, k: int, states: Tensor, rewards: Tensor, gamma: float) -> "_Jumps":
        found, separations = index.search(states.double(), k)
        real = found >= 0  # a rare action repeats its nearest
        sites = found.where(real, found[..., :1]).flatten(1)
        lengths = index.metric.distance(separations.where(real, separations[..., :1])).flatten(1)
        return cls(sites, lengths, rewards[sites], torch.full_like(lengths, gamma), k)

    def after(self, sites: Tensor) -> "_Jumps":
        """Of jumps from every logged next state, those from the next states of these sites."""
        chosen = (field.index_select(0, sites) for field in (self.sites, self.lengths, self.rewards))
        return _Jumps(*chosen, self.discounts[:1].repeat(len(sites), 1), self.k)  # type: ignore[call-arg, arg-type]

    def bounds(self, charge: float, values: Tensor) -> Tensor:
        """What follows each jump, plus `charge` for each unit of its length."""
        return _backed_up(self._rows(charge).one_choice_each(), values).view_as(self.sites)

    def best(self, charge: float, values: Tensor) -> Tensor:
        """The greatest of those."""
        return _backed_up(self._rows(charge), values)

    def most(self, charge: float, values: Tensor) -> Tensor:
        """For the best action, the least of its upper bounds."""
        rows = self._rows(charge)
        rows = FlatRows(
            rows.rewards.neg_().view(-1, self.k), *(each.view(-1, self.k, 1) for each in rows[1:3])
        )
        return -_backed_up(rows, -values).view(len(self.sites), -1).amin(1)

    def _rows(self, charge: float) -> FlatRows:
        rewards = torch.add(
            self.rewards, self.lengths, alpha=charge, out=on_huge_pages(torch.empty_like(self.rewards))
        )
        return FlatRows(rewards, self.sites[..., None], self.discounts[..., None])


def _backed_up(rows: FlatRows, values: Tensor) -> Tensor:
    out = on_huge_pages(values.new_empty(len(rows.rewards)))
    kernels.select("auto", values.device).backup(rows, values, out)
    return out


def _refuse_contradictions(
    data: Transitions, columns: Tensor, metric: Metric, growth: float, slope: float
) -> None:
    """Compare all pairs of rows with one action; in a large log, neighbours and the pairs of a sample."""
    x = metric.wrap(data.states.double())
    y = metric.wrap(data.next_states.double())
    rewards = data.rewards.double()
    weights = x.new_tensor(metric.weights)
    # What the log's own rounding can explain.
    blur = (
        4
        * torch.finfo(data.states.dtype).eps
        * ((data.states.abs() + data.next_states.abs()) * weights).sum(1)
    )
    reward_blur = 4 * torch.finfo(data.rewards.dtype).eps * rewards.abs()

    def compare(first: Tensor, second: Tensor) -> None:
        apart = metric.distance(metric.separation(x[first], x[second]))
        slack = blur[first] + blur[second]
        changes = {
            "lipschitz_dynamics": (growth, metric.distance(metric.separation(y[first], y[second])), slack),
            "lipschitz_reward": (
                slope,
                (rewards[first] - rewards[second]).abs(),
                reward_blur[first] + reward_blur[second],
            ),
        }
        for name, (constant, change, allowance) in changes.items():
            ratios = (change / apart).where(change > constant * (apart + slack) + allowance, 0)
            if ratios.max() > 0:
                worst = int(ratios.argmax())
                one, other = sorted(
                    int(rows.flatten()[worst]) for rows in torch.broadcast_tensors(first, second)
                )
                ratio = float(ratios.max())
                remedy = (
                    f"need at least {ratio:.6g}"
                    if ratio < math.inf
                    else "differ from one state, as if by noise"
                )
                raise ValueError(
                    f"{name} = {constant:g} contradicts the log: rows {one} and {other} {remedy}"
                )

    for column in range(int(columns.max()) + 1):
        rows = (columns == column).nonzero()[:, 0]
        sample = rows[:: (len(rows) - 1) // _ALL_PAIRS_UP_TO + 1]
        for part in sample.split(_COMPARED_AT_ONCE):
            compare(part[:, None], sample[None])
        if len(sample) < len(rows):
            index = Neighbours(x[rows], None, metric)
            for part in rows.split(1 << 16):
                compare(part[:, None], rows[index.search(x[part], _CHECKED_NEIGHBOURS)[0][:, 0]])
