"""The traces and kernels of a problem's functions. They last for one public call, so that a changed closure is seen."""

from collections.abc import Callable, Hashable
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from torchrl_fe.geometry.box import Box
from torchrl_fe.graph.functions import RowFunction
from torchrl_fe.graph.kernel import Kernel
from torchrl_fe.statement.inputs import Inputs, cycled
from torchrl_fe.support.tracing import Inert

_MOST_REAL_ROWS = 1 << 12
_DRAWN_ROWS = 64
_DRAWN_IN_SEARCH_OF_ENDS = 1 << 14
_UNIFORM_DRAWS = (
    torch.arange(0.5, 61, dtype=torch.float64, device="cpu") / 61
)  # a prime, to meet every action


def spread_rows(batch: Tensor) -> Tensor:
    """Rows from all over a batch, few enough for a trace to be compared with its function on them, on the CPU."""
    return batch[:: max(1, -(-len(batch) // _MOST_REAL_ROWS))].cpu()


class Compilation(Inert):
    """Functions are traced on the CPU where they can be, which spares a GPU the launches.

    Args:
        choices: what the other arguments beside the state may be, as lists.

    Attributes:
        untraced: the functions that are called as they are, each with the reason.
        is_terminal: tells which examples suit which function.
    """

    def __init__(self, domain: Box, choices: Inputs, backend: str = "auto") -> None:
        self.untraced: dict[str, str] = {}
        self.is_terminal: Callable[..., Tensor] | None = None
        self.backend = "torch" if backend == "torch" else "auto"
        self._domain = domain
        self._choices = choices
        self._real: Inputs | None = None
        self._made: dict[Hashable, Any] = {}

    def offer(self, states: Tensor, t: float | Tensor = 0.0) -> None:
        """The first states that are offered become examples, with as many from the whole box."""
        if self._real is None or not len(self._real.x):
            first_time = float(t[:1].sum()) if isinstance(t, Tensor) else t
            self._real = Inputs(spread_rows(states).double(), t=first_time)
            self.device = states.device

    def kernel(self, key: Hashable, function: Callable[..., Any], may_trace: bool = True) -> Kernel:
        """The kernel of a function of nodes, which `key` tells from others."""
        if key not in self._made:
            self._made[key] = Kernel(function, self.backend, may_trace)
        return self._made[key]

    def on_nodes(
        self, name: str, function: Callable[..., Any], roles: str, among: str = "free", **options: Any
    ) -> RowFunction:
        """A torch function of the `Inputs` that `roles` spells, for use in a graph.

        Args:
            among: the states that it may be asked about: "free" ones, "ends" or "all".
        """
        if (name, function) not in self._made:
            examples = partial(self.examples, roles, among)
            self._made[name, function] = RowFunction(
                name, function, examples, self.untraced, device=self.device, **options
            )
        return self._made[name, function]

    def examples(self, roles: str, among: str = "free") -> list[Tensor]:
        """Rows of those `Inputs`, and of uniform random numbers for an "r"."""
        states = getattr(self, f"_{among}")
        assert self._real is not None
        given = self._choices._asdict() | {"t": states.new_tensor([self._real.t]), "r": _UNIFORM_DRAWS}
        return [states if role == "x" else cycled(given[role], states) for role in roles]

    @cached_property
    def _all(self) -> Tensor:
        assert self._real is not None
        drawn = self._domain.sample(_DRAWN_ROWS, torch.Generator().manual_seed(0))
        return self._domain.confined(torch.cat([self._real.x, drawn]))

    @cached_property
    def _free(self) -> Tensor:
        is_free = ~self._in_terminal_set(self._all)
        return self._all[is_free] if is_free.any() else self._all

    @cached_property
    def _ends(self) -> Tensor:
        for count in (16 * _DRAWN_ROWS, _DRAWN_IN_SEARCH_OF_ENDS):
            drawn = self._domain.sample(count, torch.Generator().manual_seed(0))
            further_out = torch.lerp(drawn.mean(0), drawn, 1.05)
            states = self._domain.confined(further_out)
            ends = states[self._domain.has_left(further_out) | self._in_terminal_set(states)]
            if len(ends):
                break
        return ends

    def _in_terminal_set(self, states: Tensor) -> Tensor:
        assert self._real is not None
        is_terminal = self.is_terminal
        if is_terminal is None:
            return torch.zeros(len(states), dtype=torch.bool)
        t = self._real.t
        return preferring_the_cpu(lambda device: is_terminal(states.to(device), t=t), self.device).cpu()


def preferring_the_cpu(work: Callable[[torch.device], Any], device: torch.device) -> Any:
    """Small work with the user's functions. It runs on their own device only if they hold tensors there."""
    try:
        return work(torch.device("cpu"))
    except (ValueError, RuntimeError):
        if device.type == "cpu":
            raise
    return work(device)
