"""Exported C on small processors: as C++, within its stated sizes on a Cortex-M4, and running on an AVR."""

import re
import subprocess

import numpy as np
import pytest
import torch
from compiled import CORTEX_M4, STRICT, WARNINGS, build, flash_and_stack, needs, run_c
from shipped import agree, asked, inputs_for, log, made

import torchrl_fe as fe

OF_EACH_LAW = [
    *("tree", "vector actions", "limits", "curved bound", "periodic trend", "safe set"),
    *(f"version 2/{name}" for name in ("clone_network", "voronoi_allowed", "guarded_history")),
]
AVR = ["avr-gcc", "-mmcu=atmega328p", "-Os"]
SKETCH = """
#include <avr/interrupt.h>
#include <avr/pgmspace.h>
#include <avr/sleep.h>
#include <math.h>
#include <string.h>
#include "ctl.h"
static const float states[][CTL_STATE_SIZE] PROGMEM = {%s};
static void put(char letter) { while (!(UCSR0A & 1 << UDRE0)) {} UDR0 = letter; }
static void put_bytes(const void *bytes, int count) {
    for (int i = 0; i < 2 * count; i++)
        put("0123456789abcdef"[((const unsigned char *)bytes)[i / 2] >> (i %% 2 ? 0 : 4) & 15]);
}
int main(void) {
    UCSR0B = 1 << TXEN0;
    for (unsigned row = 0; row < sizeof states / sizeof *states; row++) {
        float state[CTL_STATE_SIZE], found[2 + CTL_ACTION_SIZE] = {0};
        memcpy_P(state, states[row], sizeof state);
        found[0] = ctl_act(state, found + 2);
        found[1] = ctl_covers(state);
        put('<'); put_bytes(found, sizeof found); put('>'); put('\\n');
    }
    cli(); sleep_mode();
}
"""


@needs("c++")
@pytest.mark.parametrize("name", OF_EACH_LAW)
def test_it_compiles_as_cpp(name, tmp_path):
    made(name).export(tmp_path / "ctl.c")
    build(["c++", "-x", "c++", "-std=c++11", *WARNINGS, "-O2", "-c", "ctl.c"], tmp_path)
    symbols = subprocess.run(["nm", "ctl.o"], cwd=tmp_path, capture_output=True, text=True).stdout
    assert " T ctl_act\n" in symbols


@needs(CORTEX_M4[0])
@pytest.mark.parametrize("precision", ["float32", "float64"])
@pytest.mark.parametrize("name", OF_EACH_LAW)
def test_it_keeps_to_its_stated_stack_and_flash_on_a_cortex_m4(name, precision, tmp_path):
    report = made(name).export(tmp_path / "ctl.c", precision=precision)
    for level in ("-O0", "-O2", "-Os"):
        flash, stack = flash_and_stack(tmp_path / "ctl.c", level)
        assert stack <= report["stack_bytes"]
        assert level == "-O0" or flash <= report["table_bytes"] + report["code_bytes"]


@needs(CORTEX_M4[0])
def test_the_pendulum_fits_in_32_kb_within_1_percent_of_its_return(tmp_path):
    problem, path = fe.systems.pendulum(), tmp_path / "swing.c"
    policy = fe.solve_hjb(problem, 128)
    report = policy.export(
        path, max_bytes=32_000, score=lambda each: fe.check(each, problem.replace(starts=None)).earned.mean()
    )
    assert report["is_compact"]
    assert report["score"] != report["full_score"]
    assert report["score"] == pytest.approx(report["full_score"], rel=0.01)
    for level in ("-O2", "-Os"):
        assert 30_000 < flash_and_stack(path, level)[0] <= 32_000
    x = problem.domain.sample(20_000, torch.Generator().manual_seed(5))
    assert agree(run_c(path, state=x)[1], policy.act(x)).mean() == pytest.approx(
        report["agreement"], abs=0.003
    )
    assert report["agreement"] > 0.99


@needs("avr-gcc", "simavr")
@pytest.mark.parametrize(
    ("name", "max_bytes"),
    [
        *((name, None) for name in ("mesh", "tree", "ruled out", "bound with a jump", "guarded")),
        *((f"version 2/{name}", None) for name in ("clone_network", "voronoi_jumps", "steps_integer")),
        ("vector actions", 9000),
    ],
)
def test_it_runs_on_an_arduino_uno_with_its_tables_in_flash(name, max_bytes, tmp_path):
    chip = "atmega1284p" if name == "guarded" else "atmega328p"  # a filter that flies needs more than 32 KB
    compiler = ["avr-gcc", f"-mmcu={chip}", "-Os"]
    policy, path = made(name), tmp_path / "ctl.c"
    policy.export(path, max_bytes=max_bytes)
    states = inputs_for(policy, 40)["state"]
    rows = ["{" + ", ".join(f"{number!r}f" for number in row) + "}" for row in states.tolist()]
    (tmp_path / "main.c").write_text(SKETCH % ", ".join([*rows, "{NAN}"]))
    build([*compiler, *STRICT, "-c", "ctl.c"], tmp_path)
    sections = subprocess.run(
        ["avr-size", "-A", "ctl.o"], cwd=tmp_path, capture_output=True, text=True
    ).stdout
    assert not re.search(r"^\.(data|bss|rodata)\S*\s+[1-9]", sections, re.MULTILINE)
    build([*compiler, "-std=gnu99", "main.c", "ctl.o", "-lm", "-o", "main.elf"], tmp_path)
    ran = subprocess.run(
        ["simavr", "-m", chip, "-f", "16000000", "main.elf"],
        cwd=tmp_path,
        capture_output=True,
        timeout=60,
    )
    printed = re.findall(r"<(\w+)>", (ran.stdout + ran.stderr).decode())
    found = np.stack([np.frombuffer(bytes.fromhex(each), np.float32) for each in printed])
    _, actions, covered = run_c(path, flags=["-O0"], state=states)
    assert found[:, 0].tolist() == [0] * len(states) + [2]
    assert found[:, 1].tolist() == [*covered, 0]
    assert agree(found[:-1, 2:], actions).mean() >= 0.95


