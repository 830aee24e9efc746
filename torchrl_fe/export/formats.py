"""Writes the format that a name ends in."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from torchrl_fe.export.c.interface import Interface
from torchrl_fe.export.calls import Calls
from torchrl_fe.export.compacting import Decide, Tabulator
from torchrl_fe.export.precision import require_float32_suits_the_actions, require_float32_suits_the_states
from torchrl_fe.laws.action_table import ActionTable
from torchrl_fe.laws.clone import CloneLaw
from torchrl_fe.laws.controller import Controller
from torchrl_fe.support.options import as_count, refuse_options, require_choice
from torchrl_fe.support.outputs import FilePath, as_path, replacing, require_writable
from torchrl_fe.support.seals import sealed_kind

ONNX_FILE = sealed_kind("an ONNX controller", [".onnx"], ".onnx or .c")
C_FILE = sealed_kind("a C controller", [".c", ".h"], ".c")
# An export that does not hold the log keeps an outline of it, for `covers`.
_MOST_BYTES_OF_AN_OUTLINE = 4096
_SHARE_OF_AN_OUTLINE = 1 / 16  # of a budget
_MOST_LOSS = 0.25  # of the score, that a compact table may cost


class Budget(NamedTuple):
    """What a compact table needs of the policy."""

    max_bytes: int
    decide: Decide  # before any filter or mask
    score: Callable[[ActionTable | None], float] | None  # of the policy with that table, or as it is


def export(controller: Controller, path: FilePath, precision: str, budget: Budget | None) -> dict[str, Any]:
    """Returns what was written, and what it needs."""
    require_choice("precision", precision, ("float32", "float64"))
    is_c = as_path(path).suffix == ".c"
    require_writable(path, C_FILE if is_c else ONNX_FILE)
    if precision == "float32":
        require_float32_suits_the_states(controller)
        if is_c or controller.filter is not None or controller.memory is not None:
            require_float32_suits_the_actions(controller)
    if is_c:
        return _export_c(controller, as_path(path), precision, budget)
    from torchrl_fe.export.onnx.model import onnx_model  # it loads onnx

    refuse_options("applies only to C", max_bytes=budget)
    model = onnx_model(Calls(controller, controller.acting(None, False), precision))
    with replacing(path, ONNX_FILE) as draft:
        draft.write_bytes(model.SerializeToString())
    return {"files": [str(path)]}


def _export_c(controller: Controller, path: Path, precision: str, budget: Budget | None) -> dict[str, Any]:
    header_path = path.with_suffix(".h")
    require_writable(header_path, C_FILE)
    programs = _Programs(controller, path, precision, budget and as_count("max_bytes", budget.max_bytes))
    interface, cost = (programs.of(None), {}) if budget is None else _within(budget, controller, programs)
    files = interface.files()
    # The source goes first, since it is the one that refuses a header of another export.
    with replacing(header_path, C_FILE) as header, replacing(path, C_FILE) as code:
        code.write_bytes(files.code.encode())
        header.write_bytes(files.header.encode())
    source = interface.source
    sizes = {
        "table_bytes": source.table_bytes,
        "code_bytes": source.most_code_bytes,
        "stack_bytes": source.stack_bytes,
    }
    return {
        "files": [str(path), str(header_path)],
        **sizes,
        **cost,
        "covers_agreement": programs.covers_agreement,
    }


class _Programs:
    """Of one controller, with or without a compact table."""

    covers_agreement = 1.0  # of the latest

    def __init__(self, controller: Controller, path: Path, precision: str, max_bytes: int | None) -> None:
        self._controller = controller
        self._path = path
        self._precision = precision
        room = _MOST_BYTES_OF_AN_OUTLINE if max_bytes is None else _SHARE_OF_AN_OUTLINE * max_bytes
        self._outline_size = int(min(room, _MOST_BYTES_OF_AN_OUTLINE)) // (4 if precision == "float32" else 8)

    def of(self, table: ActionTable | None) -> Interface:
        controller = self._controller
        if table is not None or isinstance(controller.law, CloneLaw):
            outline, self.covers_agreement = controller.coverage.in_outline(self._outline_size)
            controller = controller._replace(coverage=outline)
        policy = controller.acting(table, self._precision == "float32")
        return Interface(self._path, Calls(controller, policy, self._precision))


def _flash_of(interface: Interface) -> int:
    return interface.source.table_bytes + interface.source.most_code_bytes


def _within(budget: Budget, controller: Controller, programs: _Programs) -> tuple[Interface, dict[str, Any]]:
    """The full controller if it fits, and otherwise a compact table, with what that costs."""
    interface = programs.of(None)
    table = None
    cost: dict[str, Any] = {"is_compact": False, "agreement": 1.0}
    if _flash_of(interface) > budget.max_bytes:
        tabulator = Tabulator(controller, budget.decide)
        table, interface = _finest(tabulator, programs, budget.max_bytes)
        cost = {"is_compact": True, "cells": table.mesh.cells, "agreement": tabulator.agreement(table)}
        if budget.score is None and (regret := tabulator.regret(table)) > _MOST_LOSS:
            raise ValueError(
                f"by the policy's own Q, a table of {budget.max_bytes} bytes loses {regret:.0%} of what the policy "
                "gains over acting at random; raise max_bytes, or give score= to have it judged in a simulator"
            )
    if budget.score is not None:
        full = cost["full_score"] = budget.score(None)
        cost["score"] = full if table is None else budget.score(table)
        if table is not None and not abs(cost["score"] - full) <= _MOST_LOSS * abs(full):  # it may be a cost
            raise ValueError(
                f"a table of {budget.max_bytes} bytes scores {cost['score']:.4g} where the policy scores {full:.4g}; "
                "raise max_bytes, or solve on fewer cells"
            )
    return interface, cost


def _finest(tabulator: Tabulator, programs: _Programs, max_bytes: int) -> tuple[ActionTable, Interface]:
    """That fits, with its code. The code of a larger table may be a little longer."""
    least = _flash_of(programs.of(tabulator.table(0)))
    if max_bytes < least:
        raise ValueError(
            f"max_bytes is {max_bytes}, but this controller needs at least {least}, for its code and any safety "
            "filter; a safety filter is never approximated"
        )
    entry_bytes = max_bytes - least
    while True:
        table = tabulator.table(max(entry_bytes, 0))
        interface = programs.of(table)
        if _flash_of(interface) <= max_bytes:
            return table, interface
        entry_bytes = min(entry_bytes, table.nbytes) - (_flash_of(interface) - max_bytes)
