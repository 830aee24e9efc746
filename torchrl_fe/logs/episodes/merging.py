"""Several files as one log."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchrl_fe.logs.columns.cells import column_unit, loose_spelling, variable_names
from torchrl_fe.logs.columns.names import state_parts
from torchrl_fe.logs.episodes.parts import Part
from torchrl_fe.logs.recording import Recording
from torchrl_fe.logs.table import listing, option


def merge(parts: Sequence[Part], logs: Sequence[Recording]) -> Recording:
    """The parts' transitions, one after another, with the variables in the first file's order."""
    if len(logs) == 1:
        return logs[0]
    _require_same_units(parts)
    axes = [_alignment(parts[0], part, "state") for part in parts]
    actions, action_names = _actions(parts, logs)
    durations = [log.durations for log in logs if log.durations is not None]
    return Recording(
        torch.cat([log.states[:, order] for log, order in zip(logs, axes, strict=True)]),
        actions,
        torch.cat([log.rewards for log in logs]),
        torch.cat([log.next_states[:, order] for log, order in zip(logs, axes, strict=True)]),
        torch.cat([log.terminated for log in logs]),
        durations=torch.cat(durations) if durations else None,
        episodes=_episodes(logs),
        state_names=logs[0].state_names,
        action_names=action_names,
        source=_source([log.source for log in logs]),
    )


def _require_same_units(parts: Sequence[Part]) -> None:
    first_seen: dict[tuple[str, str], tuple[str, str]] = {}
    for part in parts:
        for role in ("state", "action", "reward", "time", "duration"):
            names = part.roles.get(role, [])
            for name in names:
                found = column_unit(part.table, name)
                if found is None:
                    continue
                variable = state_parts(name)[1] if len(names) > 1 else ""
                expected, label = first_seen.setdefault((role, variable), (found, part.table.label))
                if found != expected:
                    raise part.table.error(
                        f"{name!r} is in {found!r}, but in {label} it is in {expected!r}; "
                        "convert it, or spell the unit the same way in every file"
                    )


def _alignment(first: Part, part: Part, role: str) -> list[int]:
    """Where this file keeps each of the first file's variables. obs_0 and state_0 are the same one."""
    names = [variable_names(each.table, each.roles[role]) for each in (first, part)]
    wanted, found = (
        [state_parts(name)[1].removeprefix("actions").removeprefix("action") for name in each]
        for each in names
    )
    if wanted == found or (role == "action" and len(wanted) == len(found) == 1):
        return list(range(len(found)))
    if sorted(wanted) != sorted(set(found)) or len(wanted) != len(found):
        raise part.table.error(
            f"the {role} is {listing(names[1])}, but in {first.table.label} it is {listing(names[0])}; "
            f"choose the same columns in every file with {option(role)}"
        )
    positions = {name: position for position, name in enumerate(found)}
    return [positions[name] for name in wanted]


def _actions(parts: Sequence[Part], logs: Sequence[Recording]) -> tuple[Tensor, list[str] | None]:
    taken = []
    for part, log in zip(parts, logs, strict=True):
        if (log.action_names is None) != (logs[0].action_names is None):
            raise part.table.error(
                f"the actions are words in only one of this file and {parts[0].table.label}; "
                "write them the same way in both"
            )
        order = _alignment(parts[0], part, "action")
        taken.append(log.actions if log.actions.ndim == 1 else log.actions[:, order])
    if logs[0].action_names is None:
        if any(actions.dtype == torch.float32 for actions in taken):  # or 0.1 would be two actions
            taken = [actions.float() for actions in taken]
        return torch.cat(taken), None
    spellings = {loose_spelling(word): word for log in reversed(logs) for word in log.action_names or []}
    names = sorted(spellings.values())
    place = {loose_spelling(word): position for position, word in enumerate(names)}
    places = [torch.tensor([place[loose_spelling(word)] for word in log.action_names or []]) for log in logs]
    return torch.cat([each[actions] for each, actions in zip(places, taken, strict=True)]), names


def _episodes(logs: Sequence[Recording]) -> Tensor | None:
    numbered = []
    count = 0
    for log in logs:
        if log.episodes is None:
            return None
        numbered.append(log.episodes + count)
        count += int(log.episodes.max()) + 1
    return torch.cat(numbered)


def _source(sources: list[dict[str, Any]]) -> dict[str, Any]:
    """Counts are summed, and anything else is given for each file unless all agree."""
    files = [source["file"] for source in sources]
    labels = files if len(set(files)) == len(files) else [f"{file} {i}" for i, file in enumerate(files)]
    merged = {}
    for key, first in sources[0].items():
        values = [source[key] for source in sources]
        merged[key] = first if values.count(first) == len(values) else dict(zip(labels, values, strict=True))
    dropped = sum((Counter(source["dropped"]) for source in sources), Counter())
    return merged | {"file": files, "rows": sum(each["rows"] for each in sources), "dropped": dict(dropped)}
