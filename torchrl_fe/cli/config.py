"""The schema of a config file."""

import tomllib
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator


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
    starts: list[list[float]] | None = None


class Plot(_Section):
    """The slice to draw."""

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
            "evaluation.steps, starts and lookahead apply only to scoring in a system": (
                scored & {"steps", "starts", "lookahead"} and not in_a_system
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


def read_config(path: Path) -> Config:
    """Read and check a TOML file."""
    try:
        return Config.model_validate(tomllib.loads(path.read_text(encoding="utf-8-sig")))
    except (UnicodeDecodeError, tomllib.TOMLDecodeError) as error:
        raise ValueError(f"{path} is not valid TOML in UTF-8: {error}") from None
    except ValidationError as error:
        places = (".".join(map(str, fault["loc"])) for fault in error.errors())
        causes = (fault["msg"].removeprefix("Value error, ") for fault in error.errors())
        faults = (
            f"{place}: {cause}" if place else cause for place, cause in zip(places, causes, strict=True)
        )
        raise ValueError(f"{path}: {'; '.join(faults)}") from None
