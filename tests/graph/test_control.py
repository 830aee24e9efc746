"""Loops, branches, stores, checks and calls, against plain Python and torch."""

import math

import pytest
import torch
from graph import pendulums
from graph.runners import uniform, with_each_emitter

from torchrl_fe.graph.control import call, repeat, require, store, when
from torchrl_fe.graph.kernel import Kernel, Whole
from torchrl_fe.graph.operations import FLAG, INTEGER, REAL
from torchrl_fe.graph.trees import graph_of, vector, where

ROWS = 37  # a multiple of no number of lanes, and more than any
NUMBERS = torch.arange(ROWS)


class Failed(Exception):
    """Its arguments are the name of a check and its witness."""


def failing(name):
    def explain(*witness):
        raise Failed(name, *(part.tolist() for part in witness))

    return explain


def failure_of(run, function, *arguments):
    with pytest.raises(Failed) as raised:
        run(function, *arguments)
    return raised.value.args


def untraced(x, function=torch.clone, is_pure=True):
    return call(lambda x: [function(x)], [x], [(x.kind, ())], is_pure)[0]


def recording(seen):
    def function(x):
        seen.append(x.tolist())
        return x

    return function


def waits_freely(run):
    """A GPU is not asked in each round which rows go on, or whether a check has failed."""
    return run.device == "cpu"


def collatz(number, most_steps):
    steps = 0
    while number != 1 and steps < most_steps:
        number = 3 * number + 1 if number % 2 else number // 2
        steps += 1
    return [number, steps]


@with_each_emitter
def test_a_row_keeps_its_state_once_it_stops(run):
    def function(start, most_steps):
        def step(_, state):
            number, steps = state
            return where((number & 1) == 1, 3 * number + 1, number >> 1), steps + 1

        return vector(repeat(most_steps, step, (start, 0), lambda state: state[0] != 1))

    for most_steps in (0, 1, 20):
        assert run(function, NUMBERS + 1, most_steps).tolist() == [
            collatz(n + 1, most_steps) for n in range(ROWS)
        ]


@with_each_emitter
def test_a_loop_ends_when_no_row_is_going(run):
    found = run(lambda n: repeat(2**62, lambda _, n: n + 5, n, lambda n: n < 20), NUMBERS)
    assert found.tolist() == [n if n >= 20 else 20 + n % 5 for n in range(ROWS)]


@with_each_emitter
def test_variables_that_begin_alike_change_together(run):
    def function(x):
        fibonacci = repeat(6, lambda _, pair: (pair[1], pair[0] + pair[1]), (x, x))
        swapped = repeat(3, lambda _, pair: pair[::-1], (x, 7))
        flag, counter = repeat(5, lambda number, state: (~state[0], number), (x > 3, 0))
        return *fibonacci, *swapped, flag, counter

    expected = 13 * NUMBERS, 21 * NUMBERS, torch.full([ROWS], 7), NUMBERS, NUMBERS <= 3, torch.full([ROWS], 4)
    assert all(map(torch.equal, run(function, NUMBERS), expected))


def nested(start, change=lambda x: x):
    def outer(number, total):
        total = repeat(
            3, lambda inner, total: change(total) + inner + number, total, lambda total: (total & 3) != 0
        )
        return when(
            (total & 1) == 0, lambda total: repeat(2, lambda _, total: change(total) + 3, total) + 1, total
        )

    return repeat(4, outer, start, lambda total: total < 30)


def nested_in_python(total):
    for number in range(4):
        if total >= 30:
            break
        for inner in range(3):
            if total % 4 == 0:
                break
            total += inner + number
        if total % 2 == 0:
            total += 7
    return total


@with_each_emitter
def test_masks_nest(run):
    assert run(nested, NUMBERS).tolist() == list(map(nested_in_python, range(ROWS)))


@with_each_emitter
def test_masks_nest_around_calls(run):
    assert run(lambda n: nested(n, untraced), NUMBERS).tolist() == list(map(nested_in_python, range(ROWS)))


@with_each_emitter
def test_a_count_may_be_computed_from_parameters_and_counters(run):
    def function(x, steps):
        def triangle(number, x):
            return repeat(number, lambda _, x: x + 1, x)

        return repeat(2 * steps, triangle, x)

    assert torch.equal(run(function, NUMBERS, 3), NUMBERS + sum(range(6)))


@pytest.mark.parametrize("count", [lambda n: n, lambda n: graph_of(n).table(NUMBERS)[2] + 1])
def test_a_count_that_the_host_cannot_know_is_refused(count):
    with pytest.raises(ValueError, match="count"):
        Kernel(lambda n: repeat(count(n), lambda _, x: x + 1, n))(NUMBERS)


@with_each_emitter
def test_a_branch_changes_only_its_rows(run):
    def function(x, least):
        return when(x >= least, lambda state: (state[0] * 2, True), (x, False))

    for least in (0, 35, ROWS):
        doubled, entered = run(function, NUMBERS, least)
        assert torch.equal(entered, least <= NUMBERS)
        assert torch.equal(doubled, NUMBERS * (1 + entered))


