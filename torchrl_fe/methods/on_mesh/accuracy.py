"""How far a policy on a mesh is from the best, and its value from what it earns: by runs, and by the mesh before."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchrl_fe.evaluation.check import gain_of
from torchrl_fe.evaluation.check_results import Check
from torchrl_fe.geometry.mesh import Mesh
from torchrl_fe.policies.mesh import MeshPolicy
from torchrl_fe.simulation.limits import TOUCHING

_QUANTILE = 0.95
_PROBES = 1024  # of each kind
_LEAST_SIZE = 0.1  # of the mean deviation over the box, for what is about 0
# Times the accuracy that actions may be off, since the loss is about the square of that.
_ACTIONS_TO_RETURNS = 5
# Times the accuracy, within which a controller is sound: at the first group of starts, and over the box.
_SOUND = (2.5, 10)
# With no time step, errors fall with the square of the cells, but more slowly at a kink.
_ORDER_OF_STEPS = 1.5
_LEAST_GAIN = 1e-3  # of the spread of the rewards, for a gain of about 0
_LEAST_FINER = 1.05
_PLACES_ON_A_PATH = 32


class Attempt(NamedTuple):
    """A policy, with its runs from the user's starts, if there are any, and then from all over the box."""

    policy: MeshPolicy
    checks: list[Check]


class Errors(NamedTuple):
    """Shares of the size of each return or action, at a high quantile of some states. What is not known is inf."""

    controller: float  # by which the return may be short of the best
    promise: float  # by which the value may differ from the return
    actions: float  # by which continuous actions may differ from the best


class Accuracy(NamedTuple):
    """At the user's starts, if there are any, and over the box."""

    groups: list[Errors]
    has_two_meshes: bool
    is_feasible: bool  # from some of the starts of each group
    infeasible_starts: int = 0  # of the user's own, which a finer mesh might save
    is_only_linear: bool = False  # whether the mesh itself claims to keep the limits from no state

    @property
    def worst(self) -> Errors:
        return Errors(*map(max, zip(*self.groups, strict=True)))

    @property
    def _may_be_too_wary(self) -> bool:
        return bool(self.infeasible_starts) or self.is_only_linear

    def shortfall(self, goal: float) -> float:
        """How many times too large the worst error is."""
        controller, promise, actions = self.worst
        if self._may_be_too_wary:
            return math.inf
        return max(controller, promise, actions / _ACTIONS_TO_RETURNS) / goal

    def has_a_sound_controller(self, goal: float) -> bool:
        first, over_the_box = self.groups[0].controller, self.groups[-1].controller
        return first <= _SOUND[0] * goal and over_the_box <= _SOUND[1] * goal and not self._may_be_too_wary

    def entries(self) -> dict[str, float | None]:
        """For a report."""
        return {
            f"{name}_error": size if size < math.inf else None for name, size in self.worst._asdict().items()
        }

    def in_words(self, goal: float) -> str:
        if not self.is_feasible:
            return "no way was found to do the task from any start that was tried"

        def sizes(name: str) -> str:
            shares = [getattr(group, name) for group in self.groups]
            each = [f"{share:.2%}" if share < math.inf else "an unknown amount" for share in shares]
            return each[0] if len(each) == 1 else f"{each[0]} at the starts and {each[1]} over the box"

        parts = [
            f"the controller may be short of the best by {sizes('controller')}",
            f"its value may be off by {sizes('promise')}",
        ]
        if self.worst.actions > goal:
            parts.append(f"its actions may be off by {sizes('actions')}")
        if self.infeasible_starts:
            parts.append(f"no way was found to do the task from {self.infeasible_starts} of the starts")
        if self.is_only_linear:
            parts.append("only the states from which the linear law keeps the limits are called feasible")
        return "; ".join(parts if self.has_two_meshes else [*parts, "no second mesh was solved"])


