"""How column names are compared: without regard to letter case, padding or punctuation."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from fnmatch import fnmatchcase

_NEXT_WORDS = {"next", "new"}
_STATE_STEMS = ("state feature", "state features", "observation", "observations", "obs", "state", "states")
# What ends "reward (J)" or "speed [1/s]". Brackets that hold only numbers are an index.
_BRACKETS = re.compile(r"(?<=\S)\s*(?:\((?![\d\s,]*\))([^()]*)\)|\[(?![\d\s,]*\])([^\[\]]*)\])\s*$")


def unit(name: str) -> str | None:
    """What the brackets at the end of a name hold, in a form that can be compared."""
    found = _BRACKETS.search(name)
    return None if found is None else plain_unit(found[0])


def plain_unit(text: str) -> str | None:
    """The same for `[m/s]`, `(M / S)` and `m/s`."""
    return re.sub(r"[\s()\[\]]", "", unicodedata.normalize("NFKC", text).casefold()) or None


def words(name: str) -> list[str]:
    """`NextObs[0]`, `next obs 0` and `next_obs0` all give next, obs, 0. A unit is left out."""
    found = _BRACKETS.search(name)
    if found and not found[0].startswith("["):  # obs[x] is a part of obs
        name = name[: found.start()]
    name = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)
    name = re.sub(r"^next(?=obs|state)", "next ", name.casefold().strip())
    return [word.lstrip("0") or "0" for word in re.findall(r"\d+|[^\W\d_]+", name)]


def bare_words(name: str) -> list[str]:
    """The words of a name, with `speed[m/s]` taken to end in a unit too."""
    return words(_BRACKETS.sub("", name))


def plain(name: str) -> str:
    """The name as one word in small letters, to compare with the usual names."""
    return "".join(bare_words(name))


def natural_order(name: str) -> list[tuple[int, str]]:
    """A sort key that puts obs_10 after obs_2."""
    return [(len(word), word) if word.isdigit() else (0, word) for word in words(name)]


def in_numbered_order(names: Sequence[str]) -> list[str]:
    """Columns that differ only in a number are ordered by it; others stay as the file has them."""
    stems = {tuple(word for word in words(name) if not word.isdigit()) for name in names}
    return sorted(names, key=natural_order) if len(stems) == 1 else list(names)


def is_next(name: str) -> bool:
    """Whether the name says that the column holds a next state."""
    return not _NEXT_WORDS.isdisjoint(words(name))


def state_parts(name: str) -> tuple[str | None, str]:
    """The usual stem, if any, and the variable: `next_obs_0` gives ("obs", "0"), `x_next` (None, "x")."""
    text = " ".join(word for word in words(name) if word not in _NEXT_WORDS)
    for stem in _STATE_STEMS:
        if f"{text} ".startswith(f"{stem} "):
            return stem, text[len(stem) :].strip()
    return None, text


class NameIndex:
    """Finds columns by name, without going through all of them for each one."""

    def __init__(self, names: Sequence[str]) -> None:
        self._names = names
        self._by_key: dict[tuple[int, object], list[str]] = defaultdict(list)
        for name in dict.fromkeys(names):
            for key in _keys(name):
                self._by_key[key].append(name)

    def same(self, wanted: str) -> list[str]:
        """The columns that are spelled most like `wanted`, if any has the same words."""
        return next((self._by_key[key] for key in _keys(wanted) if key in self._by_key), [])

    def matching(self, pattern: str) -> list[str]:
        """The columns that a name, a glob or a prefix stands for."""
        is_glob = "*" in pattern or "?" in pattern
        same = self.same(pattern)
        if same == [pattern] or (same and not is_glob):
            return same
        if is_glob:
            glob = pattern.casefold().strip()
            # In a name such as obs[*], the brackets stand for themselves.
            globs = (glob, glob.replace("[", "[[]"))
            found = [
                name for name in self._names if any(fnmatchcase(name.casefold(), each) for each in globs)
            ]
        else:
            prefix = words(pattern)
            found = [name for name in self._names if prefix and words(name)[: len(prefix)] == prefix]
        # "obs*" is not meant to take in obs_next_0 beside obs_0.
        return in_numbered_order([name for name in found if not is_next(name)] or found)


def _keys(name: str) -> list[tuple[int, object]]:
    """From the strictest way to compare a name to the loosest."""
    forms = (name, name.casefold().strip(), tuple(words(name)), tuple(bare_words(name)))
    return [(level, form) for level, form in enumerate(forms) if form]
