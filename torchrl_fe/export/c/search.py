"""The search for neighbours in C, which is `pieces/neighbours.c` and its tables."""

import math
from typing import Any

import numpy as np

from torchrl_fe.export.c.forest import FAN, LEAF, build_forest
from torchrl_fe.export.c.source import Source
from torchrl_fe.geometry.neighbours import Neighbours, Search

# On a Cortex-M4, beyond what the estimate of the code round a search allows for it.
_CODE_BYTES = 400
_CODE_BYTES_OF_A_CALL = 200
_STACK_BYTES = 1024
_MOST_SHORT_ROWS = 2**16 - 1


class Searches:
    """Those of one controller, which all have one metric."""

    def __init__(self, source: Source, searches: list[Search]) -> None:
        self._source = source
        self._forests: dict[Any, tuple[int, dict[str, Any]]] = {}
        self._levels = 0
        most = max((len(each.among.points) for each in searches), default=0)
        self._row_type = "uint16" if most <= _MOST_SHORT_ROWS else "int32"

    def lines(self, search: Search, query_size: int, queries: str, rows: str, separations: str) -> list[str]:
        """A block that fills those two arrays."""
        among = search.among
        if search.points not in self._forests:
            self._forests[search.points] = len(among.members()), self._forest(among)
        trees, fields = self._forests[search.points]
        self._source.code_bytes += _CODE_BYTES_OF_A_CALL
        first = f"(i * {trees} + j) * {search.count}"
        results = f"{rows} + {first}, {separations} + {first}"
        return [
            f"for (int i = 0; i < {query_size // among.points.shape[1]}; i++) {{",
            "    struct forest forest;",
            *(f"    forest.{name} = {value};" for name, value in fields.items()),
            f"    for (int j = 0; j < {trees}; j++)",
            f"        search(&forest, j, {queries} + i * AXES, {search.count}, {results});",
            "}",
        ]

    def _forest(self, among: Neighbours) -> dict[str, Any]:
        source = self._source
        metric = among.metric
        weights = np.array(metric.weights)
        points = metric.wrap(among.points).cpu().numpy().astype(source.real)
        forest = build_forest(points, weights, [rows.cpu().numpy() for rows in among.members()])
        self._levels = max(self._levels, forest.levels)
        source.piece("neighbours", _CODE_BYTES, _STACK_BYTES)
        source.define(
            AXES=len(weights),
            FAN=FAN,
            LEAF=LEAF,
            NORM=0 if metric.norm == math.inf else metric.norm,
            WRAPS=metric.wraps,
            MOST_LEVELS=self._levels,
            ROW_TYPE=f"{self._row_type}_t",
            AXIS_WEIGHTS=source.table("axis_weights", weights),
        )
        if metric.wraps:
            source.define(AXIS_PERIODS=source.table("axis_periods", np.array(metric.periods)))
        return {
            "boxes": source.table("tree_boxes", forest.boxes),
            "children": source.table("tree_children", forest.children, "int32"),
            "points": source.table("tree_points", points[forest.rows].transpose(0, 2, 1)),
            "rows": source.table("tree_rows", forest.rows + 1, self._row_type),
            "levels": forest.levels,
        }
