"""The options of `solve_hjb`."""

from dataclasses import dataclass
from typing import Any, Self

from torchrl_fe.support.options import as_count, as_number, require_choice
from torchrl_fe.support.settings import given

_CHECKS: dict[str, Any] = {"dt": as_number, "horizon": as_number, "tol": as_number, "max_sweeps": as_count}


@dataclass(frozen=True)
class HjbSettings:
    """`solve_hjb` explains each of these."""

    method: str = "default"
    max_vertices: int | None = None
    dt: float | None = None
    horizon: float | None = None
    tol: float | None = None
    max_sweeps: int | None = None

    @classmethod
    def of(cls, method: str, **options: Any) -> Self:
        """The defaults, with those of `options` that are not None, checked."""
        require_choice("method", method, ("default", "paper"))
        options = given(**options)
        options |= {name: check(name, options[name]) for name, check in _CHECKS.items() if name in options}
        settings = cls(method, **options)
        if settings.max_vertices is not None and method == "paper":
            raise ValueError("max_vertices works only with the default method; leave one of them out")
        return settings
