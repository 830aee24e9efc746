"""Whether a feature touches any row of a scheme. One that does not is left out, so that it changes nothing."""

from collections.abc import Callable

from torch import Tensor

from torchrl_fe.bellman.rows import Rows
from torchrl_fe.bellman.table import on_any_rank
from torchrl_fe.methods.on_mesh.scheme import Scheme
from torchrl_fe.simulation.limits import LEAST_CLEARANCE, TOUCHING


def touches(
    scheme: Scheme, at_vertices: Callable[[float], Tensor], in_rows: Callable[[Rows], Tensor]
) -> bool:
    """Whether any flag is set at any time, for the vertices or for their rows. An interval is scanned."""
    return any(
        at_vertices(t).any()
        or on_any_rank(any(in_rows(rows).any() for _, rows in scheme.remade_table(t, actions).parts()))
        for actions in scheme.action_sets
        for t in scheme.times
    )


def has_a_binding_limit(scheme: Scheme) -> bool:
    """Whether any vertex breaks one, or any step from a vertex."""
    limits = scheme.limits
    if limits is None:
        return False
    return bool((limits.at_the_end(scheme.states, scheme.horizon or 0.0) < TOUCHING).any()) or touches(
        scheme,
        lambda t: limits.at(scheme.states, t) < TOUCHING,
        lambda rows: rows.notes[LEAST_CLEARANCE] < TOUCHING,
    )
