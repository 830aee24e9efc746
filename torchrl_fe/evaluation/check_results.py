"""What `check` finds, and how it says so."""

from dataclasses import dataclass, field

from torch import Tensor

PATHS_KEPT = 12


@dataclass(frozen=True)
class Check:
    """One entry for each start.

    With noise, each number is the mean of many paths, and `ended` and `unfinished` hold of most.
    """

    starts: Tensor
    promised: Tensor  # the policy's value; NaN for any other controller
    earned: Tensor  # its discounted return
    ended: Tensor  # whether it reached an exit or the terminal set; with noise, whether most paths did
    unfinished: Tensor  # whether it was cut off; `earned` then includes the policy's value of the rest
    violated: Tensor  # whether any path crossed a limit, or took an action that is ruled out
    on_a_wall: Tensor  # the share of its steps in which a wall held it back
    standard_error: float  # of the mean of `earned`
    dt: float
    paths: Tensor  # [a few, T + 1, d]
    untraced: dict[str, str] = field(default_factory=dict)  # the functions that were not compiled, and why

    @property
    def gap(self) -> float:
        """The mean size of promised less earned, over the starts that were promised anything."""
        gaps = (self.promised - self.earned)[self.promised.isfinite()]
        return float((gaps.mean() if self.standard_error else gaps.abs().mean()).abs()) if len(gaps) else 0.0

    def summary(self) -> dict[str, float]:
        """The means, as plain numbers."""
        feasible = ~self.promised.isneginf()
        counted = feasible if feasible.any() else ~feasible
        return {
            "starts": len(self.promised),
            "promised": float(self.promised[counted].mean()),
            "earned": float(self.earned[counted].mean()),
            "gap": self.gap,
            "standard_error": self.standard_error,
            "ended": float(self.ended.double().mean()),
            "unfinished": float(self.unfinished[counted].double().mean()),
            "violated": float(self.violated[counted].double().mean()),
            "infeasible": float((~feasible).double().mean()),
            "on_a_wall": float(self.on_a_wall.mean()),
            "dt": self.dt,
        }

    def __str__(self) -> str:
        means = self.summary()
        chance = f" +- {self.standard_error:.2g}" if self.standard_error else ""
        left_out = f" {means['infeasible']:.0%} are infeasible, and left out." if means["infeasible"] else ""
        cut_off = ""
        if means["unfinished"]:
            credit = "" if self.promised.isnan().all() else ", and credited with their value there"
            cut_off = f" {means['unfinished']:.0%} were cut off unfinished{credit}."
        cut_off += f" {means['violated']:.0%} break a constraint." if means["violated"] else ""
        ending = "mostly end" if self.standard_error else "end"
        claim = f"earns {means['earned']:.5g}{chance}"
        if not self.promised.isnan().all():
            claim = f"promises {means['promised']:.5g} and {claim}; the mean gap is {self.gap:.3g}"
        return (
            f"From {means['starts']} start(s) it {claim}.{left_out} {means['ended']:.0%} {ending}, and "
            f"{means['on_a_wall']:.0%} of the time is spent pushing on a wall.{cut_off}"
        )


class SafetyCheck(Check):
    """`earned` is the least clearance that was kept, `ended` is arrival, and `unfinished` is being late."""

    def __str__(self) -> str:
        arrivals = ""
        if (self.ended | self.unfinished).any():
            arrivals = f" {int(self.ended.sum())} reach the target."
        return (
            f"Under the worst disturbance for {self.dt * (self.paths.shape[1] - 1):.3g} units of time, "
            f"{int(self.violated.sum())} of {len(self.starts)} start(s) break the "
            f"clearance.{arrivals} The lowest value is promised {self.promised.min():.3g}, and kept "
            f"{self.earned.min():.3g}."
        )
