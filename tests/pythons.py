"""The interpreters that tests trace, by name. Those that need a download are made on first use.

`python -m tests.pythons [NAME...]` makes them ahead of time, and prints their paths.
"""

import fcntl
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests import bolt
from tests.vm.debian import newer_python

ENVS = Path(os.environ.get("GILSCOPE_ENVS") or Path(tempfile.gettempdir(), "gilscope-envs"))

_DEFAULT = ["debian", "debian-13", "pyenv-3.9", "pyenv-3.11"]
# A release of Debian, which has its own glibc, and the package of its Python.
_SUITES = {
    "debian-13": ("trixie", "python3"),
    "debian-sid": ("sid", "python3"),
    "debian-sid-3.15": ("sid", "python3.15"),
}
_PYENV = [f"pyenv-3.{minor}" for minor in range(7, 14)]
_CONDA = {
    **{f"conda-{v}": [f"python={v}"] for v in ("3.10", "3.12", "3.13", "3.14", "3.15")},
    **{f"conda-{v}t": [f"python-freethreading={v}"] for v in ("3.13", "3.14")},
    "conda-3.13.5t": ["python=3.13.5=*_cp313t"],
    "torch-2.1": ["python=3.10", "pytorch=2.1.0=cpu_generic*", "numpy<2"],
}
_LIBRARIES = [
    *(
        "jax==0.12.1",
        "duckdb==2.0.1",
        "pandas==3.1.2",
        "pyarrow==27.0.0",
        "sqlalchemy==2.1.10",
        "h5py==3.16.0",
    ),
    *("polars==2.2.0", "scikit-learn==1.10.0", "grpcio==1.86.1", "pyzmq==27.3.0", "pybind11", "pytest"),
]
_VENV = {
    "torch-1.7": ("pyenv-3.9", ["--no-deps", "torch==1.7.1", "typing_extensions", "numpy==1.19.5"]),
    "torch-2.13": ("pyenv-3.11", ["torch==2.13.0", "numpy"]),
    "earcut-1.0.1": ("pyenv-3.11", ["mapbox_earcut==1.0.1", "numpy==1.26.4"]),
    "earcut-1.0.3": ("pyenv-3.11", ["mapbox_earcut==1.0.3", "numpy==2.4.6"]),
    "polars-1.40": ("pyenv-3.12", ["polars==1.40.1", "pyarrow==23.0.1", "pandas==2.2.3", "numpy==2.1.3"]),
    "sklearn-1.5": ("pyenv-3.11", ["scikit-learn==1.5.2", "numpy==2.2.6", "aiosqlite==0.22.1"]),
    "libraries": ("pyenv-3.12", _LIBRARIES),
    "servers": (
        "pyenv-3.12",
        ["fastapi==0.168.4", "uvicorn==0.58.0", "uvloop==0.24.0", "sqlalchemy==2.1.10"],
    ),
}
NAMES = ["debian", *_SUITES, "bolt-3.13", *_PYENV, *_CONDA, *_VENV]

_INTERPRETERS = "debian", "bolt-", "pyenv-", "conda-"

# conftest.py clears this for each test that is marked neither `matrix` nor `wheels`.
downloads_allowed = True


def build(name):
    """NAME as a pytest parameter, with the mark that keeps it out of the default suite if need be."""
    if name in _DEFAULT:
        return pytest.param(name, id=name, marks=[pytest.mark.host_cpu] * (name != "debian"))
    mark = pytest.mark.matrix if name.startswith(_INTERPRETERS) else pytest.mark.wheels
    return pytest.param(name, id=name, marks=mark)


# Every supported interpreter. 3.7 is there only to be refused, and 3.13.5t for one bug of its own.
_SPECIAL = "pyenv-3.7", "conda-3.13.5t"
# In the default suite, Debian's Python stands for 3.11.
BUILDS = [
    pytest.param(name, id=name, marks=pytest.mark.matrix) if name == "pyenv-3.11" else build(name)
    for name in NAMES
    if name.startswith(_INTERPRETERS) and name not in _SPECIAL
]
WITH_DWARF = [each for each in BUILDS if each.id.startswith(("pyenv-", "conda-"))]
NEWER_SYSTEMS = [build(name) for name in ("debian-13", "debian-sid", "bolt-3.13")]


def geckodriver():
    """The path of Firefox's driver, which Debian 12 doesn't package."""
    if found := shutil.which("geckodriver"):
        return found
    if not (ENVS / "geckodriver/.ready").exists():
        _make("geckodriver", ENVS / "geckodriver")
    return str(ENVS / "geckodriver/bin/geckodriver")


def python_for(name):
    """The path of the named interpreter. Skips the test if this machine can't have it."""
    if name not in NAMES:
        raise ValueError(f"no interpreter is named {name!r}; there are {', '.join(NAMES)}")
    if name == "debian":
        if not Path("/usr/bin/python3").exists():
            pytest.skip("no /usr/bin/python3: apt-get install python3")
        return "/usr/bin/python3"
    if name in _SUITES:
        if not (shutil.which("apt-get") and shutil.which("patchelf")):
            pytest.skip(f"{name} is unpacked with apt-get and patchelf")
        return str(newer_python(*_SUITES[name]))
    if name in _PYENV:
        return _from_pyenv(name.removeprefix("pyenv-"))
    if not downloads_allowed:
        pytest.fail(f"{name} is a download: mark the test `matrix` or `wheels`, or use build({name!r})")
    folder = ENVS / name
    if not (folder / ".ready").exists():
        _make(name, folder)
    return str(folder / "bin" / "python")


def _from_pyenv(version):
    versions = Path(os.environ.get("PYENV_ROOT") or Path.home() / ".pyenv", "versions")
    found = {
        int(patch): folder
        for folder in versions.glob(f"{version}.*")
        if (patch := folder.name.removeprefix(f"{version}.")).isdigit()
    }
    if not found:
        pytest.skip(f"pyenv has no Python {version}: pyenv install {version}")
    return str(found[max(found)] / "bin" / "python")


def _make(name, folder):
    if name in _CONDA or name == "geckodriver":
        if not shutil.which("micromamba"):
            pytest.skip(f"{name} comes from conda-forge: put micromamba on PATH")
        steps = [
            ["micromamba", "create", "-q", "-y", "-p", folder, "-c", "conda-forge", *_CONDA.get(name, [name])]
        ]
    elif name.startswith("bolt-"):
        if not shutil.which(bolt.BOLT):
            pytest.skip(f"{name} is made with BOLT: apt-get install bolt-19")
        steps = [[sys.executable, bolt.__file__, python_for(name.replace("bolt", "pyenv")), folder]]
    else:
        base, packages = _VENV[name]
        steps = [[python_for(base), "-m", "venv", folder], [folder / "bin/pip", "install", "-q", *packages]]
    ENVS.mkdir(parents=True, exist_ok=True)
    with (ENVS / f"{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if (folder / ".ready").exists():
            return
        shutil.rmtree(folder, ignore_errors=True)
        for step in steps:
            subprocess.run(step, check=True, stdout=sys.stderr)
        (folder / ".ready").touch()


def main(names):
    missing = 0
    for name in names:
        try:
            print(f"{name:16}{python_for(name)}", flush=True)
        except pytest.skip.Exception as reason:
            print(f"{name:16}MISSING: {reason}", flush=True)
            missing += 1
    return 1 if missing else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or NAMES))