class Sizes(NamedTuple):
    """Numbers count as large as they are, within bounds that neither a zero nor an offset among them can upset."""

    least: Tensor
    most: Tensor

    @classmethod
    def among(cls, numbers: Tensor) -> "Sizes":
        """`[n, ...]`, from all over the box."""
        low, high = numbers.aminmax(dim=0)
        largest = high.maximum(-low).clamp(min=1e-300)
        spread = (high - low).where(high - low > 1e-6 * largest, largest)
        deviation = (numbers - numbers.mean(0)).abs().mean(0)
        on_both_sides = high.minimum(-low)  # 0 is then no better a measure than any other number
        return cls((_LEAST_SIZE * deviation).maximum(on_both_sides).clamp(1e-6 * spread, spread), spread)

    def of(self, numbers: Tensor) -> Tensor:
        return numbers.nan_to_num(0, 0, 0).abs().clamp(self.least, self.most)


def value_sizes(policy: MeshPolicy) -> Sizes:
    """Of its values at the first time."""
    states = policy.mesh.domain.sample(_PROBES, torch.Generator().manual_seed(2)).to(policy.device)
    values = policy.free_law.values(states, 0.0)
    return Sizes.among(values[values.isfinite()] if values.isfinite().any() else values.new_ones(1))


def promise_sizes(policy: MeshPolicy) -> Sizes:
    """Of what its checks promise."""
    gain = gain_of(policy)
    if gain is None:
        return value_sizes(policy)
    spread = policy.bounds.new_tensor(gain.reward_spread or 1.0)
    return Sizes(_LEAST_GAIN * spread, spread)


def accuracy_of(attempt: Attempt, before: Attempt | None) -> Accuracy:
    """Errors are taken to fall in proportion to the cells, so a change from the mesh before shows what is left."""
    policy = attempt.policy
    is_feasible = all(bool(check.promised.isfinite().any()) for check in attempt.checks)
    if not is_feasible:
        return Accuracy([Errors(math.inf, math.inf, 0.0)], before is not None, False)
    groups = []
    over_the_box = promise_sizes(policy)
    for number, check in enumerate(attempt.checks):
        sizes = over_the_box
        is_the_box = check is attempt.checks[-1]
        if not is_the_box:  # the user's starts count by their own size, unless that is next to nothing
            sizes = sizes._replace(least=_LEAST_SIZE * sizes.least)
        comparison = _Comparison(check, sizes)
        if before is None:
            groups.append(Errors(math.inf, comparison.gap(), 0.0))
        else:
            probes = _probes(policy) if is_the_box else None
            errors = comparison.errors(policy, before.policy, before.checks[number], probes)
            groups.append(errors._replace(actions=0.0) if number else errors)
    infeasible = sum(int(check.promised.isneginf().sum()) for check in attempt.checks[:-1])
    return Accuracy(groups, before is not None, True, infeasible, _is_only_linear(policy))


def _is_only_linear(policy: MeshPolicy) -> bool:
    law: Any = policy.free_law
    return law.handover is not None and law.clearance is not None and bool(law.clearance.max() < TOUCHING)


def earns_less(attempt: Attempt, before: Attempt, goal: float) -> bool:
    """Whether it is clearly worse than the mesh before, from the first group of starts."""
    new, old = attempt.checks[0], before.checks[0]
    counts = old.promised.isfinite()
    if not counts.any():
        return False
    size = promise_sizes(before.policy).of(old.promised)[counts].mean()
    loss = (old.earned - new.earned)[counts].nan_to_num(0).mean()
    is_lost = not new.promised.isfinite().any()
    return is_lost or bool(loss > goal * size + 3 * math.hypot(new.standard_error, old.standard_error))


