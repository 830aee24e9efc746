"""The options of `learn_ferl`."""

from dataclasses import dataclass
from typing import Any

from torchrl_fe.support.settings import option


@dataclass(frozen=True)
class FerlSettings:
    """What `learn_ferl` was given to make a learner with. None leaves the choice to the source."""

    cells: Any = option(None, "For ferl: cells on every axis, or on each, as in 64,32.")
    method: str | None = option(None, "'replay', 'online' or 'paper'.")
    gamma: float | None = option(None, "The discount per unit of time; 0.99 a step.")
    periods: Any = option(None, "Each axis's period, or inf, as in 6.2832,inf.")
    step_size: float | None = option(
        None, "For ferl's 'online' and 'paper': how far an update goes, up to 1."
    )
    domain: Any = None
    actions: Any = None
    device: Any = None
    backend: str | None = None
