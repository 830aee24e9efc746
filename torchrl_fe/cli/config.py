"""The schema of a config file."""

import itertools
import math
import tomllib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

_MOST_POINTS = 10_000


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


class Source(_Section):
    """What to learn from."""

    system: str | None = None  # a built-in, or file.py:name
    env: str | None = None
    log: str | None = None
    total_steps: int | None = Field(None, gt=0)  # how many transitions to sample or collect
    dt: float | None = Field(None, gt=0)  # the control period when an equation is simulated
    options: dict[str, Any] = {}  # for the system's function, `collect` or `read_log`

    @model_validator(mode="after")
    def _names_one(self) -> Self:
        if sum(name is not None for name in (self.system, self.env, self.log)) != 1:
            raise ValueError("give exactly one of system, env and log")
        return self


class Evaluation(_Section):
    """Where and how to score the policy."""

    env: str | None = None  # by default, the source
    episodes: int = Field(default=100, gt=0)
    steps: int = Field(default=500, gt=0)  # of a rollout in a system
    lookahead: bool = False
    open_loop: bool = False  # take the actions of `plan`
    optimum: str | None = None  # file.py:name, which gives the best return from each start
    starts: list[list[float]] | None = None


class Plot(_Section):
    """The slice to draw; or for a sweep, the key and the result."""

    x: str | None = None
    y: str | None = None
    axes: list[int] | None = None
    at: list[float] | None = None


class Config(_Section):
    """A whole file."""

    algorithm: Literal["vrl", "hjb", "dp", "safety", "ferl"]
    seed: int = Field(0, ge=0)
    checkpoint_seconds: float = Field(default=60, ge=0)
    source: Source
    options: dict[str, Any] = {}  # for the algorithm's function
    evaluation: Evaluation = Evaluation()
    plot: Plot = Plot()

    @property
    def is_scored_in_a_system(self) -> bool:
        return self.source.system is not None and self.evaluation.env is None

    @model_validator(mode="after")
    def _uses_every_key(self) -> Self:
        source = self.source
        scored = self.evaluation.model_fields_set
        in_a_system = self.is_scored_in_a_system
        gathers_steps = self.algorithm == "ferl" or (self.algorithm == "vrl" and source.log is None)
        unused = {
            "source.total_steps does not apply to this algorithm and source": source.total_steps
            and not gathers_steps,
            "source.dt does not apply, since nothing is simulated": (
                source.dt and not (in_a_system or (source.system and self.algorithm == "vrl"))
            ),
            'source.options does not apply when "ferl" explores an environment; use [options]': (
                self.algorithm == "ferl" and source.env and source.options
            ),
            "evaluation.steps, starts, lookahead, open_loop and optimum apply only to scoring in a system": (
                scored - {"env", "episodes"} and not in_a_system
            ),
            'evaluation.open_loop needs the plan of "vrl", and no lookahead': (
                self.evaluation.open_loop and (self.algorithm != "vrl" or self.evaluation.lookahead)
            ),
            "evaluation.episodes needs an env or a system to score in": (
                "episodes" in scored and source.log and self.evaluation.env is None
            ),
            'only starts under [evaluation] applies to "safety"': self.algorithm == "safety"
            and scored - {"starts"},
            "give evaluation.episodes or evaluation.starts, not both": scored >= {"episodes", "starts"},
        }
        for fault, applies in unused.items():
            if applies:
                raise ValueError(fault)
        return self


class Point(NamedTuple):
    """One combination of a sweep."""

    values: dict[str, Any]  # of the swept keys
    config: Config


class ConfigFile(NamedTuple):
    """A config file. Without a sweep, it has one point."""

    stated: dict[str, Any]
    swept: dict[str, list[Any]]
    points: list[Point]


def read_study(path: Path, settings: Sequence[str] = ()) -> ConfigFile:
    """Read a TOML file, change it by `key=value` settings, and check every point."""
    try:
        stated = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (UnicodeDecodeError, tomllib.TOMLDecodeError) as error:
        raise ValueError(f"{path} is not valid TOML in UTF-8: {error}") from None
    swept = dict(_leaves("", stated.pop("sweep", {})))
    for key, value in map(_as_setting, settings):
        if key.startswith("sweep."):
            swept[key.removeprefix("sweep.")] = value
        else:
            swept.pop(key, None)
            stated = _with(stated, key, value)
    for key, values in swept.items():
        if not (key and isinstance(values, list) and values) or len(set(map(repr, values))) < len(values):
            raise ValueError(
                f"{path}: [sweep] needs a list of different values for {key!r}, got {values!r:.80}"
            )
    if (count := math.prod(map(len, swept.values()))) > _MOST_POINTS:
        raise ValueError(f"{path}: the sweep has {count:,} points, and may have at most {_MOST_POINTS:,}")
    combinations = [dict(zip(swept, each, strict=True)) for each in itertools.product(*swept.values())]
    points = [Point(values, _config_at(path, stated, values)) for values in combinations]
    plot = points[0].config.plot
    if not swept and not settings and (plot.x or plot.y):
        raise ValueError(f"{path}: plot.x and plot.y apply only to a sweep")
    if swept and plot.x not in (None, *swept):
        raise ValueError(f"{path}: plot.x is {plot.x!r}; use one of the swept keys, {', '.join(swept)}")
    return ConfigFile(stated | {"sweep": swept}, swept, points)


def _leaves(key: str, value: Any) -> Iterator[tuple[str, Any]]:
    """TOML makes tables of a dotted key that is not in quotes."""
    if not isinstance(value, dict):
        yield key, value
        return
    for name, entry in value.items():
        yield from _leaves(f"{key}.{name}".removeprefix("."), entry)


def _as_setting(text: str) -> tuple[str, Any]:
    """A value that is not TOML is a word."""
    key, is_set, value = (part.strip() for part in text.partition("="))
    if not (key and is_set):
        raise ValueError(f"--set takes key=value, as in options.cells=64; got {text!r}")
    try:
        return key, tomllib.loads(f"value = {value}")["value"]
    except tomllib.TOMLDecodeError:
        return key, value


def _with(table: Any, key: str, value: Any) -> dict[str, Any]:
    if not isinstance(table, dict):
        raise ValueError(f"cannot set {key!r} within {table!r:.80}, which is no table")
    first, _, rest = key.partition(".")
    return table | {first: _with(table.get(first, {}), rest, value) if rest else value}


def _config_at(path: Path, stated: dict[str, Any], values: dict[str, Any]) -> Config:
    for key, value in values.items():
        stated = _with(stated, key, value)
    try:
        return Config.model_validate(stated)
    except ValidationError as error:
        places = (".".join(map(str, fault["loc"])) for fault in error.errors())
        causes = (fault["msg"].removeprefix("Value error, ") for fault in error.errors())
        faults = (
            f"{place}: {cause}" if place else cause for place, cause in zip(places, causes, strict=True)
        )
        raise ValueError(f"{path}{f', at {values}' if values else ''}: {'; '.join(faults)}") from None
