"""Is traced while bystander.c, which is not, makes system calls beside it. Ends at a line on stdin."""

import select
import sys

print("ready", flush=True)
while not select.select([sys.stdin], [], [], 0.001)[0]:
    pass
sys.stdin.readline()
