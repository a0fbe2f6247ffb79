"""What a guest boots: Debian's kernel and headers, an initramfs and, for another CPU, a whole root."""

import compileall
import hashlib
import lzma
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import tomllib

from tests.vm.debian import Apt, cached

CHECKOUT = Path(__file__).resolve().parents[2]
CPUS = {"amd64": "x86_64", "arm64": "aarch64"}

_MODULES = ["virtio_pci", "9pnet_virtio", "9p", "overlay"]
_PACKAGES = [
    *(
        "base-files",
        "base-passwd",
        "bash",
        "coreutils",
        "dash",
        "grep",
        "libc-bin",
        "mount",
        "sed",
        "util-linux",
    ),
    *("binutils", "g++", "gcc", "libc6-dev", "python3-dev"),
    *("python3", "python3-bpfcc"),
]
_TEST_TOOLS = ["hypothesis", "pytest", "pytest-timeout"]


def kernel(arch, suite=None):
    """A folder with vmlinuz, initramfs/ (all of it but init), and root/ with the kernel's headers.

    The kernel is that of the host's release of Debian, or of `suite`.
    """

    def make(folder):
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            apt, unpacked = Apt(arch, Path(scratch), suite), Path(scratch, "unpacked")
            [image] = (name for name in apt.depends(f"linux-image-{arch}") if name.startswith("linux-image"))
            headers = image.replace("image", "headers")
            apt.download(headers, *(name for name in apt.depends(headers) if name.endswith("-common")))
            apt.unpack(folder / "root")
            apt.download(image, "busybox-static")
            apt.unpack(unpacked)
            [vmlinuz] = unpacked.glob("boot/vmlinuz-*")
            shutil.copy(vmlinuz, folder / "vmlinuz")
            (folder / "initramfs/modules").mkdir(parents=True)
            shutil.copy(unpacked / "bin/busybox", folder / "initramfs")
            for order, code in enumerate(_modules_in_load_order(unpacked)):
                (folder / f"initramfs/modules/{order:02}.ko").write_bytes(code)

    return cached("-".join(filter(None, ("kernel", arch, suite))), make)


def _modules_in_load_order(root):
    files = {
        path.name.split(".")[0].replace("-", "_"): path for path in root.glob("usr/lib/modules/**/*.ko*")
    }
    ordered = {}

    def add(name):
        if name in ordered or name not in files:  # One without a file is built in.
            return
        code = files[name].read_bytes()
        if files[name].suffix == ".xz":
            code = lzma.decompress(code)
        for dependency in re.search(rb"\0depends=([^\0]*)", code)[1].decode().split(","):
            add(dependency.replace("-", "_"))
        ordered[name] = code

    for name in _MODULES:
        add(name)
    return ordered.values()


def foreign_root(arch):
    """A root for a CPU that the host's programs don't run on, with gilscope's dependencies."""
    project = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]
    requirements = [*project["dependencies"], *_TEST_TOOLS]
    version = sysconfig.get_python_version()

    def make(root):
        with tempfile.TemporaryDirectory(dir=root) as scratch:
            apt = Apt(arch, Path(scratch))
            apt.download_with_dependencies(*_PACKAGES)
            apt.unpack(root)
        # What the packages' own scripts would have done. Bytecode is the same on every CPU.
        for name in ("passwd", "group"):
            shutil.copy(root / f"usr/share/base-passwd/{name}.master", root / "etc" / name)
        (root / "etc/hosts").write_text("127.0.0.1 localhost\n")
        (root / "usr/bin/cc").symlink_to("gcc")
        (root / "usr/bin/c++").symlink_to("g++")
        compileall.compile_dir(root / f"usr/lib/python{version}", stripdir=root, prependdir="/", quiet=2)

        platforms = [
            f"--platform=manylinux{tag}_{CPUS[arch]}" for tag in ("2014", *(f"_2_{n}" for n in range(17, 37)))
        ]
        site = root / f"usr/local/lib/python{version}/dist-packages"
        pip = [sys.executable, "-m", "pip", "install", "-q", "--only-binary=:all:", "--target", site]
        subprocess.run([*pip, *platforms, *requirements], check=True, stdout=sys.stderr)

    digest = hashlib.sha256(repr([_PACKAGES, requirements]).encode()).hexdigest()[:8]
    return cached(f"root-{arch}-{digest}", make)
