"""The discount and the horizon of a fit, in the log's own time."""

import math

from torchrl_fe.checks import as_count, as_number
from torchrl_fe.discounting import DEFAULT_GAMMA
from torchrl_fe.inputs.transitions import Transitions

_CLOCK_JITTER = 0.05


def choose_timing(
    data: Transitions, gamma: float | None, horizon: float | None
) -> tuple[float, float | None, int]:
    """The discount, the horizon rounded to whole steps, and their number (0 without a horizon)."""
    if gamma is None:
        gamma = DEFAULT_GAMMA if horizon is None else 1.0
    gamma = as_number("gamma", gamma, high=1, ends="(]")
    if gamma == 1 and horizon is None:
        raise ValueError("gamma = 1 needs a horizon; give horizon=, or a gamma below 1")
    if data.durations is None:
        steps = 0 if horizon is None else as_count("horizon", horizon)
        return gamma, steps or None, steps
    whole = data.durations[~data.terminated]  # a last step may end early
    dt = float(whole.median()) if len(whole) else float(data.durations.max()) or 1.0
    durations = data.durations.where(~data.terminated, dt)
    if durations.min() == 0:
        raise ValueError(f"row {int(durations.argmin())} takes no time and ends nothing; drop such rows")
    if horizon is None:
        return gamma, None, 0
    row = int((durations - dt).abs().argmax())
    if abs(durations[row] - dt) > _CLOCK_JITTER * dt:
        raise ValueError(
            f"a horizon needs evenly sampled steps, but row {row} lasts {float(durations[row]):g} where most "
            f"last {dt:g}; use gamma alone, or resample the log"
        )
    horizon = as_number("horizon", horizon)
    steps = max(1, round(horizon / dt))
    return gamma, horizon if math.isclose(horizon, steps * dt, rel_tol=1e-6) else steps * dt, steps
