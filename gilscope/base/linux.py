"""Constants of Linux that some builds of Python leave out.

conda-forge and uv build Python against the headers of glibc 2.17, so their `os` and `fcntl` lack what came
later, whatever the host has. The values are the same on x86-64 and arm64. ruff bans the names that such
builds lack: see pyproject.toml.
"""

import os

O_PATH = 0o10000000
O_TMPFILE = 0o20000000 | os.O_DIRECTORY
F_OFD_SETLKW = 38
