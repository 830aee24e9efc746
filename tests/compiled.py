"""Compiles an exported C controller with a driver that reads calls from its input."""

import re
import shutil
import subprocess

import numpy as np
import pytest

WARNINGS = ["-pedantic", "-Wall", "-Wextra", "-Werror", "-Wshadow", "-Wdouble-promotion"]
STRICT = ["-std=c99", *WARNINGS]
SANITIZED = ["-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"]
CORTEX_M4 = ["arm-none-eabi-gcc", "-mcpu=cortex-m4", "-mthumb", "-mfloat-abi=hard", "-mfpu=fpv4-sp-d16"]
UNTOUCHED = -777
DRIVER = """
#include <stdio.h>
#include "{name}.h"
int main(void) {{
    {real} row[{width}], action[{numbers}], memory[99] = {{0}};
    unsigned char allowed[{width}];
    while (fread(row, sizeof row, 1, stdin)) {{
        for (int i = 0; i < {width}; i++) allowed[i] = row[i] > 0 ? 7 : 0;
        for (int i = 0; i < {numbers}; i++) action[i] = {untouched};
        printf("%d", {name}_covers(row{memory}));
        printf(" %d", {name}_{function}({arguments}{memory}, action));
        for (int i = 0; i < {numbers}; i++) printf(" %.17g", (double)action[i]);
        printf("\\n");
    }}
    (void)memory, (void)allowed;
    return 0;
}}
"""


def needs(*programs):
    return pytest.mark.skipif(not all(map(shutil.which, programs)), reason=f"needs {' and '.join(programs)}")


def build(command, folder):
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[:3000]


def run_c(path, function="act", flags=("-O2", *SANITIZED), **inputs):
    """The statuses, actions and `covers` for rows of `inputs`, given in the order of the function's parameters."""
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
        arguments=", ".join(arguments),
        memory=", memory" * ("_MEMORY_SIZE" in header),
    )
    (path.parent / "driver.c").write_text(driver)
    build(["cc", *STRICT, *flags, path.name, "driver.c", "-lm", "-o", "driver"], path.parent)
    rows = np.hstack(list(blocks.values())).astype(np.float64 if real == "double" else np.float32)
    ran = subprocess.run(
        [path.parent / "driver"],
        input=rows.tobytes(),
        capture_output=True,
        env={"ASAN_OPTIONS": "detect_leaks=0"},
    )
    assert ran.returncode == 0, ran.stderr.decode()
    found = np.loadtxt(ran.stdout.decode().splitlines(), ndmin=2)
    return found[:, 1].astype(int), found[:, 2:], found[:, 0].astype(bool)


def flash_and_stack(path, level):
    """On a Cortex-M4. The stack is that of all its functions at once, which no chain of calls exceeds."""
    build([*CORTEX_M4, *STRICT, level, "-fstack-usage", "-c", path.name], path.parent)
    sizes = subprocess.run(["size", path.with_suffix(".o")], capture_output=True, text=True, check=True)
    text, data, zeroed = map(int, sizes.stdout.splitlines()[1].split()[:3])
    assert data == zeroed == 0
    return text, sum(map(int, re.findall(r"\t(\d+)\t", path.with_suffix(".su").read_text())))
