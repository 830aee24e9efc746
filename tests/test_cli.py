import json
import subprocess
import sys

import matplotlib.image
import numpy as np
import pandas as pd
import pytest

import torchrl_fe as fe
from torchrl_fe.cli import main

CORRIDOR = """obs_0,action,reward,next_obs_0,terminated
0,=right,0,1,0
1,=right,1,2,1
0,$\\left$,0,0,0
1,$\\left$,0,0,0
"""


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    """Runs the command line in a scratch folder, and gives what it printed."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "log.csv").write_text(CORRIDOR)

    def run(line, status=0):
        with pytest.raises(SystemExit) as exit_:
            main(line.split())
        printed = capsys.readouterr()
        assert exit_.value.code == status, printed.err
        return printed.err if status else json.loads(printed.out) if "--json" in line else printed.out

    return run


def test_from_a_log_to_actions_and_a_picture(command, tmp_path):
    assert command("fit log.csv -o p --gamma 0.5 --json")["log"]["transitions"] == 4
    (tmp_path / "states.csv").write_text("obs_0\n0\n1\n")
    assert command("act p states.csv --json") == {
        "actions": ["=right"] * 2,
        "values": pytest.approx([0.5, 1]),
    }
    assert command("act p 0.2") == "'=right\n"
    assert command("inspect p --json")["gamma"] == 0.5
    assert "terminations: 1" in command("inspect log.csv")
    command("plot p -o p.png")
    assert matplotlib.image.imread("p.png").std() > 0.05


def test_named_columns_and_evaluation_match_the_library(command):
    data = fe.collect("MountainCar-v0", 500)
    columns = {"p": data.states[:, 0], "v": data.states[:, 1], "push": data.actions, "gain": data.rewards}
    pd.DataFrame(columns | {"trial": data.episodes}).to_csv("rig.csv", index=False)
    command(
        "fit rig.csv -o p --state p,v --action push --reward gain --episode trial --horizon 5 --method paper"
    )
    result = command("evaluate p --env MountainCar-v0 --episodes 3 --json")
    assert (result["returns"], result["stopped_by_horizon_or_max_steps"]) == ([-5] * 3, 3)
    assert command("act p -0.5,0") == f"{fe.load('p').act([-0.5, 0]).item()}\n"


def test_the_range_of_an_actuator_is_stated_by_an_option_or_a_config(command, tmp_path):
    random = np.random.default_rng(0)
    level, valve = random.uniform(-1, 1, (2, 600))
    columns = {"obs": level, "action": valve, "next_obs": 0.9 * level + 0.1 * valve, "reward": -(level**2)}
    pd.DataFrame(columns).to_csv("tank.csv", index=False)
    config = 'algorithm = "vrl"\n[source]\nlog = "tank.csv"\n[options]\nactions = { low = -2, high = 3 }'
    (tmp_path / "tank.toml").write_text(config)
    command("fit tank.csv -o p --no-estimate --action-range -2,3")
    command("run tank.toml --out out")
    for path in ("p", "out/policy.safetensors"):
        assert [float(end) for end in fe.load(path).action_limits] == [-2, 3]
    assert "two numbers" in command("fit tank.csv -o p --action-range 3", status=1)


def test_a_config_writes_a_policy_a_figure_and_a_record(command, tmp_path):
    config = 'algorithm = "vrl"\nseed = 3\n[source]\nsystem = "car_on_the_hill"\ntotal_steps = 20000\n'
    (tmp_path / "car.toml").write_text(config)
    record = command("run car.toml --out out --json")
    assert record.items() < json.loads((tmp_path / "out/record.json").read_text()).items()
    assert (record["seed"], record["results"]["episodes"]) == (3, 289)
    assert 0.3 < record["results"]["mean_return"] < 0.3569
    assert fe.load("out/policy.safetensors").gamma == 0.95
    assert matplotlib.image.imread("out/policy.png").std() > 0.05
    for addition, message in (("[options]\ngama = 0.9", "gama"), ("steps = 5", "source.steps")):
        (tmp_path / "car.toml").write_text(config + addition)
        assert message in command("run car.toml", status=1)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("fit missing.csv -o p", "missing.csv"),
        ("fit log.csv -o log.csv", "overwrite"),
        ("fit -o log.csv tuesday.csv", "will not overwrite log.csv"),
        ("fit log.csv -o c.onnx", "not a name for a policy"),
        ("fit log.csv -o p --no-estimate --estimate-steps 5", "--estimate-steps does not apply"),
        ("inspect log.csv --at 1", "--at does not apply to a log"),
        ("fit log.csv -o p --gamma 2", "gamma"),
        ("fit log.csv -o p --reward money", "money"),
        ("act log.csv 0", "damaged"),
        ("run log.csv", "TOML"),
    ],
)
def test_errors_take_one_line(command, tmp_path, line, message):
    error = command(line, status=1)
    assert message in error
    assert error.count("\n") == 1
    assert (tmp_path / "log.csv").read_text() == CORRIDOR


def test_importing_the_package_loads_no_heavy_library():
    code = "import sys, torchrl_fe; torchrl_fe.Box; print(*{name.split('.')[0] for name in sys.modules})"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert "torch" in loaded.split()
    assert not {"numba", "pandas", "matplotlib", "gymnasium", "typer", "pydantic"} & set(loaded.split())


def test_run_prints_its_check_and_no_bound_that_reads_as_accuracy(command, tmp_path):
    (tmp_path / "c.toml").write_text(LINE)
    printed = command("run c.toml --out out")
    assert "it promises" in printed
    assert "error_bound" not in printed
    assert (tmp_path / "out" / "check.png").exists()


def test_a_config_may_name_the_users_own_problem(command, tmp_path):
    (tmp_path / "mine.py").write_text("import torchrl_fe as fe\nwalk = fe.systems.line(gamma=0.5)\n")
    (tmp_path / "walk.toml").write_text(
        'algorithm = "hjb"\nsource.system = "mine.py:walk"\noptions.cells = 16\n'
        "evaluation = {starts = [[0.5]], lookahead = true}"
    )
    record = command("run walk.toml --json")
    assert record["results"]["mean_return"] == pytest.approx(2 * 0.5**0.5)
    assert matplotlib.image.imread("runs/walk/trajectories.png").std() > 0.05


def test_ferl_from_a_log_and_from_a_config(command, tmp_path):
    assert command("fit log.csv -o p --algorithm ferl --cells 2 --json")["policy"]["kind"] == "mesh"
    assert command("act p 1 --json")["actions"] == ["=right"]
    assert "--horizon does not apply" in command("fit log.csv -o p --algorithm ferl --horizon 3", status=1)
    (tmp_path / "c.toml").write_text(
        'algorithm = "ferl"\nsource = {system = "line", total_steps = 5000}\noptions.cells = 16\n'
        "evaluation.starts = [[0.5]]"
    )
    assert command("run c.toml --json")["results"]["mean_return"] == pytest.approx(2 * 0.3**0.5)
    for name in ("coverage", "learning"):
        assert matplotlib.image.imread(f"runs/c/{name}.png").std() > 0.05


def test_trust_from_the_command_line(command, tmp_path):
    (tmp_path / "rules.py").write_text("def left(x):\n    return (x > -9) & (x.new_tensor([1, 0]) > 0)\n")
    assert command("fit log.csv -o p --allowed rules.py:left --json")["held_out"]["estimated_return"] == 0
    assert "--allowed" in command("act p 1", status=1)
    decision = command("inspect p --at 9 --allowed rules.py:left --json")
    assert (decision["action"], decision["outside_the_data"]) == ("$\\left$", True)
    assert decision["action =right"]["rows"] == [1]
    assert command("inspect log.csv --sparsity --json")["sparsity"]["estimate"] == pytest.approx(1, abs=1e-4)


def test_no_command_overwrites_a_file_of_another_kind(command, tmp_path):
    code = "def r(x, u, next_x):\n    return x[:, 0]\n"
    (tmp_path / "goal.py").write_text(code)
    command("fit log.csv -o p")
    for line in (
        "fit log.csv --reward goal.py:r -o goal.py",
        "export p -o log.csv",
        "plot p -o p",
        "export p -o p",
    ):
        assert "will not overwrite" in command(line, status=1)
    assert ((tmp_path / "goal.py").read_text(), (tmp_path / "log.csv").read_text()) == (code, CORRIDOR)


@pytest.mark.parametrize(
    "line",
    [
        "act p 0 --t 1",
        "inspect p --sparsity",
        "inspect p --state obs_0",
        "inspect p --allowed rules.py:left",
        "plot p -o p.png --coverage --t 1",
    ],
)
def test_a_flag_that_would_do_nothing_is_refused(command, line):
    command("fit log.csv -o p --no-estimate")
    assert "does not apply" in command(line, status=1)


def test_fit_offers_every_setting_and_passes_it_on(command):
    settings = (
        "--neighbours 1 --weighting uniform --scale 4 --periods 9 --norm 1 --support 2 --no-merge-repeats"
    )
    command(
        f"fit log.csv -o p {settings} --displacement --no-trend --penalty 0 --horizon 3 --max-sweeps 9 --tol 1"
    )
    stored = fe.load("p").settings
    assert stored["metric"] == {"weights": [0.25], "periods": [9], "norm": 1}
    assert list(stored["averaging"].values())[:4] == [1, True, 0, 2]
    assert (stored["horizon"], fe.load("p").site_trend_coefficients.any()) == (3, False)
    assert command("fit log.csv -o p --scale std --json")["policy"]["report"]["scale"] == [0.5]


LINE = 'algorithm = "hjb"\nsource.system = "line"\noptions.cells = 8\n'
FROM_THE_LOG = 'algorithm = "vrl"\nsource.log = "log.csv"\n'


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (LINE + "source.total_steps = 5", "source.total_steps does not apply"),
        (LINE + "evaluation = {episodes = 3, starts = [[0.5]]}", "not both"),
        (LINE + 'evaluation = {env = "CartPole-v1", steps = 3}', "apply only to scoring in a system"),
        (FROM_THE_LOG + "source.dt = 0.1", "source.dt does not apply"),
        (FROM_THE_LOG + "evaluation.episodes = 3", "needs an env or a system"),
        (
            'algorithm = "vrl"\nsource = {system = "car_on_the_hill", total_steps = 9, dt = 1.0}',
            "needs an equation",
        ),
    ],
)
def test_a_config_key_that_would_do_nothing_is_refused(command, tmp_path, config, message):
    (tmp_path / "c.toml").write_text(config)
    assert message in command("run c.toml", status=1)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_the_files_of_a_run_belong_together(command, tmp_path):
    config, out = tmp_path / "c.toml", tmp_path / "out"
    config.write_text(LINE + "plot.axes = [5]")
    command("run c.toml --out out", status=1)
    assert list(contents(out)) == ["policy.safetensors"]
    config.write_text('algorithm = "ferl"\nsource = {system = "line", total_steps = 500}\noptions.cells = 4')
    command("run c.toml --out out")
    first = contents(out)
    assert "coverage.png" in first
    config.write_text(LINE + "plot.axes = [5]")
    command("run c.toml --out out", status=1)
    assert contents(out) == first
    config.write_text(LINE)
    record = command("run c.toml --out out --json")
    assert sorted(f"out/{name}" for name in contents(out)) == sorted(record["files"])
    (out / "learning.png").write_bytes(first["learning.png"])  # now the user's own
    command("run c.toml --out out")
    assert contents(out)["learning.png"] == first["learning.png"]
    (tmp_path / "ferl.toml").write_text('algorithm = "ferl"\nsource = {system = "line", total_steps = 500}')
    assert "which no run drew" in command("run ferl.toml --out out", status=1)
    (out / "record.json").write_text('{"mine": 1}')
    before = contents(out)
    assert "will not overwrite" in command("run c.toml --out out", status=1)
    assert contents(out) == before


@pytest.mark.parametrize("changed", [None, "goal.py", "log.csv"])
def test_a_killed_run_resumes_only_if_its_log_and_its_code_are_the_same(
    command, tmp_path, monkeypatch, changed
):
    (tmp_path / "goal.py").write_text("def r(x, u, next_x):\n    return 1 * x[:, 0]\n")
    (tmp_path / "c.toml").write_text(
        'algorithm = "ferl"\ncheckpoint_seconds = 0\n'
        'source = {log = "log.csv", total_steps = 40, options = {reward = "goal.py:r"}}'
    )
    with monkeypatch.context() as patch:
        patch.setattr(fe.FERL, "coverage", lambda _: sys.exit(9))
        command("run c.toml --out out", status=9)
    if changed:
        (tmp_path / changed).write_text((tmp_path / changed).read_text().replace("1", "2", 1))
    assert ("resumed_from" in command("run c.toml --out out --json")["report"]) == (changed is None)
    assert not list(tmp_path.glob("out/checkpoint*"))


def test_fit_gives_its_verdict_first_and_the_listing_on_request(command):
    data = fe.collect("CartPole-v1", 2000, policy=lambda x: (x[:, 2] + 0.3 * x[:, 3] > 0).long(), epsilon=0.2)
    columns = {f"obs_{axis}": column for axis, column in enumerate(data.states.T)}
    frame = pd.DataFrame(columns | {"action": data.actions, "reward": data.rewards, "episode": data.episodes})
    frame.loc[500, "obs_1"] = 999
    frame.to_csv("rig.csv", index=False)
    lines = command("fit rig.csv -o p").splitlines()
    assert lines[0].startswith(f"Chosen: {fe.load('p').report['chosen']}")
    assert lines[1].startswith(f"Verdict against the log's controller: {fe.load('p').report['verdict']}.")
    assert len(lines) < 9
    assert "state_ranges" in command("fit log.csv -o p --details")
    assert list(command("inspect rig.csv --json")["diagnosis"]) == ["closed_loop", "outliers"]
