"""Tells termination from time limits."""

from collections.abc import Sequence

import numpy as np

from torchrl_fe.logs.episodes.parts import Part
from torchrl_fe.logs.table import option

# Where nothing follows, in order of time, and a sentence on how that was decided.
Ending = tuple[np.ndarray, str]


def find_terminations(parts: Sequence[Part]) -> list[Ending]:
    """For each part, where nothing follows a step. A lone `done` is judged over all of them."""
    stated = [_stated(part) for part in parts]
    judged = iter(_lone_done([part for part, ending in zip(parts, stated, strict=True) if ending is None]))
    return [ending or next(judged) for ending in stated]


def _flag(part: Part, role: str) -> np.ndarray:
    """A flag on the final observation belongs to the step that led there."""
    episodes = part.episodes
    flags = part.rows.flag(role)[episodes.order]
    closing = episodes.final
    inherited = np.append((flags & closing & ~episodes.opens & ~episodes.after_gap)[1:], False)
    return (flags | inherited) & ~closing


def _stated(part: Part) -> Ending | None:
    """None if the file has only a `done`, which may mean either kind of end."""
    roles = part.roles
    limit = part.episodes.time_limit
    if "terminated" in roles:
        how = f"{roles['terminated'][0]!r} marks termination; other ends are cut-offs"
        if limit is None and roles.keys().isdisjoint(["truncated", "done", "episode", "start", "next_state"]):
            how += f"; no column marks time limits, so pass {option('time_limit')} if there was one"
        return _flag(part, "terminated"), how
    if "done" not in roles:
        return np.zeros(len(part.rows), bool), "no column marks termination, so every end is a cut-off"
    name = roles["done"][0]
    done = _flag(part, "done")
    if "truncated" in roles and (limit is None or _flag(part, "truncated").any()):
        how = f"{name!r} marks termination, except where {roles['truncated'][0]!r} marks a time limit"
        return done & ~_flag(part, "truncated"), how
    if limit is not None:
        return done & (part.episodes.elapsed < limit), f"{name!r} marks termination before step {limit}"
    if part.table.done_terminates:
        return done, f"{name!r} marks termination, as {part.table.kind} defines it"
    return None


def _greatest_length(parts: Sequence[Part]) -> int:
    """A gap may hide the end of an episode, so that two look like a single longer one."""
    lengths = []
    whole_lengths = []
    for part in parts:
        episodes = part.episodes
        is_last_step = ~episodes.final & (episodes.closes | np.roll(episodes.final, -1))
        has_gap = np.isin(episodes.index, episodes.index[episodes.after_gap]) & (part.rows.ids is None)
        lengths.append(episodes.elapsed[is_last_step])
        whole_lengths.append(episodes.elapsed[is_last_step & ~has_gap])
    every = np.concatenate(lengths)
    candidates = (every.max(initial=0), np.concatenate(whole_lengths).max(initial=0))
    return int(max(candidates, key=lambda length: int((every == length).sum())))


def _lone_done(parts: Sequence[Part]) -> list[Ending]:
    """A time limit shows as several episodes that end at the same length, which none exceeds in any file."""
    if not parts:
        return []
    name = parts[0].roles["done"][0]
    dones = [_flag(part, "done") for part in parts]
    ended = sum(int(done.sum()) for done in dones)
    if not ended:
        return [(done, f"{name!r} is never set, so every end is a cut-off") for done in dones]
    longest = _greatest_length(parts)
    cuts = [done & (part.episodes.elapsed == longest) for part, done in zip(parts, dones, strict=True)]
    at_longest = sum(int(cut.sum()) for cut in cuts)
    for part, done in zip(parts, dones, strict=True):
        in_sequence = part.episodes.in_sequence
        if done.any() and (not in_sequence or at_longest == ended == 1):
            cause = "it ends only one episode" if in_sequence else "the rows are not in order of time"
            raise part.table.error(
                f"cannot tell whether {name!r} marks termination or a time limit, because {cause}; "
                f"pass {option('terminated', name)} or {option('truncated', name)}"
            )
    if at_longest < 2:
        how = f"{name!r} marks termination, since the longest episodes have no common length"
        return [(done, how) for done in dones]
    for part, done, cut in zip(parts, dones, cuts, strict=True):
        cut |= done & (part.episodes.elapsed > longest)
        # Where only the next states show a gap, its length is unknown, and the limit may have been reached.
        if part.rows.steps is None and part.rows.next_states is not None and not part.rows.unplaced:
            cut |= done & np.isin(part.episodes.index, part.episodes.index[part.episodes.after_gap])
    limited = sum(int(cut.sum()) for cut in cuts)
    how = (
        f"{name!r} is a time limit of {longest} steps in {limited} episodes and termination in "
        f"{ended - limited}; pass {option('terminated', name)} if it always means termination"
    )
    return [(done & ~cut, how) for done, cut in zip(dones, cuts, strict=True)]
