"""The code and tables of a whole controller."""

from typing import Any

import numpy as np

from torchrl_fe.export.c.logs import write_clone, write_voronoi
from torchrl_fe.export.c.mesh import write_compact, write_mesh
from torchrl_fe.export.c.safety import write_filter, write_safest
from torchrl_fe.export.c.source import LARGEST, Source, periods_or_zeros
from torchrl_fe.laws.action_table import ActionTable
from torchrl_fe.laws.clone import CloneLaw
from torchrl_fe.laws.controller import Controller
from torchrl_fe.laws.mesh import MeshLaw
from torchrl_fe.laws.safety import SafetyLaw
from torchrl_fe.laws.voronoi import VoronoiLaw

_WRITERS: dict[type, Any] = {
    MeshLaw: write_mesh,
    VoronoiLaw: write_voronoi,
    CloneLaw: write_clone,
    SafetyLaw: write_safest,
}
_OF_PRECISION = {
    "float32": {"MATH(name)": "name##f", "BITS_TYPE": "uint32_t", "EXPONENT_BITS": "UINT32_C(0x7f800000)"},
    "float64": {
        "MATH(name)": "name",
        "BITS_TYPE": "uint64_t",
        "EXPONENT_BITS": "UINT64_C(0x7ff0000000000000)",
    },
}


def program_of(controller: Controller, precision: str, table: ActionTable | None = None) -> Source:
    """All but the public functions. A compact `table` takes the place of the law, and never of a filter."""
    actions = controller.actions.cpu().numpy()
    if actions.dtype.kind in "iu" and (actions.astype(precision).astype(actions.dtype) != actions).any():
        raise ValueError("some actions are too large to be exact in float32; export with precision='float64'")
    memory = controller.memory
    dimension = controller.bounds.shape[1]
    source = Source(precision)
    source.define(
        **_OF_PRECISION[precision],
        TINY=1 / LARGEST,
        DIMENSION=dimension,
        OBSERVED=dimension if memory is None else memory.observed,
        MOST_AXES=dimension + 1,
        CHOICES=len(actions),
        NUMBERS=actions[0].size,
        HORIZON=float(controller.horizon or 0),
        STEPS_BACK=0 if memory is None else memory.steps,
        TAKES_MASK=controller.takes_mask,
        IS_CONTINUOUS=controller.is_continuous,
        IS_ROUNDED=controller.is_continuous and actions.dtype.kind != "f",
        HAS_FILTER=controller.filter is not None,
        FILTERS_ITSELF=not controller.takes_proposal,
    )
    source.piece("basics")
    if table is None:
        _WRITERS[type(controller.law)](source, controller)
    else:
        write_compact(source, controller, table)
    if controller.filter is not None:
        write_filter(source, controller, is_beside_its_set=table is None)
    if memory is not None:
        source.table("resting_action", memory.rest)
        source.table("observed_periods", periods_or_zeros(memory.periods))
        source.table("recalled_places", np.array(memory.kept or [memory.observed]) - memory.observed, "int16")
        source.piece("memory")
    source.piece("control", dimension + actions[0].size)
    return source
