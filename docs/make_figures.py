"""Draws the tutorials' pictures, by running their code."""

import contextlib
import re
import shutil
import tempfile
from pathlib import Path

DOCS = Path(__file__).resolve().parent

if __name__ == "__main__":
    for page in sorted(DOCS.glob("tutorial-*.md")):
        code = "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S))
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            exec(code, {})
            for picture in Path().glob("*.png"):
                shutil.copy(picture, DOCS / "figures")
