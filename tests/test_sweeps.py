"""`[sweep]` in a config, and `run --set`."""

import json
import runpy
import shutil
from pathlib import Path

import pandas as pd
import pytest

import torchrl_fe as fe
from torchrl_fe.cli import main, sweeping
from torchrl_fe.cli.config import read_study
from torchrl_fe.cli.run_sources import text_key
from torchrl_fe.plots.sweep import plot_sweep

CONFIGS = Path(__file__).parent.parent / "configs"
LINE = 'algorithm = "hjb"\nsource = {system = "line", dt = 0.05}\nevaluation.steps = 30\n'


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(text, *settings, status=0):
        Path("job.toml").write_text(text)
        with pytest.raises(SystemExit) as exit_:
            main(["run", "job.toml", "--out", "out", "--json", *(f"--set={each}" for each in settings)])
        printed = capsys.readouterr()
        assert exit_.value.code == status, printed.err
        return printed.err if status else json.loads(printed.out)

    return run


def test_each_row_is_what_the_library_gives_at_that_point(run):
    shutil.copy(CONFIGS / "theorems.py", ".")
    run(
        (CONFIGS / "theorem_voronoi.toml").read_text(),
        "sweep.seed=[3, 4]",
        "sweep.source.total_steps=[30, 3000]",
    )
    table = pd.read_csv("out/results.csv")
    assert len(table) == 8
    defined = runpy.run_path("theorems.py")
    system = defined["lipschitz"]()
    best = defined["best_of_all_sequences"](system.starts)
    for is_open, size, seed, loss in table.iloc[:, :3].join(table["loss"]).itertuples(index=False):
        policy = fe.fit_vrl(system.sample(size, seed), horizon=7, method="paper")
        x, total = system.starts, 0
        for t, planned in enumerate(policy.plan(x).actions.T):
            x, reward, _ = system.step(x, planned if is_open else policy.act(x, t))
            total = total + reward
        assert loss == pytest.approx(float((best - total).mean()))


def test_a_killed_sweep_runs_only_the_points_that_it_lacks(run, monkeypatch):
    learned = []

    def dying(config, *arguments, learn=sweeping.learn, **options):
        learned.append(config.options["cells"])
        if len(learned) == 3:
            raise SystemExit(137)
        return learn(config, *arguments, **options)

    monkeypatch.setattr(sweeping, "learn", dying)
    config = LINE + "sweep.options.cells = [4, 8, 12, 16]"
    run(config, status=137)
    assert run(config)["resumed"] == 2
    assert len(learned) == 5
    assert pd.read_csv("out/results.csv")["vertices"].tolist() == [5, 9, 13, 17]
    assert run(config, "evaluation.steps=3")["resumed"] == 0


def test_a_point_that_fails_loses_no_other(run):
    assert "1 of 2 points failed" in run(
        LINE + '[sweep]\n"options.method" = ["paper", "=best"]', "options.cells=8", status=1
    )
    table = pd.read_csv("out/results.csv")
    assert table["options.method"].tolist() == ["paper", "'=best"]
    assert table["mean_return"].isna().tolist() == table["error"].notna().tolist() == [False, True]


def test_an_edited_table_is_kept(run):
    run(LINE + "sweep.options.cells = [4, 8]")
    run(LINE + "sweep.options.cells = [4, 8, 6]")
    table = Path("out/results.csv")
    table.write_text(table.read_text() + "my note\n")
    assert "will not overwrite" in run(LINE + "sweep.options.cells = [4]", status=1)
    assert table.read_text().endswith("my note\n")


def test_setting_the_swept_key_gives_one_whole_run(run):
    record = run(LINE + "sweep.options.cells = [4, 8]", "options.cells=6", "options.method=paper")
    assert (record["report"]["vertices"], record["report"]["method"]) == (7, "paper")


