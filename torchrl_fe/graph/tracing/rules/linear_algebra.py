"""Products of matrices, distances, and small linear systems."""

import math
from typing import Any

import numpy as np
from torch import Tensor

from torchrl_fe.graph.nodes import Node
from torchrl_fe.graph.tracing.memory import UNKNOWN, Codes
from torchrl_fe.graph.tracing.refusals import MOST_OPERATIONS, TOO_LARGE, Untraceable
from torchrl_fe.graph.tracing.row_graph import row_graph_of
from torchrl_fe.graph.tracing.rules.formulas import add_product, choose
from torchrl_fe.graph.tracing.rules.reductions import Line, dot, norm
from torchrl_fe.graph.tracing.rules.step import Rule, Step

Matrix = list[Line]  # by rows

_MOST_PRODUCTS = 3 * MOST_OPERATIONS  # in the three rows of a trial


def _product(step: Step, a: Tensor, b: Tensor) -> Codes:
    if math.prod(step.shape) * a.shape[-1] > _MOST_PRODUCTS:
        raise Untraceable(TOO_LARGE)
    symbols = step.symbols
    graph = symbols.graph
    rows = symbols.codes(a)
    columns = symbols.codes(b)
    if b.ndim > 1:
        rows = rows[..., None, :]
        columns = columns.swapaxes(-1, -2)[..., None, :, :]

    def on_lines(row: Line, column: Line) -> Line:
        return [graph.cast(graph.operand(dot(row, column)), step.dtype)]

    return symbols.along(on_lines, rows, columns)[..., 0]


def _add_product(step: Step, bias: Tensor, a: Tensor, b: Tensor, beta: float = 1, alpha: float = 1) -> Codes:
    symbols = step.symbols
    products = _product(step, a, b)
    if not beta:
        return symbols.each(lambda product: product * alpha, products)
    return symbols.each(lambda product, bias: product * alpha + bias * beta, products, symbols.codes(bias))


def _cross(step: Step, a: Tensor, b: Tensor, dim: int = -1) -> Codes:
    def on_lines(a: Line, b: Line) -> Line:
        return [a[n - 2] * b[n - 1] - a[n - 1] * b[n - 2] for n in range(3)]

    lines = [np.moveaxis(step.symbols.codes(factor), dim, -1) for factor in (a, b)]
    return np.moveaxis(step.symbols.along(on_lines, *lines), -1, dim)


def _distances(step: Step, a: Tensor, b: Tensor, order: float = 2, mode: Any = None) -> Codes:
    def on_lines(a: Line, b: Line) -> Line:
        return [norm([one - other for one, other in zip(a, b, strict=True)], order)]

    symbols = step.symbols
    return symbols.along(on_lines, symbols.codes(a)[..., None, :], symbols.codes(b)[..., None, :, :])


def _square(entries: Line) -> Matrix:
    size = math.isqrt(len(entries))
    return [entries[start : start + size] for start in range(0, len(entries), size)]


def _flat(codes: Codes) -> Codes:
    return codes.reshape(*codes.shape[:-2], -1)


def _eliminate(rows: Matrix) -> Node:
    """Make them upper triangular, in place and with partial pivoting. Gives whether the swaps were odd."""
    is_odd = rows[0][0].graph.constant(False)
    for top in range(len(rows)):
        for other in range(top + 1, len(rows)):
            swaps = rows[other][top].abs() > rows[top][top].abs()
            is_odd ^= swaps
            for column in range(top, len(rows[top])):
                upper, lower = rows[top][column], rows[other][column]
                rows[top][column] = lower.where(swaps, upper)
                rows[other][column] = upper.where(swaps, lower)
        pivot = rows[top][top]
        for row in rows[top + 1 :]:
            factor = -row[top] / pivot.where(pivot != 0, 1.0)
            for column in range(top + 1, len(row)):
                row[column] = add_product(row[column], factor, rows[top][column])
    return is_odd


def _substituted(rows: Matrix, order: range) -> Line:
    """The solution of a triangular system, whose right side is its last column."""
    found: dict[int, Node] = {}
    for place in order:
        rest = rows[place][-1]
        for column, value in found.items():
            rest = add_product(rest, -rows[place][column], value)
        found[place] = rest / rows[place][place]
    return [found[place] for place in range(len(rows))]


