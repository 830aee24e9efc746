"""The exam's runner, and that it fails a wrong answer. The papers themselves are too long for the suite."""

from types import SimpleNamespace

import pytest
from exam import runner
from exam.marking import OracleError, mark_seed, require
from exam.programs import worst_case_game

import torchrl_fe as fe


def test_the_runner_prints_each_seed_and_the_pass_rates(capsys):
    runner.main(["reading.chirp", "reading.odometer", "--seeds", "0", "2"])
    lines = capsys.readouterr().out.splitlines()
    assert lines[0].startswith("reading.chirp 0 pass")
    assert {"reading.chirp: 2 of 2", "reading.odometer: 2 of 2", "reading: 4 of 4"} <= set(lines)


def test_a_lost_row_fails(monkeypatch, capsys):
    read_log = fe.read_log
    monkeypatch.setattr(fe, "read_log", lambda *args, **options: range(len(read_log(*args, **options)) - 1))
    runner.main(["reading.chirp", "--seeds", "0", "1"])
    printed = capsys.readouterr().out
    assert "reading.chirp 0 FAIL" in printed
    assert "reading: 0 of 1" in printed


@pytest.mark.parametrize(("factor", "passes"), [(1, True), (1.01, False)])
def test_a_value_that_is_off_by_a_hundredth_fails(factor, passes, monkeypatch):
    solve_dp = fe.solve_dp

    def scaled(system):
        policy = solve_dp(system)
        return SimpleNamespace(act=policy.act, value=lambda x: factor * policy.value(x))

    monkeypatch.setattr(fe, "solve_dp", scaled)
    passed, detail = mark_seed(worst_case_game, 0)
    assert passed is passes, detail
    assert "value error" in detail


def test_a_refusal_fails():
    def refused(seed):
        raise fe.NotConverged("too slow")

    assert mark_seed(refused, 0) == (False, "raised NotConverged: too slow")


def test_a_wrong_oracle_stops_the_run():
    with pytest.raises(OracleError, match="Riccati"):
        mark_seed(lambda seed: require(False, "Riccati"), 0)


@pytest.mark.parametrize("paper", runner.PAPERS)
def test_every_paper_has_families(paper):
    assert runner.select(paper)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["writing"], "no paper 'writing'"),
        (["reading.chirp", "reading.chrip"], "no family 'chrip'"),
        (["reading", "--seeds", "3", "3"], "FIRST < STOP"),
    ],
)
def test_a_bad_request_is_refused_before_anything_runs(arguments, message, capsys):
    with pytest.raises(SystemExit):
        runner.main(arguments)
    printed = capsys.readouterr()
    assert message in printed.err
    assert not printed.out
