"""Table memory for each rank, and the parts of one sweep. Start it with torchrun."""

import os

import harness
import torch
import torch.distributed as dist
from tables import two_pendulums

from torchrl_fe.bellman.operators import Expectation
from torchrl_fe.support.monitoring import entry_point


@entry_point
def measure(device, cells=28, *, group):
    table, values = two_pendulums(cells, device)
    local = Expectation(table.rows)
    own = values.new_empty(len(table.rows))
    return table.footprint() | {
        "bytes_received_per_sweep": values.nbytes - own.nbytes,
        "compute_seconds": harness.timed(lambda: local.apply(values, own), 20)[0],
        "exchange_seconds": harness.timed(lambda: table.per_node(lambda rows: own), 20)[0],
    }


if __name__ == "__main__":
    device = harness.parser(__doc__).parse_args().device
    if device.type == "cuda":
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    results = measure(device, group=dist.group.WORLD)
    if dist.get_rank() == 0:
        harness.record(f"ranks_{dist.get_world_size()}", device, results)
    dist.destroy_process_group()
