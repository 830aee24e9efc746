"""What `solve_safety` gives: a set, and a filter that keeps any controller inside it."""

import copy
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor

from torchrl_fe.graph.stored import StoredFunction
from torchrl_fe.laws.action_table import ActionTable
from torchrl_fe.laws.base import Law, Time, times_of
from torchrl_fe.laws.controller import Controller
from torchrl_fe.laws.coverage import Both, Coverage, InTheBox
from torchrl_fe.laws.filter import Filter, Filtered
from torchrl_fe.laws.flow import StoredFlow
from torchrl_fe.laws.safety import SafetyLaw
from torchrl_fe.policies.base import Policy
from torchrl_fe.policies.files import common_settings, mesh_settings, stored_mesh
from torchrl_fe.statement.user_functions import call_on_batch, require_function, with_time
from torchrl_fe.support.archives import Archive
from torchrl_fe.support.checks import as_floats
from torchrl_fe.support.devices import ignoring_the_default_device
from torchrl_fe.support.discounting import NO_DISCOUNT
from torchrl_fe.support.options import as_number, as_switch
from torchrl_fe.support.outputs import FilePath
from torchrl_fe.support.settings import given

_HELD_IN_VERSION_2 = 3  # time steps; such a file does not give its longest period
_ROUNDING = 1 + 1e-6
_FLOW_TABLE = "flow_table_"


