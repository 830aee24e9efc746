"""Logs that are already in memory, one after another."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchrl_fe.logs.recording import Recording


def concatenated(logs: Sequence[Recording]) -> dict[str, Any]:
    """The arguments of one log that holds them all."""
    logs = [log.to(logs[0].device) for log in logs]
    _require_alike(logs)
    columns: dict[str, Any] = {
        name: torch.cat([getattr(log, name) for log in logs])
        for name in ("states", "rewards", "next_states", "terminated")
    }
    if logs[0].durations is not None:
        columns["durations"] = torch.cat([log.durations for log in logs if log.durations is not None])
    if any(log.terminal_rewards is not None for log in logs):
        paid = [0 * log.rewards if log.terminal_rewards is None else log.terminal_rewards for log in logs]
        columns["terminal_rewards"] = torch.cat(paid)
    columns["actions"], columns["action_names"] = _actions(logs)
    names = next((log.state_names for log in logs if log.state_names), None)
    return columns | {"episodes": _episodes(logs), "state_names": names}


def _require_alike(logs: Sequence[Recording]) -> None:
    traits: dict[str, list[Any]] = {
        "the number of state variables": [log.dimension for log in logs],
        "the names of the state variables": [log.state_names for log in logs if log.state_names],
        "the numbers in an action": [log.actions[0].numel() for log in logs],
        "whether actions are words": [log.action_names is not None for log in logs],
        "whether steps have durations": [log.durations is not None for log in logs],
    }
    for trait, each in traits.items():
        if other := [one for one in each if one != each[0]]:
            raise ValueError(
                f"the logs differ in {trait}, {each[0]} and {other[0]}; make them agree with replace"
            )


def _actions(logs: Sequence[Recording]) -> tuple[Tensor, list[str] | None]:
    """Each log numbers its own words."""
    if logs[0].action_names is not None:
        names = list(dict.fromkeys(word for log in logs for word in log.action_names or []))
        places = [
            log.actions.new_tensor([names.index(word) for word in log.action_names or []]) for log in logs
        ]
        return torch.cat([each[log.actions.long()] for each, log in zip(places, logs, strict=True)]), names
    taken = [log.actions.reshape(-1, *logs[0].actions.shape[1:]) for log in logs]
    if any(actions.dtype == torch.float32 for actions in taken):  # or 0.1 would be two actions
        taken = [actions.float() for actions in taken]
    return torch.cat(taken), None


def _episodes(logs: Sequence[Recording]) -> Tensor | None:
    """In a log that does not number them, one starts wherever a row does not continue the last."""
    if all(log.episodes is None for log in logs):
        return None
    numbered: list[Tensor] = []
    for log in logs:
        breaks = (log.next_states[:-1] != log.states[1:]).any(1) | log.terminated[:-1]
        ids = torch.nn.functional.pad(breaks.cumsum(0), (1, 0)) if log.episodes is None else log.episodes
        numbered.append(ids.unique(return_inverse=True)[1] + (numbered[-1].max() + 1 if numbered else 0))
    return torch.cat(numbered)
