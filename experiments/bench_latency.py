"""The time of `act` on one state, which must leave room in a 1 kHz loop."""

import tempfile
import time
from pathlib import Path

import harness
import numpy as np
import onnxruntime

import torchrl_fe as fe


def microseconds(act, states):
    times = []
    for state in states:
        started = time.perf_counter()
        act(state)
        times.append(1e6 * (time.perf_counter() - started))
    return dict(zip(("median", "99th percentile"), np.percentile(times[100:], [50, 99]), strict=True))


def main(device):
    data = fe.collect("CartPole-v1", 100_000, device=device)
    policies = {
        "mesh, 128 x 128": fe.solve_hjb(fe.systems.pendulum(), 128, device=device),
        "log of 100k": fe.fit_vrl(data),
    }
    results = {}
    for name, policy in policies.items():
        states = fe.collect("CartPole-v1", 3000, seed=1).states[:, : policy.dimension].contiguous().numpy()
        results[name] = microseconds(lambda x, policy=policy: policy.act(x).item(), states)
        with tempfile.TemporaryDirectory() as folder:
            policy.export(Path(folder) / "controller.onnx")
            run = onnxruntime.InferenceSession(Path(folder) / "controller.onnx").run
        results[f"{name}, ONNX Runtime"] = microseconds(
            lambda x, run=run: run(["action"], {"state": x[None]}), states
        )
    harness.record("latency", device, results, peers=["onnxruntime"])


if __name__ == "__main__":
    main(harness.parser(__doc__).parse_args().device)
