"""Compiles an exported C controller with a driver that reads calls from its input."""

import re
import shutil
import subprocess

import numpy as np
import pytest

STRICT = ["-std=c99", "-pedantic", "-Wall", "-Wextra", "-Werror", "-Wshadow", "-Wdouble-promotion"]
SANITIZED = ["-fsanitize=undefined,float-cast-overflow", "-fno-sanitize-recover=all"]
UNTOUCHED = -777
DRIVER = """
#include <stdio.h>
#include "{name}.h"
int main(void) {{
    {real} row[{width}], action[{numbers}], memory[99] = {{0}};
    unsigned char allowed[{width}];
    while (fread(row, sizeof row, 1, stdin)) {{
        for (int i = 0; i < {width}; i++) allowed[i] = row[i] > 0;
        for (int i = 0; i < {numbers}; i++) action[i] = {untouched};
        printf("%d", {name}_{function}({arguments}, action));
        for (int i = 0; i < {numbers}; i++) printf(" %.17g", (double)action[i]);
        printf("\\n");
    }}
    (void)memory, (void)allowed;
    return 0;
}}
"""


def needs(compiler):
    return pytest.mark.skipif(not shutil.which(compiler), reason=f"needs {compiler}")


def run_c(path, function="act", flags=("-O1",), remembers=False, **inputs):
    """The statuses and actions for rows of `inputs`, which are given in the order of the function's parameters."""
    header = path.with_suffix(".h").read_text()
    real = "double" if "const double *" in header else "float"
    blocks = {name: np.reshape(np.asarray(rows, float), (len(rows), -1)) for name, rows in inputs.items()}
    starts = np.cumsum([0, *(block.shape[1] for block in blocks.values())])
    forms = {"t": "row[{}]", "allowed": "allowed + {}"}
    arguments = [
        forms.get(name, "row + {}").format(start) for name, start in zip(blocks, starts, strict=False)
    ]
    driver = DRIVER.format(
        name=path.stem,
        real=real,
        function=function,
        width=starts[-1],
        untouched=UNTOUCHED,
        numbers=re.search(r"_ACTION_SIZE (\d+)", header)[1],
        arguments=", ".join(arguments + ["memory"] * remembers),
    )
    (path.parent / "driver.c").write_text(driver)
    command = ["cc", *STRICT, *SANITIZED, *flags, path.name, "driver.c", "-lm", "-o", "driver"]
    compiled = subprocess.run(command, cwd=path.parent, capture_output=True, text=True)
    assert compiled.returncode == 0, compiled.stderr[:3000]
    rows = np.hstack(list(blocks.values())).astype(np.float64 if real == "double" else np.float32)
    ran = subprocess.run([path.parent / "driver"], input=rows.tobytes(), capture_output=True)
    assert ran.returncode == 0, ran.stderr.decode()
    found = np.loadtxt(ran.stdout.decode().splitlines(), ndmin=2)
    return found[:, 0].astype(int), found[:, 1:]
