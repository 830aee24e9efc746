"""Runs the examples of the manual, page by page, as a reader would."""

import re
import runpy
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from torchrl_fe.cli import main

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r'^```(python|sh|toml)(?: title="([^"]+)")?\n(.*?)^```', re.M | re.S)

STATED = re.compile(r"^(\S.*?)  # -> (about )?(\[.*\]|-?\d+(?:\.\d+)?|True|False).*", re.M)


def require_stated(found, stated, about):
    np.testing.assert_allclose(np.asarray(found, float), stated, rtol=0.05 if about else 1e-4)


def write_the_files_that_pages_mention():
    random, angle, speed, rows = np.random.default_rng(0), np.pi, 0.0, []
    for step, torque in enumerate(random.uniform(-1, 1, 300).repeat(10)):
        rows.append((0.05 * step, angle, speed, torque, np.cos(angle), step // 500))
        angle, speed = angle + 0.05 * speed, speed + 0.05 * (np.sin(angle) + torque - 0.1 * speed)
    rig = pd.DataFrame(rows, columns=["time", "angle", "speed", "torque", "score", "trial"])
    rig.to_csv("rig.csv", index=False)
    speed, rows = 0.0, []
    for step, load in enumerate(random.normal(0, 0.3, 2000)):
        volts = np.clip(2.5 + 0.4 * (5 - speed) + random.normal(0, 0.3), 0, 5)
        rows.append((0.02 * step, speed, volts))
        speed += 0.1 * (2 * volts - speed + load)
    np.savetxt("motor.csv", rows, "%.4f", ",")
    log = rig.round({"torque": 0}).set_axis(["time", "obs_0", "obs_1", "action", "reward", "episode"], axis=1)
    log.to_csv("log.csv", index=False)
    log.to_parquet("monday.parquet")
    log.to_json("tuesday.jsonl.gz", orient="records", lines=True)


def run_command(arguments):
    with pytest.raises(SystemExit) as exit_:
        main(arguments)
    assert exit_.value.code == 0, arguments


@pytest.mark.parametrize(
    "page", [page for page in PAGES if BLOCK.search(page.read_text())], ids=lambda page: page.name
)
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_the_files_that_pages_mention()
    names = {"require_stated": require_stated}
    for language, title, code in BLOCK.findall(page.read_text()):
        source = Path(title or "example")
        source.write_text(STATED.sub(r"require_stated(\1, \3, about=bool('\2'))", code))
        if language == "toml":
            run_command(["run", str(source)])
        elif language == "python" and not title:
            names = runpy.run_path(str(source), names)
        elif language == "sh":  # pip, make and torchrun are for CI and tests/distributed to run
            for line in re.findall(r"^torchrl-fe (.*)", code.replace("\\\n", ""), re.M):
                run_command(shlex.split(line))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.M)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings
            ]


def test_the_reference_is_made_from_the_present_docstrings():
    made = runpy.run_path(str(ROOT / "docs/make_reference.py"))["reference"]()
    assert (ROOT / "docs/reference.md").read_text(encoding="utf-8") == made, "run make reference"