class _Comparison(NamedTuple):
    """Of one group of starts."""

    check: Check
    sizes: Sizes

    def _of_the_runs(self, differences: Tensor, noise: float, least_size: float = 0.0) -> float:
        """Chance blurs the runs from each start, so then only their mean counts, beyond its noise."""
        check = self.check
        promised = check.promised.isfinite()
        sizes = self.sizes.of(check.promised)[promised].clamp(min=least_size)
        differences = differences.masked_fill(check.violated, math.inf).nan_to_num(math.inf, math.inf)[
            promised
        ]
        if check.standard_error:
            return max(0.0, float(differences.mean().abs()) - 3 * noise) / float(sizes.mean())
        return _high(differences.abs() / sizes)

    def gap(self) -> float:
        return self._of_the_runs(self.check.promised - self.check.earned, self.check.standard_error)

    def errors(
        self, policy: MeshPolicy, coarser: MeshPolicy, before: Check, probes: list[Tensor] | None
    ) -> Errors:
        """Values and actions are compared at the `probes`, or else at the starts."""
        check = self.check
        by_count, on_the_paths = _refinements(policy.mesh, coarser.mesh, check)
        order = _ORDER_OF_STEPS if policy.mesh_law.dt is None else 1
        # Of a change, these shares are the error that remains.
        left, anywhere = (1 / (finer**order - 1) for finer in (max(on_the_paths, by_count), by_count))
        at_the_probes = left if probes is None else anywhere
        tried = probes or [check.starts]
        values = at_the_probes * max(self._change_of_values(policy, coarser, states) for states in tried)
        actions = at_the_probes * max(_change_of_actions(policy, coarser, states) for states in tried)
        noise = math.hypot(check.standard_error, before.standard_error)
        usual = float(self.sizes.of(check.promised)[check.promised.isfinite()].median())
        controller = left * self._of_the_runs(check.earned - before.earned, noise, usual)
        # What the values still promise after their own error, but the runs do not earn, is the controller's loss.
        moved = left * (check.promised - before.promised).abs()
        unearned = (check.promised - check.earned - moved).clamp(min=0)
        if check.standard_error:
            unseen = min(values, actions**2) if policy.is_continuous else values
            controller = max(controller, unseen)
        else:
            controller = max(controller, self._of_the_runs(unearned, 0.0, usual))
        if gain_of(policy) is not None:  # the runs say nothing of the bias
            return Errors(controller, max(self.gap(), values, self._of_the_runs(moved, 0.0)), actions)
        is_measured = probes is None and not check.standard_error and not check.unfinished.any()
        return Errors(controller, self.gap() if is_measured else max(self.gap(), values), actions)

    def _change_of_values(self, policy: MeshPolicy, coarser: MeshPolicy, states: Tensor) -> float:
        new, old = (each.free_law.values(states, 0.0) for each in (policy, coarser))
        sizes = self.sizes if gain_of(policy) is None else value_sizes(policy)
        changes = ((new - old).abs() / sizes.of(new)).nan_to_num(posinf=1)
        return _high(changes[new.isfinite() | old.isfinite()])


def _refinements(mesh: Mesh, coarser: Mesh, check: Check) -> tuple[float, float]:
    """How many times finer a mesh is on the average axis: by its count of cells, and where the runs went."""
    axes = mesh.domain.continuous
    by_count = math.prod(mesh.cells[axis] / coarser.cells[axis] for axis in axes) ** (1 / len(axes))
    paths = check.paths[:, :: check.paths.shape[1] // _PLACES_ON_A_PATH + 1].flatten(0, 1)
    ratios = (coarser.widths_at(paths) / mesh.widths_at(paths))[:, axes]
    return max(by_count, _LEAST_FINER), float(ratios.log().mean(1).quantile(0.25).exp())


def _change_of_actions(policy: MeshPolicy, coarser: MeshPolicy, states: Tensor) -> float:
    law = policy.free_law
    steering = getattr(law, "steering", None)
    states = states[law.values(states, 0.0).isfinite()]
    if all(getattr(each.free_law, "handover", None) for each in (policy, coarser)):
        states = states[law.hands_over(states) == coarser.free_law.hands_over(states)]  # type: ignore[attr-defined]
    if steering is None or not len(states):
        return 0.0
    everywhere = policy.mesh.domain.sample(_PROBES, torch.Generator().manual_seed(2)).to(states.device)
    new, old = (each.decide(torch.cat([states, everywhere]), 0.0) for each in (policy, coarser))
    new, old = new.view(len(new), -1), old.view(len(old), -1)
    changes = steering.shorter_way(new - old).abs() / Sizes.among(new).of(new)
    return _high(changes[: len(states)].amax(1))


def _probes(policy: MeshPolicy) -> list[Tensor]:
    """States that are even in the box, and states that are even among the cells."""
    mesh = policy.mesh
    generator = torch.Generator().manual_seed(3)
    even = mesh.domain.sample(_PROBES, generator).to(mesh.device)
    return [even, mesh.sample_by_cells(_PROBES, generator)]  # type: ignore[attr-defined]


def _high(errors: Tensor) -> float:
    return float(errors.sort().values[math.ceil(_QUANTILE * len(errors)) - 1]) if len(errors) else 0.0
