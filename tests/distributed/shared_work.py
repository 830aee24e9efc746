"""Calls that the tests make alone and in groups. As a script it runs them all as one rank."""

import sys

import torch
import torch.distributed as dist

import torchrl_fe as fe


def one_way(x):
    return torch.stack([x[:, 0] > 0.2, (x[:, 0] - 0.1).abs() > 0.02], 1)


def run_all(group):
    car, options = fe.systems.car_on_the_hill(), {"group": group}
    policies = {
        "paper": fe.fit_vrl(car.sample(1001), horizon=9, method="paper", **options),
        "default": fe.fit_vrl(car.sample(1001), gamma=0.9, tol=1e-9, **options),
        "fewer nodes than ranks": fe.fit_vrl(
            fe.Transitions([0], [0], [1], [0]), gamma=0.5, tol=1e-9, **options
        ),
        "hjb": fe.solve_hjb(fe.systems.pendulum(), 31, tol=1e-9, **options),
        "obstacles": fe.solve_hjb(fe.systems.dubins_car(), 10, tol=1e-9, **options),
        "horizon": fe.solve_hjb(fe.systems.line(), 21, horizon=1, **options),
        "constraints": fe.solve_hjb(fe.systems.line(), 40, allowed=one_way, tol=1e-9, **options),
        "tree": fe.solve_hjb(fe.systems.pendulum(), 4, max_vertices=200, tol=1e-9, **options),
        "steps": fe.solve_dp(fe.systems.inventory(), tol=1e-9, **options),
        "average": fe.solve_dp(fe.systems.inventory(), average=True, tol=1e-9, **options),
        "limits": fe.solve_dp(fe.systems.battery(), 20, horizon=4, **options),
        "safety": fe.solve_safety(fe.systems.braking(), 15, **options),
        "replay": fe.learn_ferl(fe.systems.double_integrator(), 10, 1003, **options),
        "online": fe.learn_ferl(fe.systems.line(), 10, 503, method="online", **options),
    }
    results = {name: policy.values for name, policy in policies.items()}
    results["plan"] = policies["paper"].plan(car.starts).states
    results["rollout"] = fe.rollout(policies["paper"], car.step, car.starts, 9, **options).states
    balancer = fe.fit_vrl(fe.collect("CartPole-v1", 200), horizon=30, method="paper")
    results["evaluate"] = fe.evaluate(balancer, "CartPole-v1", 7, **options).returns
    gusty = fe.systems.pendulum(gusts=0.5).simulator(0.1)
    assert len(fe.rollout(policies["hjb"], gusty, [[1, 0]] * 6, 3, **options).returns.unique()) == 6
    return results, policies["hjb"].report["table_bytes_per_rank"]


if __name__ == "__main__":
    dist.init_process_group("gloo")
    if dist.get_rank() == 1:  # with no group, a call must not wait for the other ranks
        fe.solve_hjb(fe.systems.line(), 8)
    torch.save(run_all(dist.group.WORLD), f"{sys.argv[1]}/{dist.get_rank()}.pt")
    dist.destroy_process_group()
