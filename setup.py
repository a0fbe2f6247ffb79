"""What pyproject.toml can't say: find the packages of the five top-level folders, and compile the probes."""

import runpy
from pathlib import Path

from setuptools import find_namespace_packages, setup
from setuptools.command.build_py import build_py

# All install under one name, since a bare `analysis` would be shadowed by any user's analysis.py.
FOLDERS = {
    "gilscope": "gilscope",
    "gilscope.analysis": "analysis",
    "gilscope.bpf": "bpf",
    "gilscope.tracefile": "tracefile",
    "gilscope.tracer": "tracer",
}


class BuildWithProbes(build_py):
    def run(self) -> None:
        super().run()
        folder = Path("bpf") if self.editable_mode else Path(self.build_lib, "gilscope", "bpf")
        runpy.run_path(str(Path("bpf/build.py").resolve()))["compile_objects"](folder.resolve())


setup(
    package_dir=FOLDERS,
    packages=[
        *FOLDERS,
        *(
            f"{package}.{inner}"
            for package, folder in FOLDERS.items()
            for inner in find_namespace_packages(folder)
        ),
    ],
    package_data={"": ["*"]},
    exclude_package_data={"": ["*.bpf.o", "*.so"]},
    cmdclass={"build_py": BuildWithProbes},
)