@pytest.mark.parametrize(
    ("more", "setting", "message"),
    [
        ("sweep.seed = 3", "seed2=1", "needs a list"),
        ("sweep.seed = [1, 1]", "seed2=1", "different values"),
        ("sweep.seed = [0, -1]", "options.cells=4", "at {'seed': -1}"),
        ('sweep.seed = [0, 1]\nplot.x = "cells"', "options.cells=4", "swept keys"),
        ("", "cells", "key=value"),
        ("", "algorithm.name=1", "no table"),
        ("", "evaluation.open_loop=true", "needs the plan"),
    ],
)
def test_a_fault_is_named_before_any_work(run, more, setting, message):
    assert message in run(LINE + more, setting, status=1)
    assert not Path("out").exists()


@pytest.mark.parametrize("path", sorted(CONFIGS.glob("theorem_*.toml")), ids=lambda path: path.stem)
def test_the_theorems_configs_are_sweeps(path):
    assert len(read_study(path).points) >= 10


def test_a_band_spans_the_seeds():
    rows = [{"n": n, "seed": seed, "loss": n + 3.0 * seed} for n in (1, 2) for seed in (0, 1)]
    (panel,) = plot_sweep(rows, {"seed": [0, 1], "n": [1, 2]}, None, "loss").axes
    assert panel.lines[0].get_xydata().tolist() == [[1, 2.5], [2, 3.5]]
    assert set(map(tuple, panel.collections[0].get_paths()[0].vertices)) == {(1, 1), (1, 4), (2, 2), (2, 5)}


def test_runs_with_no_finite_result_are_counted_in_the_figure():
    rows = [{"n": 1, "loss": 1.0}, {"n": 2, "loss": float("inf")}, {"n": 3, "error": "no"}]
    (panel,) = plot_sweep(rows, {"n": [1, 2, 3]}, None, "loss").axes
    assert panel.get_title().startswith("2 of 3 runs")


def test_an_infinite_result_reaches_the_table(run):
    Path("best.py").write_text("def best(x):\n    return 1e308 + 0 * x[:, 0]\n")
    run(LINE + 'evaluation.optimum = "best.py:best"\nsweep.options.cells = [4, 8]')
    assert pd.read_csv("out/results.csv")["loss"].tolist() == [float("inf")] * 2


def test_a_stated_default_that_changes_the_starts_runs_the_points_again(run):
    config = LINE + "sweep.options.cells = [4, 8]"
    run(config)
    assert run(config, "evaluation.episodes=100")["resumed"] == 0


def test_a_change_inside_a_folder_changes_the_key(tmp_path):
    (tmp_path / "job.toml").write_text('algorithm = "vrl"\nsource.log = "dataset"')
    config = read_study(tmp_path / "job.toml").points[0].config
    (tmp_path / "dataset/data").mkdir(parents=True)
    keys = set()
    for contents in ("one", "other"):
        (tmp_path / "dataset/data/main_data.hdf5").write_text(contents)
        keys.add(text_key(config, tmp_path))
    assert len(keys) == 2


def test_a_missing_log_loses_no_other_point(run):
    Path("here.csv").write_text("obs,action,reward,next_obs\n0,0,1,1\n1,0,0,0\n")
    run('algorithm = "vrl"\nsweep.source.log = ["here.csv", "gone.csv"]', status=1)
    assert pd.read_csv("out/results.csv")["error"].isna().tolist() == [True, False]


def test_cutting_a_run_off_is_neither_a_gain_nor_a_loss(run):
    Path("walk.py").write_text(
        "import torchrl_fe as fe\n"
        "box = fe.Box([0], [50], 'wall', integer=[0])\n"
        "walk = fe.System(lambda x, u: (x - u[:, None], -1.0, x[:, 0] - u <= 0), [0, 1], box, 1, starts=[[40]])\n"
        "def best(x):\n    return -x[:, 0]\n"
    )
    config = 'algorithm = "dp"\nsource.system = "walk.py:walk"\nevaluation.optimum = "walk.py:best"\n'
    run(config + "sweep.evaluation.steps = [10, 100]")
    table = pd.read_csv("out/results.csv")
    assert table["mean_return"].tolist() == [-10, -40]
    assert table["loss"].tolist() == [0, 0]
