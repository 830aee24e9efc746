"""Writes the format that a name ends in."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torchrl_fe.export.c.interface import Interface
from torchrl_fe.export.c.program import program_of
from torchrl_fe.export.c.source import Source
from torchrl_fe.export.compacting import Decide, Tabulator
from torchrl_fe.export.precision import require_float32_suffices
from torchrl_fe.laws.action_table import ActionTable
from torchrl_fe.laws.controller import Controller
from torchrl_fe.support.options import as_count, refuse_options, require_choice
from torchrl_fe.support.outputs import FileKind, FilePath, as_path, replacing, require_writable, starts_as

# The first fields of the message are the version of the format and the name of its producer.
ONNX_FILE = FileKind(
    "an ONNX controller", ".onnx".__eq__, ".onnx or .c", starts_as(rb"\x08.\x12\ntorchrl_fe")
)
C_FILE = FileKind(
    "a C controller", (".c", ".h").__contains__, ".c", starts_as(rb"/\* Written by torchrl_fe ")
)
# What a budget keeps for code. The tests hold a Cortex-M4's below these.
_CODE_BYTES = 4096
_COMPACT_CODE_BYTES = 1024


class Budget(NamedTuple):
    """What a compact table needs of the policy."""

    max_bytes: int
    decide: Decide  # before any filter or mask
    score: Callable[[ActionTable | None], float] | None  # of the policy with that table, or as it is


def export(controller: Controller, path: FilePath, precision: str, budget: Budget | None) -> dict[str, Any]:
    """Returns what was written, and what it needs."""
    require_choice("precision", precision, ("float32", "float64"))
    if as_path(path).suffix == ".c":
        return _export_c(controller, path, precision, budget)
    from torchrl_fe.export.onnx.model import onnx_model  # it loads onnx

    require_writable(path, ONNX_FILE)
    refuse_options("applies only to C", max_bytes=budget)
    model = onnx_model(controller, precision)
    with replacing(path, ONNX_FILE) as draft:
        draft.write_bytes(model.SerializeToString())
    return {"files": [str(path)]}


def _export_c(
    controller: Controller, path: FilePath, precision: str, budget: Budget | None
) -> dict[str, Any]:
    paths = as_path(path), as_path(path).with_suffix(".h")
    for each in (path, paths[1]):
        require_writable(each, C_FILE)
    if precision == "float32":
        require_float32_suffices(controller)
    source = program_of(controller, precision)
    cost: dict[str, Any] = {}
    if budget is not None:
        source, cost = _within(budget, controller, precision, source)
    interface = Interface(paths[0], controller, source)
    with replacing(paths[0], C_FILE) as code, replacing(paths[1], C_FILE) as header:
        code.write_text(interface.code(), encoding="utf-8")
        header.write_text(interface.header(), encoding="utf-8")
    sizes = {"table_bytes": source.table_bytes, "stack_bytes": interface.stack_bytes}
    return {"files": list(map(str, paths)), **sizes, **cost}


def _within(
    budget: Budget, controller: Controller, precision: str, full: Source
) -> tuple[Source, dict[str, Any]]:
    """The full controller if it fits, and otherwise a compact table, with what that costs."""
    max_bytes = as_count("max_bytes", budget.max_bytes)
    source = full
    table = None
    cost: dict[str, Any] = {"is_compact": False, "agreement": 1.0}
    if full.table_bytes + _CODE_BYTES > max_bytes:
        tabulator = Tabulator(controller, budget.decide)
        smallest = tabulator.table(0)
        is_plain = controller.filter is None and controller.memory is None
        least = program_of(controller, precision, smallest).table_bytes
        least += _COMPACT_CODE_BYTES if is_plain else _CODE_BYTES
        if max_bytes < least:
            reason = "" if controller.filter is None else ", since a safety filter is never approximated"
            raise ValueError(f"max_bytes is {max_bytes}, but this controller needs at least {least}{reason}")
        table = tabulator.table(
            (max_bytes - least) // 2 * 2 + smallest.entries.numel() * smallest.bits // 16 * 2
        )
        source = program_of(controller, precision, table)
        cost = {"is_compact": True, "cells": table.mesh.cells, "agreement": tabulator.agreement(table)}
    if budget.score is not None:
        cost["full_score"] = budget.score(None)
        cost["score"] = cost["full_score"] if table is None else budget.score(table)
    return source, cost