def _augmented(matrix: Line, side: Line) -> Matrix:
    return [[*row, entry] for row, entry in zip(_square(matrix), side, strict=True)]


def _solution(matrix: Line, side: Line) -> Line:
    """A singular matrix excludes its row."""
    rows = _augmented(matrix, side)
    _eliminate(rows)
    for place, row in enumerate(rows):
        row_graph_of(row[place]).require(row[place] != 0)
    return _substituted(rows, range(len(rows))[::-1])


def _solved(step: Step, formula: Any, matrices: Codes, sides: Codes, left: bool = True) -> Codes:
    """Column by column, since the columns may be the rows of the batch."""
    if not left:
        return _solved(step, formula, matrices.swapaxes(-1, -2), sides.swapaxes(-1, -2)).swapaxes(-1, -2)
    return step.symbols.along(formula, _flat(matrices)[..., None, :], sides.swapaxes(-1, -2)).swapaxes(-1, -2)


def _no_errors(step: Step, matrices: Tensor) -> Codes:
    return step.symbols.wholes(np.zeros(matrices.shape[:-2], int))


def _solve(step: Step, a: Tensor, b: Tensor, left: bool = True, check_errors: bool = False) -> list[Any]:
    sides = step.symbols.codes(b)
    if b.ndim == 1 or b.shape == a.shape[:-1]:
        sides = sides[..., None]
    return [
        _solved(step, _solution, step.symbols.codes(a), sides, left),
        UNKNOWN,
        UNKNOWN,
        _no_errors(step, a),
    ]


def _inverse(step: Step, a: Tensor, check_errors: bool = False) -> list[Codes]:
    identity = step.symbols.codes(a.new_ones(a.shape[-1]).diag())
    return [_solved(step, _solution, step.symbols.codes(a), identity), _no_errors(step, a)]


def _solve_triangular(
    step: Step, a: Tensor, b: Tensor, upper: bool, left: bool = True, unitriangular: bool = False
) -> Codes:
    def formula(matrix: Line, side: Line) -> Line:
        rows = _augmented(matrix, side)
        for place, row in enumerate(rows if unitriangular else ()):
            row[place] = row[place].graph.constant(1.0)
        return _substituted(rows, range(len(rows))[:: -1 if upper == left else 1])

    return _solved(step, formula, step.symbols.codes(a), step.symbols.codes(b), left)


def _determinant(step: Step, a: Tensor) -> Codes:
    def formula(matrix: Line) -> Line:
        rows = _square(matrix)
        sign = choose(_eliminate(rows), -1.0, 1.0)
        return [math.prod((row[place] for place, row in enumerate(rows)), start=sign)]

    return step.symbols.along(formula, _flat(step.symbols.codes(a)))


def _cholesky(step: Step, a: Tensor, upper: bool = False, check_errors: bool = False) -> list[Codes]:
    """A matrix that is not positive definite excludes its row."""
    graph = step.symbols.graph

    def formula(matrix: Line) -> Line:
        rows = _square(matrix)
        for place, row in enumerate(rows):
            for column in range(place + 1):
                rest = row[column] - dot(row[:column], rows[column][:column])
                row[column] = rest.sqrt() if column == place else rest / rows[column][column]
            graph.require(row[place] > 0)
            row[place + 1 :] = [graph.constant(0.0)] * (len(rows) - place - 1)
        return [entry for row in rows for entry in row]

    codes = step.symbols.codes(a)
    factors = step.symbols.along(formula, _flat(codes.swapaxes(-1, -2) if upper else codes)).reshape(a.shape)
    return [factors.swapaxes(-1, -2) if upper else factors, _no_errors(step, a)]


RULES: dict[str, Rule] = {
    **dict.fromkeys(("mm", "bmm", "mv", "dot"), _product),
    **dict.fromkeys(("addmm", "baddbmm", "addmv"), _add_product),
    "linalg_cross": _cross,
    **dict.fromkeys(("_cdist_forward", "_euclidean_dist"), _distances),
    "_linalg_solve_ex": _solve,
    "linalg_inv_ex": _inverse,
    "linalg_solve_triangular": _solve_triangular,
    "_linalg_det": _determinant,
    "linalg_cholesky_ex": _cholesky,
}
