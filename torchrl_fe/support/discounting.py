"""What time does to rewards. `gamma` is per unit of time everywhere."""

import math
from typing import Any, NamedTuple, Self

from torch import Tensor

from torchrl_fe.support.options import as_number

Column = Any  # a tensor, or a node of a graph

DEFAULT_GAMMA = 0.99  # for each usual step
_NEXT_TO_NOTHING = 0.01  # a discount for one step below this is a mistake about the clock's unit


class Discount(NamedTuple):
    """gamma ** t = exp(-rate t).

    Both are kept. A user's gamma must stay exact, and on a clock whose unit is far from the length of a
    step, gamma rounds to 0 or 1 while the rate does not.
    """

    gamma: float
    rate: float

    @classmethod
    def of(cls, gamma: Any) -> Self:
        """From a user's `gamma`, which must lie in (0, 1]."""
        if isinstance(gamma, cls):
            return gamma
        gamma = as_number("gamma", gamma, high=1, ends="(]")
        return cls(gamma, abs(math.log(gamma)))

    @classmethod
    def stated(cls, gamma: Any, discount_rate: Any) -> Self:
        """From whichever of the two a user gave."""
        if (gamma is None) == (discount_rate is None):
            raise ValueError("give one of gamma and discount_rate; gamma = 1 is no discount")
        if gamma is None:
            return cls.at_rate(as_number("discount_rate", discount_rate, ends="[)"))
        return cls.of(gamma)

    @classmethod
    def at_rate(cls, rate: float) -> Self:
        return cls(math.exp(-rate), rate)

    def after(self, durations: Column) -> Column:
        """What a reward of 1 is worth if it comes after each duration."""
        return (-self.rate * durations).exp()

    def during(self, durations: Column) -> Column:
        """What a reward rate of 1 is worth over each duration."""
        return (-self.rate * durations).expm1() / -self.rate if self.rate else durations


NO_DISCOUNT = Discount(1.0, 0.0)


def usual_duration(durations: Tensor | None, terminated: Tensor) -> float | None:
    """The median length of a step, or None without a clock. A last step may end early, so it counts last."""
    if durations is None:
        return None
    whole = durations[~terminated & (durations > 0)]
    return float(whole.median() if len(whole) else durations.max()) or None


def discount_for_steps(gamma: float | None, duration: float | None) -> Discount:
    """The user's discount for steps that usually last `duration`, or a default that ignores their unit."""
    if gamma is None:
        default = Discount.of(DEFAULT_GAMMA)
        return default if duration is None else Discount.at_rate(default.rate / duration)
    discount = Discount.of(gamma)
    require_sensible(discount, duration)
    return discount


def require_sensible(discount: Discount, duration: float | None) -> None:
    """Refuse a discount that was meant for another unit of time than the clock's."""
    gamma = discount.gamma
    if duration is not None and (left := math.exp(-discount.rate * duration)) < _NEXT_TO_NOTHING:
        raise ValueError(
            f"gamma = {gamma:g} is per unit of time, and a step lasts {duration:g}, so only {left:.2g} is "
            f"left after one step; give gamma = {discount.gamma ** (1 / duration):.12g} if you meant "
            "it for each step, or leave it out"
        )


def step_worth(
    rewards: Column,
    terminated: Column,
    durations: Column | None,
    terminal_rewards: Column | None,
    discount: Discount,
) -> tuple[Column, Column]:
    """What each step is worth at its start, and the discount on what follows it, which is 0 at an end."""
    worth = rewards.double()
    decay: Any = discount.gamma
    if durations is not None and discount.rate:
        durations = durations.double()
        decay = discount.after(durations)
        worth = worth * (discount.during(durations) / durations).where(durations > 0, 1)
    if terminal_rewards is not None:
        worth = worth + (decay * terminal_rewards.double()).where(terminated, 0)
    return worth, decay * (~terminated).double()
