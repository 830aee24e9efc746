"""An export or a picture replaces only what we wrote, and nobody has edited since."""

import json
from xml.etree import ElementTree

import matplotlib.image
import onnx
import pytest
from shipped import made

import torchrl_fe as fe
from torchrl_fe.cli.run_outputs import RECORD_FILE
from torchrl_fe.plots.figures import new_figure, save_figure

READERS = {
    "png": matplotlib.image.imread,
    "jpg": matplotlib.image.imread,
    "svg": ElementTree.parse,
    "onnx": onnx.checker.check_model,
}


def write(path):
    if path.suffix in (".c", ".h", ".onnx"):
        made("mesh").export(path.with_suffix(path.suffix.replace("h", "c")))
    else:
        save_figure(new_figure(1)[0], path)


@pytest.mark.parametrize("suffix", ["c", "h", "onnx", "png", "jpg", "svg", "pdf", "eps"])
def test_ours_is_replaced_until_it_is_edited(suffix, tmp_path):
    path = tmp_path / f"out.{suffix}"
    write(path)
    write(path)
    READERS.get(suffix, str)(path)
    ours = path.read_bytes()
    for edited in (ours + b"int my_interlock;\n", ours[:200] + bytes([ours[200] ^ 1]) + ours[201:]):
        path.write_bytes(edited)
        with pytest.raises(ValueError, match="has been edited since"):
            write(path)
        assert path.read_bytes() == edited


@pytest.mark.parametrize("suffix", ["png", "pdf", "svg"])
def test_a_users_own_figure_is_kept(suffix, tmp_path):
    path = tmp_path / f"thesis.{suffix}"
    fe.plot_policy(made("mesh")).savefig(path)
    with pytest.raises(ValueError, match="will not overwrite"):
        write(path)


def test_a_users_header_stops_the_whole_export(tmp_path):
    (tmp_path / "ctl.h").write_text("/* mine */")
    with pytest.raises(ValueError, match=r"will not overwrite .*ctl\.h"):
        write(tmp_path / "ctl.c")
    assert [path.name for path in tmp_path.iterdir()] == ["ctl.h"]


def test_the_line_ends_of_windows_are_no_edit(tmp_path):
    path = tmp_path / "ctl.c"
    write(path)
    path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    write(path)
    assert b"\r" not in path.read_bytes()


def test_a_sealed_record_is_still_json(tmp_path):
    path = tmp_path / "record.json"
    path.write_text(json.dumps({"seed": 0}, indent=2) + "\n")
    RECORD_FILE.seal(path)
    assert RECORD_FILE.is_in(path)
    assert json.loads(path.read_text())["seed"] == 0