@needs("avr-gcc", "simavr")
def test_tables_that_a_large_avr_cannot_reach_give_a_status_and_no_action(tmp_path):
    made("mesh").export(tmp_path / "ctl.c")
    (tmp_path / "main.c").write_text(SKETCH % "{0}")
    ballast = "".join(f'const char {name}[32700] __attribute__((progmem)) = "{name}";\n' for name in "ab")
    (tmp_path / "ballast.c").write_text(ballast)
    build(["avr-gcc", "-mmcu=atmega1284p", "-Os", *STRICT, "-c", "ctl.c"], tmp_path)
    build(
        ["avr-gcc", "-mmcu=atmega1284p", "-Os", "-std=gnu99", "main.c", "ballast.c", "ctl.o", "-lm"], tmp_path
    )
    command = ["simavr", "-m", "atmega1284p", "-f", "16000000", "a.out"]
    ran = subprocess.run(command, cwd=tmp_path, capture_output=True, timeout=60)
    (printed,) = re.findall(r"<(\w+)>", (ran.stdout + ran.stderr).decode())
    assert np.frombuffer(bytes.fromhex(printed), np.float32).tolist() == [5, 0, 0]


@needs("avr-gcc")
@pytest.mark.parametrize(
    ("name", "precision", "reason"),
    [("mesh", "float64", "only a float"), ("deep tree", "float32", "max_bytes")],
)
def test_what_an_avr_cannot_run_fails_to_compile_with_the_reason(name, precision, reason, tmp_path):
    made(name).export(tmp_path / "ctl.c", precision=precision)
    done = subprocess.run([*AVR, "-std=c99", "-c", "ctl.c"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode
    assert reason in done.stderr


@needs("cc")
@pytest.mark.parametrize(
    ("name", "max_bytes"),
    [
        ("continuous with a horizon", 4000),
        ("tree", 2000),
        ("paper", 3000),
        ("deep tree", 2000),
        ("guarded log", 26_000),
    ],
)
def test_the_compact_table_that_is_scored_is_the_one_in_c(name, max_bytes, tmp_path):
    policy, path, scored = made(name), tmp_path / "ctl.c", []
    report = policy.export(path, max_bytes=max_bytes, score=lambda each: scored.append(each) or 0)
    assert report["is_compact"]
    assert report["table_bytes"] + report["code_bytes"] <= max_bytes
    inputs = inputs_for(policy)
    _, actions, covered = run_c(path, **inputs)
    assert agree(actions, asked(scored[1].act, inputs)).mean() > 0.98
    assert not torch.equal(asked(scored[1].act, inputs), asked(scored[0].act, inputs))
    assert (covered == policy.covers(inputs["state"]).numpy()).mean() > 2 * report["covers_agreement"] - 1.02


@needs("cc")
def test_a_compact_table_obeys_a_mask(tmp_path):
    def allowed(x):
        return torch.stack([x[:, 0] > -0.5, x[:, 1] > 0, x[:, 0] < 0.5], 1)

    policy = fe.fit_vrl(log(np.float32, False), gamma=0.9, neighbours=16, allowed=allowed)
    path = tmp_path / "ctl.c"
    assert policy.export(path, max_bytes=8000)["is_compact"]
    x = inputs_for(policy)["state"] / 2
    mask = allowed(torch.from_numpy(x))
    actions = run_c(path, state=x, allowed=mask)[1]
    assert mask[torch.from_numpy(actions) == policy.actions].all()
    assert agree(actions, policy.act(x, allowed=allowed)).mean() > 0.85


@needs("cc")
def test_a_compact_table_keeps_within_bounds(tmp_path):
    actions = fe.Interval(0, lambda x: 0.3 + (x[:, 0] > 0.513).double())
    system = fe.System(lambda x, u: (0.5 * x, u, False), actions, fe.Box([0], [1], "wall"), 0.9)
    assert fe.solve_dp(system, 2000).export(tmp_path / "ctl.c", max_bytes=1200)["is_compact"]
    states = np.linspace(0.5, 0.5129, 200)
    assert run_c(tmp_path / "ctl.c", state=states)[1].max() <= np.float32(0.3)


@pytest.mark.parametrize(
    ("name", "file", "options", "message"),
    [
        ("mesh", "c.c", {"max_bytes": 100}, "needs at least"),
        ("mesh", "c.onnx", {"max_bytes": 9999}, "applies only to C"),
        ("mesh", "c.c", {"score": len}, "applies only with max_bytes"),
        ("limits", "c.c", {"max_bytes": 3000}, "would not keep its hard limits"),
        ("guarded", "c.c", {"max_bytes": 5000}, "safety filter is never approximated"),
    ],
)
def test_a_budget_that_cannot_be_met_is_refused(name, file, options, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        made(name).export(tmp_path / file, **options)
    assert not list(tmp_path.iterdir())
