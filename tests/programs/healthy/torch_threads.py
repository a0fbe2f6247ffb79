"""Four threads train a model each, with hooks, autocast and a custom Function; then a DataLoader forks."""

import io
from concurrent.futures import ThreadPoolExecutor

import torch


class Twice(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        ctx.note = torch.ones(3)
        return x * 2

    @staticmethod
    def backward(ctx, g):
        return g * 2 + ctx.saved_tensors[0] * 0


shared = torch.nn.Linear(16, 16)


def work(i):
    m = torch.nn.Sequential(torch.nn.Linear(16, 16), torch.nn.Dropout(), torch.nn.Linear(16, 1))
    m[0].weight.register_hook(lambda g: g * 1)
    opt = torch.optim.Adam(m.parameters())
    for _ in range(10):
        with torch.autocast("cpu"):
            loss = m(Twice.apply(shared(torch.randn(8, 16)))).sum()
        opt.zero_grad()
        loss.backward()
        opt.step()
        torch.get_rng_state(), torch.initial_seed()
    f = io.BytesIO()
    torch.save(m.state_dict(), f)
    f.seek(0)
    torch.load(f)
    fut = torch.futures.Future()
    nxt = fut.then(lambda x: x.value() + 1)
    fut.set_result(torch.ones(1))
    nxt.wait()


with ThreadPoolExecutor(4) as pool:
    list(pool.map(work, range(8)))
for _ in torch.utils.data.DataLoader(torch.randn(32, 4), batch_size=4, num_workers=2):
    pass
print("ok")
