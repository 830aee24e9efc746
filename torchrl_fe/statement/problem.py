"""The one record behind `ControlProblem`, `System` and `SafetyProblem`."""

import copy
import dataclasses
from dataclasses import dataclass
from typing import Any, Self, TypeVar

import torch
from torch import Tensor

from torchrl_fe.geometry.box import Box
from torchrl_fe.statement.compilation import Compilation
from torchrl_fe.statement.disturbances import Disturbances, takes_a_disturbance
from torchrl_fe.statement.inputs import Inputs, cycled, sampled_times
from torchrl_fe.statement.interval import Interval, levels_and_interval
from torchrl_fe.statement.modes import packed_jumps, packed_switch
from torchrl_fe.statement.shocks import Shocks, checked_chances
from torchrl_fe.statement.steps import UserStep
from torchrl_fe.statement.user_functions import Adapted, UserFunction, as_signed_distance
from torchrl_fe.support.discounting import NO_DISCOUNT, Discount
from torchrl_fe.support.tracing import seldom_any

Stated = TypeVar("Stated")

_TRIED_ACTIONS = 7  # of an interval, beside its levels


@dataclass(frozen=True, eq=False)
class Problem:
    """Every function takes `Inputs`, as tensors or as nodes, and one that was not given is zero or false.

    An equation has `dynamics`, and a system has `step`.
    """

    domain: Box
    actions: Tensor
    interval: Interval | None  # of which `actions` are then only the levels
    disturbances: Disturbances
    shocks: Shocks | None
    discount: Discount
    compilation: Compilation
    dynamics: UserFunction
    running_reward: UserFunction
    terminal_reward: UserFunction
    is_terminal: UserFunction
    noise: UserFunction
    switch: UserFunction  # [B, d + 1]: the state at once after an action, and what that pays
    jumps: UserFunction  # [B, J, d + 1]: where each kind of jump lands, and its rate
    step: UserStep
    probabilities: UserFunction  # [B, K], if the shocks' are a function
    clearance: UserFunction
    target: UserFunction

    is_partial = False  # as a flow, it is known everywhere

    @classmethod
    def of(
        cls,
        domain: Box,
        actions: Tensor | Interval,
        discount: Discount,
        disturbances: Disturbances | None,
        shocks: Shocks | None = None,
        dtype: torch.dtype = torch.float64,
        backend: str = "auto",
        horizon: float | None = None,
        **functions: Any,
    ) -> Self:
        """From the user's functions, by name. Without `disturbances`, no parameter is taken for one."""
        if isinstance(actions, Interval):
            actions = actions.over(
                domain, sampled_times(horizon, bool(actions.bounds and actions.bounds.takes_time))
            )
        levels, interval = levels_and_interval(actions)
        listed = disturbances or Disturbances(None)
        tried = levels.double()
        if interval is not None:
            tried = torch.cat([tried, interval.sample(_TRIED_ACTIONS, torch.Generator().manual_seed(0))])
        compilation = Compilation(
            domain, Inputs(None, tried, listed.points, shocks and shocks.values), backend
        )
        if shocks is not None and callable(shocks.probabilities):
            functions["probabilities"] = shocks.probabilities

        def adapted(name: str, roles: str, kind: Any = UserFunction, **form: Any) -> Any:
            function = functions.get(name)
            if "u" in roles and disturbances and function and takes_a_disturbance(function, len(roles)):
                roles = roles.replace("u", "ud")
            return kind(
                name,
                function,
                roles,
                dtype,
                listed.calmest,
                compilation,
                interval and interval.bounds,
                **form,
            )

        dimension = domain.dimension
        problem = cls(
            *(domain, levels, interval, listed, shocks, discount, compilation),
            dynamics=adapted("dynamics", "xu", shape=(dimension,)),
            running_reward=adapted("running_reward", "xu"),
            terminal_reward=adapted("terminal_reward", "x", among="ends"),
            is_terminal=adapted("is_terminal", "x", among="all", gives_flags=True),
            noise=adapted("noise", "xu", shape=(dimension, None)),
            switch=adapted("switch", "xu", shape=(dimension + 1,), packed=packed_switch),
            jumps=adapted("jumps", "xu", shape=(None, dimension + 1), packed=packed_jumps),
            step=adapted("step", "xu" if shocks is None else "xuw", UserStep),
            probabilities=adapted("probabilities", "xu", shape=(None,)),
            clearance=adapted("clearance", "x", among="all", packed=as_signed_distance),
            target=adapted("target", "x", among="all", packed=as_signed_distance),
        )
        compilation.is_terminal = problem.is_terminal if problem.has_terminal_set else None
        return problem

    @property
    def timed_functions(self) -> list[str]:
        return [name for name, each in vars(self).items() if isinstance(each, Adapted) and each.takes_time]

    @property
    def is_timed(self) -> bool:
        return bool(self.timed_functions)

    @property
    def has_running_reward(self) -> bool:
        return self.running_reward.is_given

    @property
    def has_terminal_set(self) -> bool:
        return self.is_terminal.is_given

    def without_a_terminal_set(self) -> Self:
        return dataclasses.replace(self, is_terminal=UserFunction("is_terminal", None, "x", gives_flags=True))

    @property
    def can_end(self) -> bool:
        return self.has_terminal_set or self.domain.has_exits

    @property
    def has_noise(self) -> bool:
        return self.noise.is_given

    @property
    def has_limits(self) -> bool:
        return self.domain.has_limits or self.clearance.is_given

    @property
    def has_modes(self) -> bool:
        return bool(self.domain.integer) or self.switch.is_given or self.jumps.is_given

    def under_each_disturbance(self, at: Inputs) -> Inputs:
        """Each row under each of them in turn."""
        if not self.disturbances.are_given:
            return at
        at = at.repeated(len(self.disturbances))
        return at._replace(d=cycled(self.disturbances.points, at.x))

    def switched(self, at: Inputs) -> tuple[Tensor, Tensor]:
        """Where the switch leads, before the box holds it, and what it pays. Nothing switches after an end."""
        found = self.switch(*at)
        ended = self.is_terminal(*at)
        return at.x.where(ended[:, None], found[:, :-1]), found[:, -1] * ~ended

    def jumps_from(self, at: Inputs) -> tuple[Tensor, Tensor]:
        """The rates `[B, J]` and the landings `[B, J, d]`, before the box holds them."""
        found = self.jumps(*at)
        if seldom_any(found[..., -1] < 0):
            raise ValueError("jumps returned a negative rate; give only the rates of leaving each state")
        return found[..., -1] * ~self.is_terminal(*at)[:, None], found[..., :-1]

    def chances(self, at: Inputs) -> Tensor:
        """`[B, K]`, of the shocks."""
        assert self.shocks is not None
        if not self.probabilities.is_given:
            return self.shocks.chances(at.x, at.u)
        shape = (len(at.x), len(self.shocks.values))
        return checked_chances("the result of probabilities", self.probabilities(*at), shape)

    def require_payable_terminal_reward(self) -> None:
        if self.terminal_reward.is_given and not self.can_end:
            raise ValueError(
                "terminal_reward is never paid, because there is no exit face and no is_terminal; "
                "for a reward at the horizon, give solve_hjb final_reward= in its place"
            )

    def require_no_noise(self, method: str, remedy: str) -> None:
        if self.has_noise:
            raise ValueError(f"{method} cannot honour the problem's noise; {remedy}")

    def require_plain(self, method: str, remedy: str) -> None:
        """With no time, no hard limits, no disturbance, and in an equation no modes."""
        found = {
            "dependence on t": self.is_timed,
            "limits": self.has_limits,
            "modes": self.has_modes and self.dynamics.is_given,
            "disturbances": self.disturbances.are_given,
            "Interval, whose ends are functions": bool(self.interval and self.interval.bounds),
        }
        whose = "system's" if self.step.is_given else "problem's"
        for feature in (feature for feature, is_there in found.items() if is_there):
            raise ValueError(f"{method} cannot honour the {whose} {feature}; {remedy}")


def undiscounted(stated: Stated) -> Stated:
    """A copy of a user's problem with gamma = 1."""
    twin: Any = copy.copy(stated)
    twin.discount, twin.gamma = NO_DISCOUNT, NO_DISCOUNT.gamma
    return twin


def sharing_traces(stated: Stated, problem: Problem) -> Stated:
    """A copy of a user's problem whose simulators and checks use that record, and so trace nothing again."""
    twin = copy.copy(stated)
    twin.as_problem = lambda *_, **__: problem  # type: ignore[attr-defined]
    return twin
