"""Runs a command on Debian's kernel under QEMU, with no KVM and no network. scripts/vmtest has the usage."""

import os
import platform
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

from tests.pythons import ENVS
from tests.vm import guest
from tests.vm.debian import locked

_MACHINES = {
    # QEMU 7.2 emulates AVX2 wrongly, so that numpy's argsort leaves an array unsorted.
    "amd64": (["-machine", "q35", "-cpu", "max,la57=off,avx2=off"], "ttyS0"),
    # The architected pointer-authentication cipher is several times slower to emulate.
    "arm64": (["-machine", "virt", "-cpu", "max,pauth-impdef=on,sve=off"], "ttyAMA0"),
}
_SLOWDOWN = "20"
_LOAD_ONLY_SECONDS = 1800


def main(arch, arguments):
    suite = None
    if arguments[:1] == ["--debian-13"]:
        suite, arguments = "trixie", arguments[1:]
    native = guest.CPUS[arch] == platform.machine()
    python = sys.executable if native else "/usr/bin/python3"
    timeout = None
    if arguments[:1] == ["--run"]:
        command = arguments[1:]
    elif arguments[:1] == ["--load-only"]:
        command, timeout = [python, "-m", "tests.vm.load", *arguments[1:]], _LOAD_ONLY_SECONDS
    else:
        command = [python, "-m", "pytest", "-p", "no:cacheprovider"]
        command += ["-m", "core and not (full or matrix or wheels or host_cpu)"]
        # Importing every test module only to deselect it would take minutes there.
        tests = guest.CHECKOUT.glob("tests/**/test_*.py")
        core = [str(path) for path in sorted(tests) if "mark.core" in path.read_text()]
        command += ["-o", f"testpaths={shlex.join(core)}", *arguments]

    kernel = guest.kernel(arch, suite)
    shares = {"host": "/", "kernel": kernel / "root"}
    if not native:
        shares["foreign"] = guest.foreign_root(arch)
    interactive = arguments[:1] == ["--run"] and sys.stdin.isatty()

    with locked("guest"), tempfile.TemporaryDirectory(prefix="gilscope-vm-") as scratch:
        job = Path(scratch)
        settings = {
            "base": "host" if native else "foreign",
            "checkout": guest.CHECKOUT,
            "interactive": "yes" if interactive else "",
        }
        (job / "settings").write_text("\n".join(_assignments(settings)))
        steps = [f"export {line}" for line in _assignments(_environment(python))]
        if not native:
            steps += _install_in_foreign_root(job)
        steps += [shlex.join(["cd", str(guest.CHECKOUT)]), shlex.join(["exec", *command])]
        (job / "command").write_text("\n".join(steps))

        qemu = _qemu(arch, kernel, job, shares)
        subprocess.run(qemu, stdin=None if interactive else subprocess.DEVNULL, timeout=timeout, check=True)
        if not (job / "status").exists():
            sys.exit("vmtest: the guest stopped before the command ended")
        return int((job / "status").read_text())


def _assignments(values):
    return [f"{name}={shlex.quote(str(value))}" for name, value in values.items()]


def _environment(python):
    return {
        "PATH": f"{Path(python).parent}:/usr/bin:/usr/sbin",
        "HOME": Path.home(),
        "LANG": "C.UTF-8",
        "TMPDIR": "/run/tmp",
        "PYENV_ROOT": os.environ.get("PYENV_ROOT") or Path.home() / ".pyenv",
        "HYPOTHESIS_STORAGE_DIRECTORY": "/run/tmp/hypothesis",
        "GILSCOPE_ENVS": ENVS,
        "GILSCOPE_REQUIRE_LIVE": "1",
        "GILSCOPE_TEST_SLOWDOWN": os.environ.get("GILSCOPE_TEST_SLOWDOWN", _SLOWDOWN),
    }


def _install_in_foreign_root(job):
    """The host's editable install is only an import hook and a script, which serve any CPU."""
    site = Path(sysconfig.get_path("purelib"))
    hook = [*site.glob("__editable__*gilscope*"), *site.glob("gilscope-*.dist-info")]
    (job / "site").mkdir()
    subprocess.run(["cp", "-r", *hook, job / "site"], check=True)
    script = Path(sysconfig.get_path("scripts"), "gilscope").read_text()
    (job / "gilscope").write_text("#!/usr/bin/python3\n" + script[script.index("import ") :])
    return [
        "ldconfig",
        f"cp -r /run/job/site/* /usr/local/lib/python{sysconfig.get_python_version()}/dist-packages",
        "install /run/job/gilscope /usr/bin",
    ]


def _qemu(arch, kernel, job, shares):
    files = shutil.copytree(kernel / "initramfs", job / "initramfs")
    shutil.copy(Path(__file__).with_name("init"), files)
    subprocess.run("find . | cpio --quiet -o -H newc >../initrd", shell=True, cwd=files, check=True)

    machine, console = _MACHINES[arch]
    command = [f"qemu-system-{guest.CPUS[arch]}", *machine, "-accel", "tcg", "-smp", "2", "-m", "3G"]
    command += ["-nodefaults", "-nic", "none", "-display", "none", "-serial", "mon:stdio", "-no-reboot"]
    command += ["-kernel", kernel / "vmlinuz", "-initrd", job / "initrd"]
    command += ["-append", f"console={console} loglevel=2 panic=-1 mitigations=off"]
    for tag, path in {**shares, "job": job}.items():
        access = "" if tag == "job" else ",readonly=on"
        command += [
            "-virtfs",
            f"local,path={path},mount_tag={tag},security_model=none,multidevs=remap{access}",
        ]
    return command


if __name__ == "__main__":
    sys.exit(main(sys.argv[1], sys.argv[2:]))
