"""PyTorch training on small batches, fed by a thread: many GIL releases and native locks.

Needs torch. Prints the seconds of its timed part. The argument multiplies the work.
"""

import queue
import sys
import threading
import time

import torch

WARM_UP, STEPS = 20, int(300 * float(sys.argv[1] if sys.argv[1:] else 1))
torch.set_num_threads(1)
model = torch.nn.Sequential(torch.nn.Linear(256, 512), torch.nn.ReLU(), torch.nn.Linear(512, 10))
optimizer = torch.optim.Adam(model.parameters())
batches = queue.Queue(4)


def feed():
    for _ in range(WARM_UP + STEPS):
        batches.put((torch.randn(128, 256), torch.randint(10, (128,))))


def train(steps):
    for _ in range(steps):
        x, y = batches.get()
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()


feeder = threading.Thread(target=feed, name="feeder")
feeder.start()
train(WARM_UP)
start = time.perf_counter()
train(STEPS)
print(time.perf_counter() - start)
feeder.join()
