"""Two gloo ranks on loopback call different collectives.

Needs: torch
Observed: From the fifth step, rank 1 is in a barrier while rank 0 is in an all_reduce. With --fixed both
save the checkpoint. With --slow nothing hangs, but rank 0 waits for rank 1's slow_augment.
"""

import os
import sys
import tempfile

import torch
import torch.distributed as dist
import torch.multiprocessing


def slow_augment():
    return sum(k * k for k in range(1_500_000))


def save_checkpoint():
    dist.barrier()


def train(rank, store):
    os.environ.update(RANK=str(rank), GLOO_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(256, 256))
    if rank == 0:
        print("ready", flush=True)
    for step in range(60):
        if rank == 1 and "--slow" in sys.argv:
            slow_augment()
        elif step == 4 and "--slow" not in sys.argv and (rank == 1 or "--fixed" in sys.argv):
            save_checkpoint()
        model(torch.rand(32, 256)).sum().backward()
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(train, (f"{folder}/store",), nprocs=2, start_method="fork")
    print("done")
