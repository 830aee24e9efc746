"""The rules of docs/architecture.md about what may import what."""

import re
from pathlib import Path

import torchrl_fe

PACKAGE = Path(torchrl_fe.__file__).parent


def imported_by(folder):
    sources = (path.read_text() for path in (PACKAGE / folder).rglob("*.py") if path.name != "__main__.py")
    return {
        name
        for source in sources
        for name in re.findall(r"^\s*from torchrl_fe\.([\w.]+) import", source, re.M)
    }


def test_kernels_import_nothing_else():
    assert {name.split(".")[0] for name in imported_by("kernels")} == {"kernels"}


def test_methods_do_not_import_each_other():
    for method in ("vrl", "hjb", "ferl"):
        names = imported_by(f"methods/{method}")
        assert {name.split(".")[1] for name in names if name.startswith("methods.")} == {method}


def test_nothing_imports_the_command_line():
    for folder in PACKAGE.iterdir():
        if folder.is_dir() and folder.name != "cli":
            assert not [name for name in imported_by(folder.name) if name.startswith("cli")], folder.name
