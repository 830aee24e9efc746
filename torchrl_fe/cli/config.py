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
    env: str | None = None  # by default, the source
    episodes: int = Field(default=100, gt=0)
    steps: int = Field(default=500, gt=0)  # of a rollout in a system
    lookahead: bool = False
    starts: list[list[float]] | None = None


class Plot(_Section):
    axes: list[int] | None = None
    at: list[float] | None = None


class Config(_Section):
    algorithm: Literal["vrl", "hjb", "ferl"]
    seed: int = Field(0, ge=0)
    checkpoint_seconds: float = Field(default=60, ge=0)
    source: Source
    options: dict[str, Any] = {}  # for the algorithm's function
    evaluation: Evaluation = Evaluation()
    plot: Plot = Plot()


def read_config(path: Path) -> Config:
    try:
        return Config.model_validate(tomllib.loads(path.read_text(encoding="utf-8-sig")))
    except (UnicodeDecodeError, tomllib.TOMLDecodeError) as error:
        raise ValueError(f"{path} is not valid TOML in UTF-8: {error}") from None
    except ValidationError as error:
        faults = (f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}" for fault in error.errors())
        raise ValueError(f"{path}: {'; '.join(faults)}") from None