class SafeSet(Policy):
    """`value` is at least 0 where the system can stay clear, and reach any target. `act` is the safest action.

    Attributes:
        values: `[layers, vertices, m + 2]`: Q, the clearance and the target's function.
    """

    kind = "safety"

    @classmethod
    def from_law(
        cls,
        law: SafetyLaw,
        actions: Tensor,
        solved_with: dict[str, Any],
        state_names: list[str] | None,
        report: dict[str, Any],
    ) -> Self:
        domain = law.mesh.domain
        bounds = torch.stack([domain.low, (domain.low + domain.high) / 2, domain.high]).to(actions.device)
        tensors = {"actions": actions.clone(), "bounds": bounds, "values": law.table}
        settings = common_settings(NO_DISCOUNT, law.horizon, state_names) | {
            **mesh_settings(law.mesh),
            "integer": domain.integer,
            **solved_with,
            "margin": law.margin,
        }
        tensors |= given(held=law.held, shown_values=law.shown)
        if law.flow is not None:
            tensors["disturbances"] = law.flow.disturbances
            tensors |= {f"{_FLOW_TABLE}{number}": table for number, table in enumerate(law.flow.rates.tables)}
            settings |= {"flow": law.flow.rates.settings(), "flow_substep": law.flow.substep}
        safe = cls(tensors, settings, report)
        safe.backend = law.mesh.backend
        safe._remember(law)
        return safe

    def _derive(self) -> SafetyLaw:
        settings = self.settings
        mesh = stored_mesh(self.bounds, settings, self.backend)
        actions = self.actions.view(len(self.actions), -1)
        stored = self._buffers
        flow = None
        if "flow" in settings:
            count = sum(name.startswith(_FLOW_TABLE) for name in stored)
            tables = [self.get_buffer(f"{_FLOW_TABLE}{number}") for number in range(count)]
            rates = StoredFunction.from_settings(settings["flow"], tables, self.device)
            flow = StoredFlow(mesh, rates, actions, self.get_buffer("disturbances"), settings["flow_substep"])
        others = stored.get("held"), flow, stored.get("shown_values"), "longest_period" in settings
        return SafetyLaw(mesh, self.values, self.horizon, actions, settings["margin"], *others)

    def acting_by(self, q: Tensor) -> "SafeSet":
        """The same set, but that `act` takes the best of that Q, `[1, vertices, m]`, at any time."""
        twin = copy.copy(self)
        twin.values = torch.cat([q, self.values[-1:, :, -2:]], 2)
        twin._adopt(self.settings | {"horizon": None})
        return twin

    @property
    def steps(self) -> int:
        return len(self.values) - 1

    @property
    def is_traceable(self) -> bool:
        return True

    @property
    def is_timed(self) -> bool:
        """Whether a filter must know the time. Otherwise it may always look a whole horizon ahead."""
        return self.horizon is not None and "held" not in self._buffers

    def contains(self, x: Any, t: Any = 0) -> Tensor:
        """Whether each state is in the set, by the margin that makes the filter hold in closed loop."""
        return self._answer(self._derived().contains, x, t)

    @ignoring_the_default_device
    def filter(
        self,
        x: Any,
        proposed: Any,
        dt: float | None = None,
        t: Any = 0,
        *,
        listed: bool = False,
        tell: bool = False,
    ) -> Any:
        """Each proposed action if it is safe, and otherwise the nearest that is. It is first clipped to their range.

        Args:
            dt: the control period, which may be up to `report["longest_period"]`; by default `report["dt"]` or less.
            t: the time, which matters only to a set that has a target or depends on the time.
            listed: give only listed actions, as a relay needs.
            tell: return the actions and, for each, whether it intervened.
        """
        chosen = self.filter_for(dt, listed)
        states, batch = self._as_states("x", x)
        actions = self.as_proposed("proposed", proposed, batch)
        times = self._checked_time(t, batch) if self.is_timed else 0.0
        parts = [Filtered(actions[:0], states.new_zeros(0, dtype=torch.bool))]
        for start in range(0, len(states), size := self._part_size(states)):
            rows = slice(start, start + size)
            parts.append(chosen.apply(states[rows], actions[rows], times_of(times, rows)))
        found, intervened = map(torch.cat, zip(*parts, strict=True))
        found = found.reshape(batch + self.actions.shape[1:])
        return Filtered(found, intervened.reshape(batch)) if as_switch("tell", tell) else found

    def guard(
        self, policy: Policy | Callable[..., Any], dt: float | None = None, *, listed: bool = False
    ) -> "Guarded":
        """A policy that filters the actions of another, or of any function of a batch of states, such as a network."""
        return Guarded(self, policy, dt, listed)

    def wrap(self, env: Any, dt: float | None = None, state: Callable[[Any], Any] | None = None) -> Any:
        """A Gymnasium environment whose actions are filtered. `info["intervened"]` says when one was changed.

        Args:
            state: gives the state for an observation, if they differ.
        """
        from torchrl_fe.interop.safe_actions import SafeActions  # it loads Gymnasium

        self.filter_for(dt)
        if self.is_timed and dt is None:
            raise ValueError("this set changes with the time, so wrap needs the control period dt")
        period = (dt or 0.0) * self.is_timed
        return SafeActions(
            env,
            lambda x, u, steps, listed: self.filter(x, u, dt, steps * period, listed=listed).cpu().numpy(),
            self.actions.cpu().numpy(),
            state,
        )

    def export(
        self,
        path: FilePath,
        *,
        precision: str = "float32",
        max_bytes: int | None = None,
        score: Callable[[Any], Any] | None = None,
        dt: float | None = None,
        listed: bool = False,
    ) -> dict[str, Any]:
        """Write the filter for the control period `dt`. It also takes the `proposed` action."""
        twin = copy.copy(self).cpu()._on_the_reference()
        chosen = twin.filter_for(dt, listed)
        twin._remember(chosen.law)
        facts = {"horizon": chosen.law.horizon, "period": self.period_for(dt)}
        controller = self.controller()._replace(acting=lambda *_: twin, filter=chosen, **facts)  # type: ignore[arg-type]
        return self._export(lambda: controller, path, precision, max_bytes, score)

    @property
    def period(self) -> float:
        return self.settings["dt"]

    def period_for(self, dt: float | None) -> float:
        """That of a filter which was given this one."""
        return self.period if dt is None else as_number("dt", dt)

    def _derive_coverage(self) -> InTheBox:
        return InTheBox(self._derived().mesh.domain)

    def filter_for(self, dt: float | None, listed: bool = False) -> Filter:
        """The plain data of the filter for a control period."""
        own = self.settings["dt"]
        longest = self.settings.get("longest_period") or own * (
            _HELD_IN_VERSION_2 if "held" in self._buffers else 1
        )
        period = self.period_for(dt)
        if period > _ROUNDING * longest:
            raise ValueError(
                f"dt = {period:g} is longer than {longest:g}, for which this set knows what an action does; "
                f"act more often, or solve with dt={period:g}"
                + " and a horizon that it divides"
                * bool(self.horizon)
            )
        if "is_stepwise" in self.settings and period < own / _ROUNDING:
            raise ValueError(
                f"this set knows where its obstacles are only every {own:g}, and dt = {period:g} is shorter; "
                "solve it without dt"
            )
        law = self._derived()
        is_listed = as_switch("listed", listed) or law.flow is None
        return Filter(
            law if self.is_timed else law.from_the_start, period, period > _ROUNDING * own, is_listed
        )

    def as_proposed(self, name: str, stated: Any, batch: torch.Size) -> Tensor:
        """`[B, c]`, checked."""
        actions = as_floats(name, stated, self.device).double()
        shape = self.actions.shape[1:]
        if actions.shape not in (batch + shape, shape) and (shape or actions.shape != (*batch, 1)):
            raise ValueError(
                f"{name} has shape {list(actions.shape)}; these states need {list(batch + shape)}"
            )
        return actions.reshape(-1, shape.numel()).expand(batch.numel(), -1)


