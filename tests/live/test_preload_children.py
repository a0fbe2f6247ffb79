"""A child that could not load the preloaded library isn't asked to, so its loader prints no warning."""

import os
import platform
import shutil
import subprocess

import pytest

from tests.live.harness import script
from tests.live.test_preload import COUNTED, check_counted, preloaded
from tests.pythons import python_for

pytestmark = pytest.mark.full
WAYS = {
    "execv": "subprocess.run(command)",
    "execve": "subprocess.run(command, env=dict(os.environ))",
    "execvp": "import ctypes; words = [*map(os.fsencode, command), None]\n"
    "ctypes.CDLL(None).execvp(words[0], (ctypes.c_char_p * len(words))(*words))",
    "posix_spawn": "os.waitpid(os.posix_spawn(command[0], command, os.environ), 0)",
}
PRINT_ENVIRONMENT_32 = """
    __attribute__((used)) static void show(char **stack) {
        for (char **each = stack + 3; *each; each++) {
            int length = 0, call = 4;
            while ((*each)[length]) length++;
            (*each)[length] = 10;
            asm volatile("int $0x80" : "+a"(call) : "b"(1), "c"(*each), "d"(length + 1) : "memory");
        }
        asm volatile("int $0x80" : : "a"(1), "b"(0));
    }
    asm(".globl _start; _start: push %esp; call show");
"""


def start_child(tmp_path, way, command, before=""):
    source = f"import os, subprocess\ncommand = {list(map(str, command))}\n{before}\n{WAYS[way]}"
    recorded = preloaded(tmp_path, python_for("debian"), "-c", source)
    assert (recorded.status, "ld.so" in recorded.stderr) == (0, False), recorded.stderr
    return dict(line.partition("=")[::2] for line in recorded.stdout.splitlines())


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
@pytest.mark.parametrize("way", WAYS)
def test_a_child_of_a_user_who_cannot_read_the_library_keeps_only_the_others(tmp_path, way):
    before = f"""
import shutil
os.mkdir("{tmp_path}/private", 0o700)
os.environ["LD_PRELOAD"] = "libm.so.6:" + shutil.copy(os.environ["LD_PRELOAD"], "{tmp_path}/private")
os.chdir("/"), os.setuid(65534)
"""
    environment = start_child(tmp_path, way, [shutil.which("env")], before)
    assert environment["LD_PRELOAD"].strip(":") == "libm.so.6"


@pytest.mark.skipif(platform.machine() != "x86_64", reason="is written for x86")
@pytest.mark.parametrize("way", WAYS)
def test_a_32_bit_child_is_not_given_it(tmp_path, way):
    source = script(tmp_path, PRINT_ENVIRONMENT_32, "show.c")
    flags = "-m32", "-nostdlib", "-static", "-fno-pic", "-fno-stack-protector"
    subprocess.run(["cc", *flags, source, "-o", tmp_path / "show"], check=True)
    try:
        subprocess.run([tmp_path / "show"], capture_output=True)
    except OSError:
        pytest.skip("this kernel runs no 32-bit programs")
    assert start_child(tmp_path, way, [tmp_path / "show"])["LD_PRELOAD"] == ""


@pytest.mark.parametrize("way", WAYS)
def test_any_other_child_is_watched(tmp_path, way):
    source = f"import os, subprocess\ncommand = {[str(python_for('debian')), '-c', COUNTED]}\n{WAYS[way]}"
    check_counted(preloaded(tmp_path, python_for("debian"), "-c", source))
