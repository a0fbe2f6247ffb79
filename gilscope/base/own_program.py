"""Starts one of gilscope's modules in a Python of its own, from inside a user's program."""

from __future__ import annotations

import json
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Any

_START = (
    "import sys, json; sys.path += sys.argv[2:]; from gilscope.{} import main; main(json.loads(sys.argv[1]))"
)


def own_program(module: str, request: dict[str, Any]) -> list[str]:
    """Returns the command that calls `main(request)` in a module.

    With -I, no module of the user's stands in for one that gilscope imports. That also leaves out PYTHONPATH
    and the user's site-packages, so the folders in which this process finds gilscope and numpy are added.
    """
    origins = (spec.origin for spec in map(find_spec, ("gilscope", "numpy")) if spec and spec.origin)
    folders = [str(Path(origin).parents[1]) for origin in origins]
    return [sys.executable, "-I", "-c", _START.format(module), json.dumps(request), *folders]
