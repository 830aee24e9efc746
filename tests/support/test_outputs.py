"""An output replaces only a file of its own kind, whole or not at all."""

import os
import stat
import subprocess
import sys

import pytest

import torchrl_fe as fe
from torchrl_fe.plots import save_figure


def learner():
    return fe.FERL(fe.Box([0], [1], "wall"), [0], 0.9, 4)


def policy():
    return fe.solve_hjb(fe.systems.line(), 4)


def checkpoint(path):
    fe.solve_hjb(fe.systems.line(), 4, checkpoint=fe.Checkpoint(path, seconds=0))


def picture(path):
    save_figure(fe.plot_policy(policy(), resolution=4), path)


WRITERS = {
    "policy": (".safetensors", lambda path: policy().save(path)),
    "learner": (".safetensors", lambda path: learner().save(path)),
    "checkpoint": (".safetensors", checkpoint),
    "onnx": (".onnx", lambda path: policy().export(path)),
    "picture": (".png", picture),
}
every_writer = pytest.mark.parametrize("kind", WRITERS)


@every_writer
def test_only_a_file_of_the_same_kind_is_replaced(kind, tmp_path):
    suffix, write = WRITERS[kind]
    path = tmp_path / f"out{suffix}"
    others = [b"obs,action,reward\n0,1,2\n"]
    for name, (other_suffix, other) in WRITERS.items():
        if name != kind:
            other(tmp_path / f"{name}{other_suffix}")
            others.append((tmp_path / f"{name}{other_suffix}").read_bytes())
    for content in others:
        path.write_bytes(content)
        with pytest.raises(ValueError, match="will not overwrite"):
            write(path)
        assert path.read_bytes() == content
    path.write_bytes(b"")  # as tempfile leaves it
    write(path)
    first = path.stat().st_ino
    write(path)
    assert path.stat().st_ino != first or kind == "checkpoint"  # which may take the old number again


@pytest.mark.parametrize("suffix", [".png", ".jpg", ".svg", ".pdf", ".eps"])
def test_each_picture_format_is_recognised_as_ours(suffix, tmp_path):
    from PIL import Image

    path = tmp_path / f"figure{suffix}"
    picture(path)
    picture(path)
    if suffix == ".svg":
        path.write_text('<?xml version="1.0"?><svg/>')
    else:
        Image.new("RGB", (4, 4)).save(path)
    with pytest.raises(ValueError, match="will not overwrite"):
        picture(path)


@every_writer
def test_a_read_only_file_and_a_pipe_are_refused(kind, tmp_path):
    suffix, write = WRITERS[kind]
    locked, pipe = tmp_path / f"locked{suffix}", tmp_path / f"pipe{suffix}"
    write(locked)
    locked.chmod(0o444)
    os.mkfifo(pipe)
    for path, cause in ((locked, "read-only"), (pipe, "not an ordinary file")):
        with pytest.raises(ValueError, match=cause):
            write(path)
    assert stat.S_ISFIFO(pipe.stat().st_mode)


@every_writer
def test_a_name_that_promises_another_format_is_refused(kind, tmp_path):
    for name in {"c.onnx", "c.csv", "c.png"} - {f"c{WRITERS[kind][0]}"}:
        with pytest.raises(ValueError, match="is not a name for"):
            WRITERS[kind][1](tmp_path / name)
    with pytest.raises(ValueError, match=r"end it in \.onnx"):
        policy().export(tmp_path / "c.xyz")
    assert not os.listdir(tmp_path)


@every_writer
def test_a_tilde_is_the_home_folder(kind, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    suffix, write = WRITERS[kind]
    write(f"~/out{suffix}")
    assert os.listdir(tmp_path) == ["home"]
    assert os.listdir(tmp_path / "home") == [f"out{suffix}"]
    if kind == "policy":
        assert fe.load("~/out.safetensors").act([0.9]) == 1


def test_a_new_file_follows_the_umask_and_a_replaced_one_keeps_its_mode(tmp_path):
    path = tmp_path / "policy"
    (tmp_path / "plain").touch()
    policy().save(path)
    assert path.stat().st_mode == (tmp_path / "plain").stat().st_mode
    path.chmod(0o640)
    policy().save(path)
    assert stat.S_IMODE(path.stat().st_mode) == 0o640


def test_what_a_killed_writer_left_goes_at_the_next_save_but_a_living_ones_stays(tmp_path):
    code = (
        "import os, sys, torchrl_fe as fe\n"
        "os.fsync = lambda _: (print(flush=True), sys.stdin.read())\n"
        "fe.FERL(fe.Box([0], [1], 'wall'), [0], 0.9, 4).save('learner')"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code], cwd=tmp_path, **pipes) as writer:
        writer.stdout.readline()
        unfinished = set(os.listdir(tmp_path))
        policy().save(tmp_path / "policy")
        assert unfinished
        assert set(os.listdir(tmp_path)) == unfinished | {"policy"}
        writer.kill()
    policy().save(tmp_path / "policy")
    assert os.listdir(tmp_path) == ["policy"]