@with_each_emitter
def test_a_store_writes_only_going_rows_that_have_room(run):
    def function(start, record):
        def step(number, x):
            store(record, number, [x, number], mask=x != 2)
            store(record, number, [])
            return x + 1

        return repeat(3, step, start, lambda x: x < 35)

    for kept in (0, 5, 33, ROWS, ROWS + 3):
        memory = torch.full((5, 2, kept), -1.0, dtype=torch.float64)  # with a place to spare at each end
        expected = memory.clone()
        for row in range(min(kept, ROWS)):
            for number in range(3):
                if row + number < 35 and row + number != 2:
                    expected[1 + number, :, row] = torch.tensor([row + number, number])
        run(function, NUMBERS, Whole(memory[1:4]))
        assert torch.equal(memory, expected)


@with_each_emitter
def test_the_first_failure_of_the_first_failing_row_is_explained(run):
    def function(start, early, late):
        def step(number, x):
            require((start < late) | (number < 1), (vector([x, number]), vector([])), failing("late"))
            return x + 0.5

        require(start < early, (start,), failing("early"))
        return repeat(3, step, start, lambda x: x != 20)

    starts = NUMBERS.double()
    assert run(function, starts, ROWS, ROWS)[-1] == ROWS + 0.5
    assert failure_of(run, function, starts, 36, ROWS) == ("early", [36])
    assert failure_of(run, function, starts, 33, 33) == ("early", [33])
    assert failure_of(run, function, starts, 33, 4) == ("late", [[4.5, 1]], [[]])
    assert failure_of(run, function, starts, 33, 20) == ("late", [[21.5, 1]], [[]])  # row 20 never began


@with_each_emitter
def test_the_first_failure_wins_where_only_some_rows_enter_a_call(run):
    def function(x, early, late):
        def branch(x):
            y = untraced(x)
            require(y != late, (y,), failing("late"))
            return y

        require(x != early, (x,), failing("early"))
        return when(x >= 10, branch, x)

    assert failure_of(run, function, NUMBERS, 15, 15) == ("early", [15])
    assert failure_of(run, function, NUMBERS, 12, 15) == ("early", [12])
    assert failure_of(run, function, NUMBERS, 16, 15) == ("late", [15])


@with_each_emitter
def test_a_pure_call_sees_only_the_rows_that_entered(run):
    seen = []

    def function(x, least):
        return when(x >= least, lambda y: untraced(y, recording(seen)) + x + graph_of(x).row(), x)

    for least in (0, 30, ROWS):
        assert torch.equal(run(function, NUMBERS, least), NUMBERS.where(least > NUMBERS, 3 * NUMBERS))
    assert seen == [list(range(ROWS)), list(range(30, ROWS))]


@with_each_emitter
def test_an_impure_call_gets_every_row_once_a_round_and_none_after_a_failure(run):
    seen = []

    def function(x, bad):
        def step(_, x):
            require(x != bad, (x,), failing("bad"))
            untraced(x, recording(seen), is_pure=False)
            return x + 1

        return repeat(3, step, x, lambda x: x != 1)

    starts = torch.tensor([0, 1, 10])
    assert run(function, starts, -1).tolist() == [1, 1, 13]
    assert seen == [[0, 1, 10], [1, 1, 11], [1, 1, 12]]
    seen.clear()
    assert failure_of(run, function, starts, 11) == ("bad", [11])
    assert len(seen) == (1 if waits_freely(run) else 3)


@with_each_emitter
def test_values_of_each_kind_cross_a_call(run):
    def returning(x, absent, flag):
        assert absent is None
        return x.float().flip(1), x[:, 0].int(), ~flag

    def function(x):
        kept = x[0] * 3, x[1].long(), x[0] > 5
        results = call(returning, [x, None, x[1] > 50], [(REAL, (2,)), (INTEGER, ()), (FLAG, ())])
        return *kept, *results

    x = torch.stack([NUMBERS, NUMBERS + 30], 1).double()
    expected = x[:, 0] * 3, NUMBERS + 30, NUMBERS > 5, x.flip(1), NUMBERS, NUMBERS <= 20
    found = run(function, x)
    assert [each.dtype for each in found] == [each.dtype for each in expected]
    assert all(map(torch.equal, found, expected))


@with_each_emitter
def test_lanes_past_the_last_row_stay_in_bounds_after_a_call(run):
    table = uniform(3)

    def function(n):
        offset = n + 2**44  # this and the divisor are read back after the call
        divisor = n + 1
        same = untraced(n)
        return graph_of(n).table(table)[offset - same - 2**44 + 1], same.quotient(divisor)

    found, quotients = run(function, NUMBERS)
    assert torch.equal(found, table[1].expand(ROWS))
    assert not quotients.any()


@with_each_emitter
def test_a_rollout_is_that_of_torch(run):
    starts = 3 * uniform(ROWS, 2)
    table = pendulums.table_for(2)
    record = torch.full((6, 2, ROWS), math.nan, dtype=torch.float64)
    found = run(pendulums.rollout, starts, 6, 0.2, Whole(table), Whole(record))
    expected = pendulums.rollout_in_torch(starts, 6, 0.2, table)
    assert 0 < record[-1, 0].isnan().sum() < ROWS
    torch.testing.assert_close((*found, record), expected, rtol=0, atol=1e-13, equal_nan=True)
