"""One mesh backup against the copy bandwidth, and open-loop plans for many initial states."""

import harness
import torch
from tables import two_pendulums

import torchrl_fe as fe
from torchrl_fe.bellman.operators import Expectation


def backup(device, cells):
    table, values = two_pendulums(cells, device)
    rows = table.rows
    operator = table.operator()
    out = torch.empty_like(values)
    seconds = harness.timed(lambda: operator.apply(values, out), repeats=10)[0]
    expected = values.new_empty(1000)
    Expectation(rows.part(slice(1000)), backend="torch").apply(values, expected)
    torch.testing.assert_close(out[:1000], expected)
    moved = rows.nbytes + 2 * values.nbytes
    copy = torch.empty_like(rows.codes)
    bandwidth = 2 * copy.nbytes / harness.timed(lambda: copy.copy_(rows.codes), repeats=10)[0]
    return {
        "gigabytes": moved / 1e9,
        "seconds": seconds,
        "share_of_copy_bandwidth": moved / seconds / bandwidth,
    }


def plans(device, transitions, starts, horizon=100):
    def step(x, u):
        return (x + 0.1 * ((3 * x.roll(1, 1)).sin() + u.repeat(1, 2))).clamp(-1, 1), -x.square().sum(1), False

    system = fe.System(step, [[1.0, 0], [-1, 0], [0, 1], [0, -1]], fe.Box([-1] * 4, [1] * 4, "wall"), gamma=1)
    data = system.sample(transitions, device=device)
    data = data.replace(states=data.states.float(), next_states=data.next_states.float())

    def fit_and_plan():
        policy = fe.fit_vrl(data, horizon=horizon, method="paper")
        return policy, policy.plan(data.next_states[:starts])

    seconds, (policy, plan) = harness.timed(fit_and_plan, repeats=2)
    torch.testing.assert_close(plan.returns, policy.value(data.next_states[:starts]))
    return {"transitions": transitions, "initial_states": starts, "seconds": seconds}


if __name__ == "__main__":
    device = harness.parser(__doc__).parse_args().device
    cells, transitions = (24, 10**6) if device.type == "cpu" else (48, 10**7)
    harness.record(
        "throughput",
        device,
        {"backup": backup(device, cells), "plans": plans(device, transitions, transitions // 10)},
    )
