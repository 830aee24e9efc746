"""Every public call and command, on a small input and on a large one. Each is timed warm, commands from their start."""

import logging
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import harness
import numpy as np
import pandas as pd
import torch

import torchrl_fe as fe

SIZES = {  # rows of a log, cells on each of two axes, states in a batch
    "small": (2_000, 32, 100),
    "large": (200_000, 256, 100_000),
}


def tank_step(x, u):
    flow = 0.3 * (x[:, 0] - x[:, 1])
    moved = torch.stack([x[:, 0] + 0.1 * (u - flow), x[:, 1] + 0.1 * (flow - 0.3 * x[:, 1])], 1)
    return moved.clamp(0, 4), -(x[:, 1] - 1.5).abs(), False


def tank_log(rows, device):
    """Episodes of 100 steps, in which each random action is kept for five."""
    episodes = rows // 100
    generator = torch.Generator().manual_seed(0)
    actions = torch.randint(3, (episodes, 20), generator=generator).repeat_interleave(5, 1) / 2
    run = fe.rollout(actions, tank_step, 3 * torch.rand(episodes, 2, generator=generator).double())
    fields = run.states[:, :-1], run.actions, run.rewards, run.states[:, 1:]
    numbers = torch.arange(episodes).repeat_interleave(100)
    return fe.Transitions(*(field.flatten(0, 1) for field in fields), episodes=numbers, device=device)


def calls_on_a_log(rows, batch, folder, device):
    data = tank_log(rows, device)
    box = fe.Box([0, 0], [4, 4], "wall")
    starts = box.sample(batch, torch.Generator().manual_seed(0)).to(device)
    columns = torch.column_stack([data.episodes, data.states, data.actions, data.rewards]).cpu().numpy()
    frame = pd.DataFrame(columns, columns=["episode", "obs_0", "obs_1", "action", "reward"])
    frame.to_csv(folder / "log.csv", index=False)
    frame.to_parquet(folder / "log.parquet")
    np.savetxt(folder / "states.csv", starts.cpu().numpy(), delimiter=",")
    policy = fe.fit_vrl(data, neighbours=16)
    policy.save(folder / "planner.safetensors")
    return {
        "read_log, CSV": partial(fe.read_log, folder / "log.csv"),
        "pandas.read_csv, which only parses": partial(pd.read_csv, folder / "log.csv"),
        "read_log, Parquet": partial(fe.read_log, folder / "log.parquet"),
        "collect": partial(fe.collect, "CartPole-v1", rows),
        "diagnose": partial(fe.diagnose, data),
        "identify": partial(fe.identify, data),
        "fit_vrl": partial(fe.fit_vrl, data),
        "fit_vrl, the planner alone": partial(fe.fit_vrl, data, neighbours=16),
        "learn_ferl, from a log": partial(fe.learn_ferl, data),
        "estimate_return": partial(fe.estimate_return, data, policy=policy),
        "certify": partial(fe.certify, data, starts, horizon=20, lipschitz_dynamics=1, lipschitz_reward=1),
        "sparsity": partial(fe.sparsity, data, box),
        "act, from a log": partial(policy.act, starts),
        "covers": partial(policy.covers, starts),
        "explain": partial(policy.explain, starts),
        "plan, 20 steps": partial(policy.plan, starts, 20),
        "save": partial(policy.save, folder / "planner.safetensors"),
        "load": partial(fe.load, folder / "planner.safetensors"),
        "export to C, from a log": partial(policy.export, folder / "planner.c"),
        "export to ONNX, from a log": partial(policy.export, folder / "planner.onnx"),
        "plot_policy, from a log": lambda: fe.plot_policy(policy).savefig(folder / "planner.png"),
    }


def calls_on_a_mesh(cells, batch, folder, device):
    problem = fe.systems.pendulum()
    policy = fe.solve_hjb(problem, cells, device=device)
    starts = problem.domain.sample(batch, torch.Generator().manual_seed(0)).to(device)
    gusty = fe.systems.pendulum(gusts=0.3)
    in_gusts = fe.solve_hjb(gusty, cells, device=device)
    tanks = fe.System(tank_step, [0, 0.5, 1], fe.Box([0, 0], [4, 4], "wall"), 0.98)
    safe = fe.solve_safety(fe.systems.braking(), cells, device=device)
    return {
        "solve_hjb": partial(fe.solve_hjb, problem, cells, device=device),
        "solve_hjb, with noise": partial(fe.solve_hjb, gusty, cells, device=device),
        "solve_hjb, average": partial(fe.solve_hjb, gusty, cells, average=True, device=device),
        "long_run": partial(fe.long_run, in_gusts, gusty),
        "solve_dp": partial(fe.solve_dp, tanks, cells, device=device),
        "solve_safety": partial(fe.solve_safety, fe.systems.braking(), cells, device=device),
        "learn_ferl": partial(fe.learn_ferl, problem, cells=cells, total_steps=10 * cells**2, device=device),
        "act, on a mesh": partial(policy.act, starts),
        "gradient": partial(policy.gradient, starts),
        "filter": partial(safe.filter, starts / 3, starts[:, 0].cos()),
        "rollout, 100 steps": partial(fe.rollout, policy, problem.simulator(0.05), starts, 100),
        "check": partial(fe.check, policy, problem, starts=starts),
        "lookahead, and its act": lambda: fe.lookahead(policy, problem, dt=0.05).act(starts),
        "export to C, of a mesh": partial(policy.export, folder / "mesh.c"),
        "export to C, of a filter": partial(safe.export, folder / "filter.c"),
        "export to ONNX, of a mesh": partial(policy.export, folder / "mesh.onnx"),
        "plot_policy, of a mesh": lambda: fe.plot_policy(policy).savefig(folder / "mesh.png"),
        "plot_safe_set": lambda: fe.plot_safe_set(safe).savefig(folder / "safe.png"),
    }


def commands(cells, folder, device):
    (folder / "job.toml").write_text(
        f'algorithm = "hjb"\nsource.system = "pendulum"\noptions.cells = {cells}'
    )
    lines = [
        "inspect log.csv",
        f"fit log.csv -o fitted.safetensors --device {device}",
        "act planner.safetensors states.csv",
        "plot planner.safetensors -o drawn.png",
        "export planner.safetensors -o exported.c",
        f"run job.toml --device {device}",
    ]
    run = partial(subprocess.run, cwd=folder, check=True, capture_output=True)
    return {
        f"torchrl-fe {line.split()[0]}": partial(run, [sys.executable, "-m", "torchrl_fe", *line.split()])
        for line in lines
    }


def main(device):
    logging.disable(logging.WARNING)
    results = {}
    for size, (rows, cells, batch) in SIZES.items():
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            jobs = calls_on_a_log(rows, batch, folder, device) | calls_on_a_mesh(cells, batch, folder, device)
            for job, work in (jobs | commands(cells, folder, device)).items():
                results.setdefault(job, {})[size] = harness.timed(work, 2)[0]
                print(f"{job}, {size}: {results[job][size]:.3g} s", flush=True)
    harness.record("calls", device, results)


if __name__ == "__main__":
    main(harness.parser(__doc__).parse_args().device)
