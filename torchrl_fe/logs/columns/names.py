"""How column names are compared: without regard to letter case, padding or punctuation."""

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase

_NEXT_WORDS = {"next", "new"}
_STATE_STEMS = ("state feature", "state features", "observation", "observations", "obs", "state", "states")


def words(name: str) -> list[str]:
    """`NextObs[0]`, `next obs 0` and `next_obs0` all give next, obs, 0."""
    name = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)
    name = re.sub(r"(?<=\S)\s*\(\D[^()]*\)\s*$", "", name)  # a unit, as in "reward (J)"
    name = re.sub(r"^next(?=obs|state)", "next ", name.casefold().strip())
    return [word.lstrip("0") or "0" for word in re.findall(r"\d+|[^\W\d_]+", name)]


def plain(name: str) -> str:
    return "".join(words(name))


def natural_order(name: str) -> list[tuple[int, str]]:
    """A sort key that puts obs_10 after obs_2."""
    return [(len(word), word) if word.isdigit() else (0, word) for word in words(name)]


def in_numbered_order(names: Sequence[str]) -> list[str]:
    """Columns that differ only in a number are ordered by it; others stay as the file has them."""
    stems = {tuple(word for word in words(name) if not word.isdigit()) for name in names}
    return sorted(names, key=natural_order) if len(stems) == 1 else list(names)


def is_next(name: str) -> bool:
    return not _NEXT_WORDS.isdisjoint(words(name))


def state_parts(name: str) -> tuple[str | None, str]:
    """The usual stem, if any, and the variable: `next_obs_0` gives ("obs", "0"), `x_next` (None, "x")."""
    text = " ".join(word for word in words(name) if word not in _NEXT_WORDS)
    for stem in _STATE_STEMS:
        if f"{text} ".startswith(f"{stem} "):
            return stem, text[len(stem) :].strip()
    return None, text


def same_name(wanted: str, names: Sequence[str]) -> list[str]:
    if wanted in names:
        return [wanted]
    folded = [name for name in names if name.casefold() == wanted.casefold().strip()]
    return folded or [name for name in names if words(name) == words(wanted) != []]


def matching(pattern: str, names: Sequence[str]) -> list[str]:
    """The columns that a name, a glob or a prefix stands for."""
    is_glob = "*" in pattern or "?" in pattern
    if pattern in names or (not is_glob and same_name(pattern, names)):
        return same_name(pattern, names)
    if is_glob:
        glob = pattern.casefold().strip()
        # In a name such as obs[*], the brackets stand for themselves.
        globs = (glob, glob.replace("[", "[[]"))
        found = [name for name in names if any(fnmatchcase(name.casefold(), each) for each in globs)]
    else:
        prefix = words(pattern)
        found = [name for name in names if prefix and words(name)[: len(prefix)] == prefix]
    # "obs*" is not meant to take in obs_next_0 beside obs_0.
    return in_numbered_order([name for name in found if not is_next(name)] or found)
