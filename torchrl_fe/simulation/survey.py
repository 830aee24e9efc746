"""The survey of a problem's functions: what a sample of bounded size shows of their scales, angles and changes."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from torchrl_fe.statement.inputs import Inputs, cycled
from torchrl_fe.statement.problem import Problem
from torchrl_fe.support.least_squares import ridge, size_of

MOST_ROWS = 1 << 16  # that a function gets at once, however many axes, actions and disturbances there are
_FEWEST_POINTS = 1 << 9  # along the lines of each axis
_STEADY_SHARE = 0.1  # of the flow that must move at the top speed, for that speed to count as constant
_STATES_FOR_ANGLES = 32
_STATES_FOR_AFFINITY = 512
_AFFINE = 1e-4  # of the change that the action makes, which covers float32
_STATES_FOR_CHANCE = 1024
_TURN = 0.2  # of an interval
_SAME = 0.01  # which allows 3.14 for pi
_STATES_OF_A_PLAIN_STEP = 64
_STATES_FOR_CHANGES = 32
_TIMES_FOR_CHANGES = 400


class Scales(NamedTuple):
    """The scales of a flow, with lengths in widths of the box."""

    speeds: Tensor  # [d]: the top speed along each axis
    steady: Tensor  # [d]: whether much of the flow has just that speed
    variation: float = 0.0  # how much those speeds typically change across the box
    smooth_cells: float = math.inf  # over how many cells the velocities and the reward rate are nearly linear
    diffusion: float = 0.0  # q times the top variance of the noise for each unit of time
    noise_sources: int = 1  # q
    noisy: Tensor = torch.tensor(False)  # [d]: the axes that noise acts on
    jump_rate: float = 0.0  # the highest, of all kinds together
    jump_kinds: int = 0


@dataclass(frozen=True)
class Survey:
    """Every sample is seeded, and the same on any device."""

    problem: Problem
    device: torch.device

    def states(self, count: int) -> Tensor:
        """Uniform in the box. A larger sample starts with the smaller."""
        return self.problem.domain.sample(count, torch.Generator().manual_seed(0)).to(self.device)

    def free_states(self, count: int) -> Tensor:
        """Those of them that are outside the terminal set."""
        states = self.states(count)
        return states[~self.problem.is_terminal(states)]

    def scales(
        self, cells: list[int], times: Sequence[float] = (0.0,), actions: Tensor | None = None
    ) -> Scales:
        """Along lines of a mesh, under the problem's actions or others, and wide enough for each of the times."""
        lines = self._lines(cells, self.problem.actions if actions is None else actions)
        each = [self._scales_along(lines, cells, t) for t in times]
        return each[0]._replace(
            speeds=torch.stack([scales.speeds for scales in each]).amax(0),
            variation=max(scales.variation for scales in each),
            smooth_cells=min(scales.smooth_cells for scales in each),
            diffusion=max(scales.diffusion for scales in each),
            jump_rate=max(scales.jump_rate for scales in each),
        )

    def time_to_cross_a_cell(self, cells: list[int]) -> float:
        """At top speed; where nothing flows, a tenth of the time to a jump, or else 1."""
        scales = self.scales(cells)
        return 1 / (float((scales.speeds * torch.tensor(cells)).max()) or 10 * scales.jump_rate or 1.0)

    def action_periods(self) -> Tensor:
        """`[c]`: the width of the interval for each number that is an angle, and otherwise 0."""
        interval = self.problem.interval
        assert interval is not None
        states = self.free_states(_STATES_FOR_ANGLES)
        drawn = interval.sample(len(states), torch.Generator().manual_seed(1)).to(self.device)
        periods = []
        for number, (low, high) in enumerate(interval.limits.T.tolist()):
            moves = []
            for share in (0, 1, _TURN, 1 - _TURN):
                drawn.view(len(states), len(interval.spacing))[:, number] = low + share * (high - low)
                moves.append(self.problem.dynamics(states, drawn).clone())
            # An even function has equal ends too, but it is no angle.
            wraps = (moves[0] - moves[1]).norm() < _SAME * (moves[2] - moves[3]).norm()
            periods.append((high - low) * bool(wraps))
        return states.new_tensor(periods)

    def is_affine_in_the_action(self) -> bool:
        """Whether the flow and the reward under the mean of two actions of the interval are the means of theirs."""
        interval = self.problem.interval
        assert interval is not None
        states = self.free_states(_STATES_FOR_AFFINITY)
        one, other = (
            interval.sample(2 * len(states), torch.Generator().manual_seed(1)).to(self.device).chunk(2)
        )
        first, middle, last = (
            self._answers(Inputs(states, each)) for each in (one, (one + other) / 2, other)
        )
        bends = (first + last - 2 * middle).abs()
        return bool(len(states) and (bends <= _AFFINE * (first - last).abs().amax(0)).all())

    def stillest_action(self) -> Tensor:
        """`[c]`: the one of the interval under which an affine flow is slowest over the box, in the mean square."""
        interval, domain = self.problem.interval, self.problem.domain
        assert interval is not None
        low, high = interval.limits.to(self.device)
        states = self.free_states(_STATES_FOR_AFFINITY)

        def speeds(action: Tensor) -> Tensor:
            actions = action.view(interval.low.shape).expand(len(states), *interval.low.shape).clone()
            return (self.problem.dynamics(states, actions) / (domain.high - domain.low).to(states)).flatten()

        at_the_low_end = speeds(low)
        effects = torch.stack([speeds(low + push) - at_the_low_end for push in (high - low).diag()], 1)
        sizes = size_of(effects)
        shares = ridge(effects / sizes, -at_the_low_end) / sizes
        return torch.lerp(low, high, shares.clamp(0, 1))

    def signals(self, read: Callable[[Inputs], Tensor], at: Inputs, times: Tensor) -> Tensor:
        """`[times, rows, ...]`: what `read` gives for those rows at each time."""
        at = at.repeated(len(times))
        return read(at._replace(t=cycled(times, at.x))).unflatten(0, (-1, len(times))).transpose(0, 1)

    def feels_the_disturbance(self) -> bool:
        """Whether it changes the flow or the reward."""
        problem = self.problem
        states = self.free_states(_STATES_FOR_CHANGES)
        at = problem.under_each_disturbance(Inputs(states, cycled(problem.actions, states)))
        answers = self._answers(at).unflatten(0, (-1, len(problem.disturbances)))
        return bool((answers != answers[:, :1]).any())

    def switches(self) -> bool:
        """Whether a switch moves the state, or costs anything."""
        problem = self.problem
        if not problem.switch.is_given:
            return False
        states = self.free_states(_STATES_FOR_CHANGES)
        at = Inputs(states).repeated(len(problem.actions))
        switched, paid = problem.switched(at._replace(u=cycled(problem.actions, at.x)))
        return bool(problem.domain.integer or (switched != at.x).any() or paid.any())

    def is_certain(self) -> bool:
        """Whether no noise, jump, switch, shock or disturbance does anything."""
        problem = self.problem
        states = self.free_states(_STATES_FOR_CHANCE)
        at = Inputs(states, cycled(problem.actions, states))
        if not problem.step.is_given:
            moves_by_chance = problem.noise(*at).any() or (
                problem.jumps.is_given and problem.jumps_from(at)[0].any()
            )
            return not (moves_by_chance or self.switches() or self.feels_the_disturbance())
        shocks = problem.shocks
        count = 1 if shocks is None else len(shocks.values)
        outcomes = count * len(problem.disturbances)
        at = problem.under_each_disturbance(at.rows(slice(MOST_ROWS // outcomes + 1))).repeated(count)
        step = problem.step(*at._replace(w=shocks and cycled(shocks.values, at.x)))
        answers = torch.column_stack([field.double().nan_to_num() for field in step[:3]]).unflatten(
            0, (-1, outcomes)
        )
        return bool((answers == answers[:, :1]).all())

    def swings_in_time(self, horizon: float, others: Sequence[Callable[..., Tensor]]) -> tuple[bool, float]:
        """Whether anything changes with the time, and how often the flow or the reward crosses its own range."""
        problem = self.problem
        states = self.free_states(_STATES_FOR_CHANGES)
        at = Inputs(states, cycled(problem.actions[[0, -1]], states))
        times = (torch.arange(_TIMES_FOR_CHANGES, dtype=torch.float64) + 0.5) * horizon / _TIMES_FOR_CHANGES
        signals = self.signals(self._answers, at, times).flatten(1)
        swings = (signals.diff(dim=0).abs().sum(0) / (signals.amax(0) - signals.amin(0))).nan_to_num()
        most = float(swings.max()) if len(swings) else 0.0
        rest = (problem.is_terminal, problem.noise, problem.switch, problem.jumps, problem.clearance)
        reads = [lambda at, each=each: each(*at) for each in rest if each.takes_time]
        reads += [lambda at, each=each: each(at.x, at.t) for each in others]
        seen = (self.signals(read, at, times) for read in reads)
        return most > 0 or any(bool((each != each[0]).any()) for each in seen), most

    def _answers(self, at: Inputs) -> Tensor:
        return torch.column_stack([self.problem.dynamics(*at), self.problem.running_reward(*at)])

    def require_a_plain_step(self, actions: Tensor, lasts_one: bool) -> None:
        """The same rows must give the same steps, each time and whatever else is in the batch."""
        problem = self.problem
        few = actions[:: len(actions) // _STATES_OF_A_PLAIN_STEP + 1]
        at = Inputs(self.states(_STATES_OF_A_PLAIN_STEP)).repeated(len(few))
        at = at._replace(u=cycled(few, at.x), w=problem.shocks and cycled(problem.shocks.values[:1], at.x))
        first, again = (problem.step(*at) for _ in range(2))
        fewer = problem.step(*at.rows(slice(1, None, 3)))
        for one, other, part in zip(first[:3], again[:3], fewer[:3], strict=True):
            one, other, part = (field.double().nan_to_num() for field in (one, other, part))
            if not torch.equal(one, other):
                raise ValueError(
                    "step is random: it gave two answers for the same states; make it step(x, u, w), and list the "
                    "values of w and their chances with shocks=fe.Shocks(...)"
                )
            if (~torch.isclose(one[1::3], part, rtol=1e-4, atol=1e-6)).double().mean() > 0.05:
                raise ValueError(
                    "step gives a state another answer when other states come with it; reduce with dim=1"
                )
        if lasts_one and first.durations is not None and (first.durations[~first.terminated] != 1).any():
            raise ValueError(
                "with a horizon, or in the long run, every step must last 1; leave the durations out, or use solve_hjb"
            )

    def _lines(self, cells: list[int], actions: Tensor) -> Inputs:
        """For each axis in turn, randomly placed lines that cross the box a cell at a time.

        Each is taken under every action and disturbance. If that is too many, each of those gets a share of them.
        """
        domain = self.problem.domain
        disturbances = self.problem.disturbances.points
        generator = torch.Generator().manual_seed(0)
        points = min(max(math.prod(cells) // 16, _FEWEST_POINTS), MOST_ROWS)
        states = []
        choices = []
        for axis, count in enumerate(cells):
            lines = 1 if len(cells) == 1 else points // count + 1
            shares = torch.rand(lines, 1, len(cells), generator=generator, dtype=torch.float64)
            total = lines * len(actions) * len(disturbances)
            kept = min(total, max(2, MOST_ROWS // (len(cells) * (count + 1))))
            taken = torch.linspace(0, total - 1, kept, dtype=torch.float64).round().long()
            shares = shares[taken % lines].repeat(1, count + 1, 1)
            shares[..., axis] = torch.linspace(0, 1, count + 1, dtype=torch.float64)
            states.append(domain.confined(torch.lerp(domain.low, domain.high, shares.flatten(0, 1))))
            choices.append((taken // lines).repeat_interleave(count + 1))
        chosen = torch.cat(choices)
        fields = (
            torch.cat(states),
            actions.cpu()[chosen // len(disturbances)],
            disturbances[chosen % len(disturbances)],
        )
        axes = torch.arange(len(cells)).repeat_interleave(torch.tensor([len(each) for each in states]))
        return Inputs(*(field.to(self.device) for field in fields))._replace(w=axes)

    def _scales_along(self, lines: Inputs, cells: list[int], t: float) -> Scales:
        problem = self.problem
        domain = problem.domain
        widths = (domain.high - domain.low).to(self.device)
        free = (~problem.is_terminal(lines.x, t=t)).nonzero()[:, 0]
        if not len(free):
            return Scales(
                torch.zeros(len(cells), dtype=torch.float64), torch.zeros(len(cells), dtype=torch.bool)
            )
        at = lines._replace(w=None, t=t).rows(free)
        speeds = (problem.dynamics(*at) / widths).T.contiguous()
        reward_rates = problem.running_reward(*at)
        top = speeds.abs().amax(1)
        if top[domain.integer].any():
            raise ValueError(
                f"dynamics moves the whole-number axes {domain.integer}; return 0 there, and change them "
                "with switch= or jumps="
            )
        fields = speeds.new_full((len(cells) + 1, len(lines.x)), math.nan)
        fields.index_copy_(1, free, torch.cat([speeds, reward_rates[None]]))
        sizes = torch.cat([top.max().expand(len(cells)), (reward_rates.max() - reward_rates.min())[None]])
        variation = roughness = 0.0
        along_axes = fields.split(lines.w.bincount().tolist(), 1)
        for axis in domain.continuous:
            count = cells[axis]
            slopes = along_axes[axis].unflatten(1, (-1, count + 1)).diff()
            # A mean, so that one jump in the dynamics does not shorten every step.
            variation = max(variation, count * float(slopes[:-1].abs().nanmean((1, 2)).nan_to_num().max()))
            if count > 1:
                bends = slopes.diff().abs_().nan_to_num_().amax((1, 2)) / sizes
                roughness = max(roughness, count * float(bends.nan_to_num(posinf=0).max()))
        # The midpoint rule over c cells is off by c^2 / 24 of a second difference. Allow size / (4 cells).
        smooth_cells = math.sqrt(6 / roughness) if roughness else math.inf
        scales = Scales(top.cpu(), is_steady(speeds.T.abs(), top), variation, smooth_cells)
        return self._with_chance(scales, at, widths)

    def _with_chance(self, scales: Scales, at: Inputs, widths: Tensor) -> Scales:
        problem = self.problem
        scales = scales._replace(noisy=torch.zeros_like(scales.steady))
        if problem.jumps.is_given:
            rates = problem.jumps_from(at)[0]
            scales = scales._replace(jump_rate=float(rates.sum(1).max()), jump_kinds=rates.shape[1])
        if not problem.has_noise:
            return scales
        noise = problem.noise(*at) / widths[:, None]
        sources = noise.shape[2]
        diffusion = sources * float(noise.square().sum(1).max())
        return scales._replace(diffusion=diffusion, noise_sources=sources, noisy=noise.any(2).any(0).cpu())


def is_steady(speeds: Tensor, top: Tensor) -> Tensor:
    """For each axis, whether much of the flow moves at just the top speed."""
    return ((speeds - top).abs() <= 1e-6 * top).double().mean(0).cpu() > _STEADY_SHARE
