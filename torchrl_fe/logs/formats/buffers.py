"""Arrays that a learning library saved in its own layout: imitation's trajectories, and Stable-Baselines3's buffers."""

from contextlib import suppress
from functools import partial

import numpy as np

from torchrl_fe.logs.formats.stored import Stored, in_memory, stored_table
from torchrl_fe.logs.table import LogTable

_IMITATION = {"obs", "acts", "indices", "terminal"}
_OF_A_BUFFER = {"timeouts", "episode_starts", "pos"}
_COMPARED = 1000


def with_a_row_for_each_step(table: LogTable) -> LogTable:
    """The table itself, unless it has one of these layouts."""
    if _IMITATION.issubset(table.names):
        return _of_imitation(table)
    if not _has_an_axis_of_environments(table):
        return table
    return _of_several_environments(_with_time_first(table))


def _with_time_first(table: LogTable) -> LogTable:
    """People also stack whole episodes, as `[episodes, steps, ...]`. Time is the axis along which states move less."""
    name = next((name for name in table.names if name.startswith(("obs", "state"))), None)
    shape = table.cells("rewards").shape
    if (
        name is None
        or min(shape) < 2
        or table.cells(name).shape[:2] != shape
        or not _OF_A_BUFFER.isdisjoint(table.names)
    ):
        return table
    states = table.cells(name)[:_COMPARED, :_COMPARED].astype(float)
    down, across = (np.nanmean(abs(np.diff(states, axis=axis)), (0, 1)) for axis in (0, 1))
    if np.sum(across < down) <= np.sum(across > down):
        return table

    def swapped(name: str) -> np.ndarray:
        array = table.cells(name)
        return array.swapaxes(0, 1) if array.shape[:2] == shape else array

    return stored_table(
        table.label, "stacked episodes", {name: Stored(0, partial(swapped, name)) for name in table.names}
    )


def _of_imitation(table: LogTable) -> LogTable:
    """`indices` splits the steps, and `obs` has one more row for each episode. `terminal` also marks a time limit."""
    count = len(table.cells("acts"))
    lengths = np.diff([0, *table.cells("indices").tolist(), count]).astype(int)
    observations = table.cells("obs")
    if (
        lengths.min() < 1
        or len(observations) != count + len(lengths)
        or len(table.cells("terminal")) != len(lengths)
    ):
        raise table.error(
            "'obs', 'acts', 'indices' and 'terminal' do not agree on the episodes; the file is incomplete"
        )
    episodes = np.repeat(np.arange(len(lengths)), lengths)
    rows = np.arange(count) + episodes
    done = np.zeros(count, bool)
    done[lengths.cumsum() - 1] = table.cells("terminal")
    columns: dict[str, np.ndarray] = {
        name: table.cells(name) for name in ("acts", "rews") if name in table.names
    }
    columns |= {
        "obs": observations[rows],
        "next_obs": observations[rows + 1],
        "done": done,
        "episode_id": episodes,
    }
    arrays = {name: in_memory(column) for name, column in columns.items()}
    return stored_table(table.label, "imitation", arrays)


def _has_an_axis_of_environments(table: LogTable) -> bool:
    """Rewards are `[steps, environments]`. A rollout buffer flattens some other arrays once it has been trained on."""
    if {"rewards", "actions"}.issubset(table.names):
        with suppress(ValueError):  # a fault in them is reported if they are used
            shape = table.cells("rewards").shape
            actions = table.cells("actions")
            is_flattened = len(shape) == 2 and len(actions) == shape[0] * shape[1] > shape[0]
            is_stacked = (
                len(shape) == 2
                and actions.shape[:2] == shape
                and (actions.ndim == 3 or _has_stacked_observations(table))
            )
            return is_flattened or is_stacked
    return False


def _has_stacked_observations(table: LogTable) -> bool:
    return any(table.cells(name).ndim > 2 for name in ("observations", "obs") if name in table.names)


def _of_several_environments(table: LogTable) -> LogTable:
    """One environment after another, without the rows that were never filled."""
    steps, environments = table.cells("rewards").shape
    rows = _filled_rows(table, steps)

    def read(name: str) -> np.ndarray:
        array = table.cells(name)
        if array.shape[:2] == (steps, environments):
            return array[rows].swapaxes(0, 1).reshape(-1, *array.shape[2:])
        if len(array) == steps * environments:
            return array[(steps * np.arange(environments)[:, None] + rows).ravel()]
        return array

    arrays = {name: Stored(0, partial(read, name)) for name in table.names}
    if "next_observations" not in table.names and "timeouts" in arrays and not table.cells("timeouts").any():
        del arrays["timeouts"]  # a buffer that saves memory cannot record them
    arrays["env_id"] = in_memory(np.repeat(np.arange(environments), len(rows)))
    unfilled = {"row of the buffer that holds no step": (steps - len(rows)) * environments}
    return stored_table(
        table.label, table.kind if "stacked" in table.kind else "Stable-Baselines3", arrays, left_out=unfilled
    )


def _filled_rows(table: LogTable, steps: int) -> np.ndarray:
    """From the oldest. `pos` is where the ring would be written next."""
    is_written = np.zeros(steps, bool)
    for name in table.names:
        if "obs" in name or name in ("actions", "rewards", "dones"):
            array = table.cells(name)
            is_written |= array.reshape(steps, -1).any(1) if len(array) == steps else array.ndim > 1
    filled = int(np.flatnonzero(is_written).max(initial=0)) + 1
    if "pos" not in table.names or table.cells("pos").size != 1:
        return np.arange(filled)
    position = int(table.cells("pos")[0]) % steps
    if not (table.cells("full")[0] if "full" in table.names else filled == steps):
        return np.arange(position)
    rows = np.roll(np.arange(steps), -position)
    # A buffer that saves memory has put the newest arrival in place of the oldest observation.
    return rows[1:] if "dones" in table.names and not any("next" in name for name in table.names) else rows
