"""What users install is the whole program, and it works away from the checkout."""

import os
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import pytest

from tests.live.test_privileges import CALLER
from tests.live.users import as_user
from tests.vm.debian import container_root

CHECKOUT = Path(__file__).resolve().parents[2]
FOLDERS = ["analysis", "bpf", "gilscope", "tracefile", "tracer"]
OBJECTS = {
    f"gilscope/bpf/{name}"
    for cpu in ("x86_64", "aarch64")
    for name in (f"gilscope-{cpu}.bpf.o", f"libgilscope-{cpu}.so", f"libgilscope-{cpu}-throws.so")
}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A copy of the checkout in which nothing is built."""
    folder = tmp_path_factory.mktemp("source")
    for name in FOLDERS:
        shutil.copytree(
            CHECKOUT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__", "*.bpf.o", "*.so")
        )
    for file in CHECKOUT.iterdir():
        if file.is_file() and not file.name.startswith("."):
            shutil.copy(file, folder)
    return folder


@pytest.fixture(scope="module")
def wheel(source, tmp_path_factory):
    """Built from the sdist, so that a file missing from either one shows."""
    folder = tmp_path_factory.mktemp("dist")
    build_sdist = "import sys, setuptools.build_meta as backend; backend.build_sdist(sys.argv[1])"
    subprocess.run([sys.executable, "-c", build_sdist, folder], cwd=source, check=True)
    [sdist] = folder.glob("*.tar.gz")
    options = ["-q", "--no-deps", "--no-index", "--no-cache-dir", "--no-build-isolation", "-w", folder]
    subprocess.run([sys.executable, "-m", "pip", "wheel", *options, sdist], check=True)
    [built] = folder.glob("*.whl")
    return built


def test_the_wheel_holds_every_source_file_and_the_probes_of_both_cpus(source, wheel):
    files = [
        path.relative_to(source) for name in FOLDERS for path in (source / name).rglob("*") if path.is_file()
    ]
    expected = {str(path if path.parts[0] == "gilscope" else "gilscope" / path) for path in files}
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == expected | OBJECTS
        for name in OBJECTS:
            assert archive.read(name).startswith(b"\x7fELF")


@pytest.mark.live
@pytest.mark.wheels
@pytest.mark.timeout(900)
@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_a_fresh_install_runs_the_demo_with_no_compiler(origin, source, wheel, tmp_path):
    if origin == "git":
        repository = shutil.copytree(
            source, tmp_path / "repository", ignore=shutil.ignore_patterns("*.egg-info")
        )
        git = ["git", "-C", repository, "-c", "user.name=test", "-c", "user.email=test@example.org"]
        for step in (["init", "-q"], ["add", "."], ["commit", "-qm", "Source"]):
            subprocess.run([*git, *step], check=True)
    programs = tmp_path / "venv/bin"
    subprocess.run([sys.executable, "-m", "venv", programs.parent], check=True)
    for tool in ("git", "git-upload-pack"):
        (programs / tool).symlink_to(shutil.which(tool))
    away = {"cwd": tmp_path, "env": {**os.environ, "PATH": str(programs)}, "check": True, "text": True}

    requirement = f"git+file://{repository}" if origin == "git" else wheel
    subprocess.run([programs / "pip", "install", "-q", requirement], **away)
    demo = subprocess.run([programs / "gilscope", "demo", "-o", "out"], stdout=subprocess.PIPE, **away)

    assert "lock-order-inversion" in demo.stdout
    assert (tmp_path / "out/demo.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.live
@pytest.mark.wheels
@pytest.mark.timeout(900)
def test_a_user_with_no_capabilities_goes_from_pip_install_to_the_demos_report(wheel):
    with tempfile.TemporaryDirectory() as home:
        os.chown(home, CALLER, CALLER)
        steps = f"""set -e
            /usr/bin/python3 -m venv venv
            venv/bin/pip install -q {shutil.copy(wheel, home)}
            venv/bin/gilscope demo
        """
        away = {"cwd": home, "env": {**os.environ, "HOME": home}, "text": True}
        text = subprocess.check_output([*as_user(CALLER), "sh", "-c", steps], **away)
        assert Path(home, "gilscope-demo/demo.png").read_bytes().startswith(b"\x89PNG")
    assert all(words in text for words in ("lock-order-inversion", "compute_tax", "The preload engine"))


@pytest.mark.live
@pytest.mark.wheels
@pytest.mark.timeout(900)
def test_the_demo_runs_from_the_wheel_in_a_minimal_root(wheel, tmp_path):
    root = container_root()
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--target", tmp_path, wheel], check=True)
    enter = f"""set -e
        mount --bind {root} {root}; cd {root}; mount --bind {tmp_path} mnt
        mount -t proc proc proc; mount --rbind /sys sys; mount --rbind /dev dev; mount -t tmpfs tmpfs tmp
        exec chroot . env -i PYTHONPATH=/mnt HOME=/tmp /usr/bin/python3 -B /mnt/bin/gilscope demo -o /mnt/out
    """
    text = subprocess.check_output(["unshare", "--mount", "sh", "-c", enter], text=True)
    assert "lock-order-inversion" in text
    assert (tmp_path / "out/demo.png").read_bytes().startswith(b"\x89PNG")
