"""`read_log`: its options, and the order of the work."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from torchrl_fe.logs.action_levels import with_action_levels
from torchrl_fe.logs.columns.roles import Columns
from torchrl_fe.logs.episodes.endings import find_terminations
from torchrl_fe.logs.episodes.functions import StepFunction, with_rewards, with_terminations
from torchrl_fe.logs.episodes.holding import as_goals, holding
from torchrl_fe.logs.episodes.merging import merge
from torchrl_fe.logs.episodes.parts import make_transitions, read_part
from torchrl_fe.logs.formats.opening import open_columns
from torchrl_fe.logs.recording import Recording
from torchrl_fe.logs.table import option
from torchrl_fe.support.checks import Device
from torchrl_fe.support.devices import ignoring_the_default_device
from torchrl_fe.support.options import as_count, as_names, as_number


@ignoring_the_default_device
def read_log(
    path: Any,
    *,
    state: Columns = None,
    action: Columns = None,
    reward: Columns | StepFunction = None,
    next_state: Columns = None,
    terminated: Columns | StepFunction = None,
    truncated: Columns = None,
    episode: Columns = None,
    step: Columns = None,
    time: Columns = None,
    duration: Columns = None,
    max_gap: float | None = None,
    time_limit: int | None = None,
    action_levels: Any = None,
    hold: Any = None,
    names: Sequence[str] | None = None,
    sheet: str | None = None,
    device: Device = None,
) -> Recording:
    """Reads a log. The result's `source` says how it was understood.

    Columns with usual names need no options. Each column option takes a name, a glob (`"joint_*"`), a
    prefix, a position from 0 or a list of these; an empty list says that no column has that role.

    Args:
        path: a delimited text, Excel, MATLAB, JSON Lines, Parquet, NumPy or HDF5 file, a Minari folder,
            a DataFrame, a TensorDict, a Minari dataset, or a list of these.
        state: the state before the action.
        action: numbers or words. A row with an empty action holds an episode's final observation.
        reward: what the step paid, or a function of the batched tensors `(x, u, next x)`. With `time` or
            `duration`, the function gives a rate per unit of time.
        next_state: the state after the action; without it, the state in the episode's next row.
        terminated: true where nothing follows, or a function as for `reward`. A column named here is
            believed, whatever it is called.
        truncated: true where an episode was cut off, as by a time limit.
        episode: the column or columns that identify an episode. An empty list says that the rows
            are one run, in order, which a fit then takes on trust.
        step: a counter, which orders the rows and shows restarts and missing rows.
        time: a clock, whose differences are the durations. `gamma` is then per unit of that time.
        duration: how long each step took, in place of `time`.
        max_gap: a longer wait between two rows is a pause, not a step; by default 10 usual steps.
        time_limit: the number of steps at which episodes were cut off, for a log that does not say.
        action_levels: reduces continuous actions; see `Transitions.with_action_levels`.
        hold: a goal in place of `reward`, such as `{"speed": 2.5}` or `{"temperature": "set point"}`. Its columns
            join the state, and the reward is minus the squared error.
        names: one for each column, in place of any header.
        sheet: of a workbook that has several logs.
        device: where to keep the log; by default the CPU, or where a TensorDict lives.
    """
    sources = list(path) if isinstance(path, list | tuple) else [path]
    if not sources:
        raise ValueError("path is an empty list; give at least one log")
    has_time = time not in (None, "", [], ())
    if has_time and duration not in (None, "", [], ()):
        raise ValueError(f"give {option('time')} or {option('duration')}, not both")
    if max_gap is not None and not has_time:
        raise ValueError(f"{option('max_gap')} applies only with {option('time')}")
    max_gap = None if max_gap is None else as_number("max_gap", max_gap, ends="(]")
    time_limit = None if time_limit is None else as_count("time_limit", time_limit)
    if hold is not None and reward is not None:
        raise ValueError(f"give {option('hold')} or {option('reward')}, not both")
    goals = {} if hold is None else as_goals(hold)
    names = as_names("names", names)
    options = {
        "state": state,
        "action": action,
        "reward": reward,
        "next_state": next_state,
        "terminated": terminated,
        "truncated": truncated,
        "episode": episode,
        "step": step,
        "time": time,
        "duration": duration,
    }
    parts = [read_part(open_columns(source, names, sheet), options, time_limit, goals) for source in sources]
    if callable(terminated):
        endings = [(np.zeros(len(part.rows), bool), "a function marks termination") for part in parts]
    else:
        endings = find_terminations(parts)
    logs = [
        make_transitions(part, *ending, max_gap, is_alone=len(parts) == 1)
        for part, ending in zip(parts, endings, strict=True)
    ]
    data = merge(parts, logs).to(parts[0].table.device if device is None else device)
    if callable(terminated):
        data = with_terminations(data, terminated)
    if goals:
        axis = parts[0].axis_of
        reward = holding(
            data,
            {
                axis(name): axis(goal) if isinstance(goal, str) else goal
                for name, goal in parts[0].goals.items()
            },
        )
    if callable(reward):
        data = with_rewards(data, reward)
        origin = "minus the squared error" if goals else "from a function"
        data.source["rewards"] = f"{origin}, per {'step' if data.durations is None else 'unit of time'}"
    return data if action_levels is None else with_action_levels(data, action_levels)
