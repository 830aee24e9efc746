"""Table memory for each rank, and the parts of one sweep. Start it with torchrun."""

import os

import harness
import torch
import torch.distributed as dist

import torchrl_fe as fe
from torchrl_fe.bellman import Table
from torchrl_fe.equations.rows import build_rows
from torchrl_fe.equations.schemes import choose_scheme
from torchrl_fe.team import Team, run_as


def measure(device, cells=28):
    problem = fe.systems.pendulum(2)
    mesh = fe.KuhnMesh(problem.domain, cells, device)
    scheme = choose_scheme(problem, mesh, frozen=False)
    rows = build_rows(problem, mesh, scheme._replace(holds=scheme.holds[:1]))[0]
    table, values = Table(rows, node_count=mesh.size), mesh.states().sum(1)
    own = values.new_empty(len(rows.rewards))
    return table.footprint() | {
        "bytes_received_per_sweep": values.nbytes - own.nbytes,
        "compute_seconds": harness.timed(lambda: Table(rows).backup(values, own), 20)[0],
        "exchange_seconds": harness.timed(lambda: table.whole(own), 20)[0],
    }


if __name__ == "__main__":
    device = harness.parser(__doc__).parse_args().device
    if device.type == "cuda":
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    results = run_as(Team(dist.group.WORLD), measure, device)
    if dist.get_rank() == 0:
        harness.record(f"ranks_{dist.get_world_size()}", device, results)
    dist.destroy_process_group()
