"""Debian roots for tests, made from the host's package sources and cached outside the checkout."""

import contextlib
import fcntl
import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "gilscope")


def cached(name, make):
    """The folder NAME of the cache, which make(folder) fills on first use."""
    folder, ready = CACHE / name, CACHE / f"{name}.ready"
    CACHE.mkdir(parents=True, exist_ok=True)
    with locked(name):
        if not (ready.exists() and folder.exists()):
            print(f"Making {folder}", file=sys.stderr)
            ready.unlink(missing_ok=True)
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            make(folder)
            ready.touch()
    return folder


@contextlib.contextmanager
def locked(name):
    with (CACHE / f"{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def container_root():
    """A minimal Debian with python3, shared by all tests: mount over it, and write nothing into it."""

    def make(folder):
        suite = platform.freedesktop_os_release()["VERSION_CODENAME"]
        command = ["debootstrap", "--variant=minbase", "--include=python3", suite, folder]
        subprocess.run(command, check=True, stdout=sys.stderr)

    return cached("container", make)


def newer_python(suite, package):
    """The path of another Debian release's Python, unpacked with its glibc, which runs on the host.

    The program is told to use the root's loader and libraries. Its code stays as Debian built it.
    """

    def make(root):
        with tempfile.TemporaryDirectory(dir=root) as scratch:
            apt = Apt(_architecture(), Path(scratch), suite)
            apt.download_with_dependencies(package, "libstdc++6")
            headers = f"lib{package}-dev"
            apt.download(headers, *(name for name in apt.depends(headers) if name.startswith("libpython3.")))
            apt.unpack(root)
        # Debian's pyconfig.h only includes that of the CPU, from a folder that gcc doesn't search here.
        for header in root.glob("usr/include/*-linux-gnu/python3*/pyconfig.h"):
            shutil.copy(header, root / "usr/include" / header.parent.name)
        python = (root / "usr/bin" / package).resolve()
        _use_libraries_of(root, python)
        library = root / "usr/lib" / python.name
        subprocess.run([python, "-m", "compileall", "-q", "-j0", library], check=True, stdout=sys.stderr)

    return cached(f"{package}-{suite}", make) / "usr/bin" / package


def unpack_sudo_rs(root):
    """Unpacks sid's sudo-rs into a folder, and returns its path. It runs on the host, without set-user-ID."""
    with tempfile.TemporaryDirectory() as scratch:
        apt = Apt(_architecture(), Path(scratch), "sid")
        apt.download_with_dependencies("sudo-rs")
        apt.unpack(root)
    program = (root / "usr/bin/sudo-rs").resolve()
    program.chmod(0o755)
    _use_libraries_of(root, program)
    return program


def _use_libraries_of(root, program):
    [loader] = root.glob("usr/lib/*-linux-gnu/ld-linux*")
    patch = "--set-interpreter", loader, "--force-rpath", "--set-rpath", loader.parent
    subprocess.run(["patchelf", *patch, program], check=True)


def _architecture():
    return subprocess.check_output(["dpkg", "--print-architecture"], text=True).strip()


def _mirror():
    """The source of the host's own release. The lists that name it need not have been downloaded."""
    command = "apt-get", "indextargets", "--no-release-info", "--format", "$(RELEASE) $(REPO_URI)"
    own = platform.freedesktop_os_release()["VERSION_CODENAME"]
    sources = (line.split() for line in subprocess.check_output(command, text=True).splitlines())
    return next(uri for release, uri in sources if release == own)


class Apt:
    """Downloads and unpacks packages of any architecture. It runs no script of theirs, and needs no root."""

    def __init__(self, arch, scratch, suite=None):
        """With a suite, such as "sid", the packages are that release's, from the host's mirror."""
        self._debs = scratch / "archives"
        for folder in (scratch / "lists/partial", self._debs / "partial"):
            folder.mkdir(parents=True)
        (scratch / "status").touch()
        settings = {
            "APT::Architecture": arch,
            "APT::Architectures": arch,
            "APT::Sandbox::User": "root",
            "Debug::NoLocking": "true",
            "Dir::Cache": scratch,
            "Dir::Cache::archives": self._debs,
            "Dir::State": scratch,
            "Dir::State::status": scratch / "status",
        }
        if suite:
            (scratch / "sources.list").write_text(f"deb {_mirror()} {suite} main\n")
            settings |= {"Dir::Etc::SourceList": scratch / "sources.list", "Dir::Etc::SourceParts": "-"}
        self._options = [f"-o{key}={value}" for key, value in settings.items()]
        # One unreachable third-party source fails the update. The downloads say whether that mattered.
        subprocess.run(["apt-get", *self._options, "-qq", "update"], stdout=sys.stderr)

    def depends(self, package):
        return re.findall(r"^ *Depends: (\S+)", self._run("apt-cache", "depends", package), re.MULTILINE)

    def download(self, *packages):
        self._run("apt-get", "download", *packages)

    def download_with_dependencies(self, *packages):
        self._run("apt-get", "install", "-y", "--download-only", "--no-install-recommends", *packages)

    def unpack(self, root):
        for name in ("bin", "lib", "sbin"):
            if not (root / name).exists():
                (root / "usr" / name).mkdir(parents=True)
                (root / name).symlink_to(f"usr/{name}")
        for deb in sorted(self._debs.glob("*.deb")):
            with subprocess.Popen(["dpkg-deb", "--fsys-tarfile", deb], stdout=subprocess.PIPE) as archive:
                subprocess.run(
                    ["tar", "-xC", root, "--keep-directory-symlink"], stdin=archive.stdout, check=True
                )
            deb.unlink()

    def _run(self, program, *arguments):
        command = [program, *self._options, *arguments]
        return subprocess.run(command, cwd=self._debs, check=True, stdout=subprocess.PIPE, text=True).stdout
