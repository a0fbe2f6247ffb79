"""Two gloo ranks on loopback train a DistributedDataParallel model from a DataLoader with workers."""

import os
import sys
import tempfile

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

RANKS, BATCH_SIZE = 2, 4


def train(rank, store, batches):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=RANKS)
    model = DistributedDataParallel(
        torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.ReLU(), torch.nn.Linear(8, 1))
    )
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    size = RANKS * BATCH_SIZE * batches
    data = TensorDataset(torch.randn(size, 8), torch.randn(size, 1))
    loader = DataLoader(
        data, BATCH_SIZE, sampler=DistributedSampler(data), num_workers=2, multiprocessing_context="fork"
    )
    for inputs, wanted in loader:
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(inputs), wanted).backward()
        optimizer.step()
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        mp.spawn(train, (f"{folder}/store", int(sys.argv[1]) if sys.argv[1:] else 300), nprocs=RANKS)