class Guarded(Policy):
    """What `guard` gives. Its values are those of the policy inside it, or of the set if that is a plain function."""

    kind = "guarded"

    def __init__(
        self, safe: SafeSet, inner: Policy | Callable[..., Any], dt: float | None, listed: bool = False
    ) -> None:
        require_function("policy", inner)
        safe.filter_for(dt, listed)
        source = inner if isinstance(inner, Policy) else safe
        if source.observed != safe.dimension or source.actions[0].numel() != safe.actions[0].numel():
            raise ValueError("policy has other states or actions than the safe set")
        own_horizon = inner.horizon if isinstance(inner, Policy) else None
        horizons = [
            each for each in (own_horizon, safe.horizon if safe.is_timed else None) if each is not None
        ]
        settings = source.settings | {
            "horizon": min(horizons, default=None),
            "guard_period": dt,
            "is_listed": listed,
        }
        actions = source.actions.double().view(-1, *safe.actions.shape[1:])
        super().__init__({"actions": actions, "bounds": source.bounds}, settings, dict(source.report))
        self._allowed = source._allowed
        self.safe = safe
        self.inner = inner

    @property
    def steps(self) -> int:
        return max(1, round((self.horizon or 0) / self.period))

    @property
    def period(self) -> float:
        return self.safe.period_for(self.settings["guard_period"])

    @property
    def _coverage(self) -> Coverage:
        box = self.safe._derive_coverage()
        return Both(self.inner._coverage, box) if isinstance(self.inner, Policy) else box

    @property
    def is_traceable(self) -> bool:
        """A function inside it is not promised to be pure, and a filter that flies has kernels of its own."""
        return isinstance(self.inner, Policy) and self.inner.is_traceable and self._filter.is_listed

    @property
    def _holds_only_data(self) -> bool:
        return False  # it has no snapshot of its own to keep a trace in

    @property
    def is_continuous(self) -> bool:
        return True

    @property
    def free_law(self) -> Law:
        return (self.inner if isinstance(self.inner, Policy) else self.safe).free_law

    def _decide(self, states: Tensor, t: Time, running: Tensor | None = None) -> Tensor:
        if isinstance(self.inner, Policy):
            proposed = (
                self.inner.obeying(self._allowed).decide(states, t, running).double().view(len(states), -1)
            )
        else:
            proposed = self.safe.as_proposed("the policy's action", self._called(states, t), states.shape[:1])
        return self._filter.apply(states[:, : self.observed], proposed, t).actions.view(
            -1, *self.actions.shape[1:]
        )

    @property
    def _filter(self) -> Filter:
        return self.safe.filter_for(self.settings["guard_period"], self.settings["is_listed"])

    def _called(self, states: Tensor, t: Time) -> Any:
        weights = next(self.inner.parameters(), states) if isinstance(self.inner, torch.nn.Module) else states
        with torch.no_grad():
            return call_on_batch("policy", with_time(self.inner, 1, t), states.to(weights, copy=True))

    def controller(self) -> Controller:
        assert isinstance(self.inner, Policy)
        own = self.inner.controller()
        safe = copy.copy(self.safe).cpu()

        def acting(table: ActionTable | None, is_float32: bool) -> Guarded:
            inner: Any = own.acting(table, is_float32)
            return Guarded(safe, inner, self.settings["guard_period"], self.settings["is_listed"])

        coverage = Both(own.coverage, safe._derive_coverage())
        return own._replace(acting=acting, coverage=coverage, horizon=self.horizon, period=self.period)

    def _acting_by(self, table: ActionTable | None) -> Self:
        assert isinstance(self.inner, Policy)
        twin = copy.copy(self)
        twin.inner = self.inner._acting_by(table)
        return twin

    def _unconstrained(self) -> Policy:
        assert isinstance(self.inner, Policy)
        return self.inner._unconstrained()

    def archive(self) -> Archive:
        assert isinstance(self.inner, Policy)
        parts = {"safe": self.safe.archive(), "inner": self.inner.archive()}
        tensors = {
            f"{part}.{name}": tensor.clone()
            for part, each in parts.items()
            for name, tensor in each.tensors.items()
        }
        contents = {part: {"kind": each.kind, **each.contents} for part, each in parts.items()}
        return Archive(
            self.kind,
            tensors,
            contents | {"settings": {name: self.settings[name] for name in ("guard_period", "is_listed")}},
        )

    def _load_from_state_dict(self, *torchs_own: Any) -> None:
        raise ValueError("a guarded policy is loaded whole, by fe.load")

    def _require_only_data(self, use: str) -> None:
        if not isinstance(self.inner, Policy):
            raise ValueError(
                f"a guarded function holds your code, so it cannot be {use}; the safe set alone can"
            )
        self.inner._require_only_data(use)
