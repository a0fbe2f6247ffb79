"""Starts workers in every way that Python can. Each takes a lock a number of times that is its own."""

import multiprocessing
import os
import subprocess
import sys
import threading

from probed import until_probed

COUNTS = {"fork": 101, "spawn": 103, "forkserver": 107, "subprocess": 109, "exec": 113}
COUNTS |= {"thread-exec": 127, "parent": 137}
counted = threading.Lock()


def work(way):
    until_probed()
    for _ in range(COUNTS[way]):
        with counted:
            pass
    os.write(1, f"{way} {os.getpid()} {COUNTS[way]}\n".encode())


def become(*arguments):
    os.execv(sys.executable, [sys.executable, __file__, *arguments])


def main(role="parent", *rest):
    if role == "parent":
        methods = "fork", "spawn", "forkserver"
        workers = [multiprocessing.get_context(m).Process(target=work, args=(m,)) for m in methods]
        for worker in workers:
            worker.start()
        roles = "subprocess", "become exec", "thread-become thread-exec"
        children = [subprocess.Popen([sys.executable, __file__, *each.split()]) for each in roles]
        work("parent")
        for worker in workers:
            worker.join()
        for child in children:
            child.wait()
    elif role == "become":
        until_probed()
        become(*rest)
    elif role == "thread-become":
        until_probed()
        threading.Thread(target=become, args=rest).start()
    else:
        work(role)


if __name__ == "__main__":
    main(*sys.argv[1:])
