"""fork_server.py MODULES SCRIPT: imports MODULES once, then runs SCRIPT in a fork for each line of arguments.

A fork prints its PID and waits for a line, so that a tool can attach first. "ended STATUS" follows it.
"""

import importlib
import json
import os
import runpy
import sys

modules, script = sys.argv[1:]
for module in modules.split():
    importlib.import_module(module)

while line := sys.stdin.readline():
    child = os.fork()
    if child == 0:
        print(os.getpid(), flush=True)
        sys.stdin.readline()
        sys.argv = [script, *json.loads(line)]
        runpy.run_path(script, run_name="__main__")
        sys.stdout.flush()
        os._exit(0)
    print("ended", os.waitpid(child, 0)[1], flush=True)
