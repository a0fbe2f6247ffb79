"""Two threads run a forward pass on one parameter, one of them through a custom autograd.Function.

Needs: torch 2.13.0
Observed: hangs with the GIL held, until faulthandler ends it. grad_accumulator() takes the GIL under
AutogradMeta::mutex_, and Function.apply calls it with the GIL. --serial makes the same calls apart, and ends.
"""

import faulthandler
import sys
import threading
import time

import torch


class Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        return grad * 2


weight = torch.nn.Parameter(torch.ones(4))


def repeat(forward):
    if "--serial" in sys.argv:
        forward(weight), forward(weight)
        return
    end = time.monotonic() + 8
    while time.monotonic() < end:
        forward(weight)


if "--serial" not in sys.argv:
    faulthandler.dump_traceback_later(15, exit=True)
threads = [threading.Thread(target=repeat, args=(f,)) for f in (lambda w: w * 2, Double.apply)]
for thread in threads:
    thread.start()
    if "--serial" in sys.argv:
        thread.join()
for thread in threads:
    thread.join()
print("ok")
