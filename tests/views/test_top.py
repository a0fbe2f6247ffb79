import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time

import pytest
from rich.console import Console

from gilscope.ui.top_screen import TopScreen
from tests.analysis.history import MS
from tests.views import scenes

TOP = """
import os, sys
from gilscope import cli
print("top is", os.getpid())
sys.exit(cli.main(["top", "-p", sys.argv[1], "--max-overhead", "0"]))
"""


def screen(view, height=40):
    return view.render(Console(force_terminal=True, width=100, height=height)).plain


def first_thread(text):
    return re.search(r"takes/s\n +(\S+)", text).group(1)


def test_threads_are_sorted_by_the_chosen_column():
    view = TopScreen()
    view.update(scenes.contended().run(1000 * MS), 0)
    assert re.search(r"worker +100 +1002 +20% +19% +20% +- +- +0% +3\n", screen(view))
    assert first_thread(screen(view)) == "worker"
    view.press("s")
    assert first_thread(screen(view)) == "MainThread"
    assert "[GIL hold]" in screen(view)


def test_a_pause_freezes_the_figures_but_misses_no_finding():
    view = TopScreen()
    view.update(scenes.paused().run(1000 * MS), 0)
    view.press("p")
    assert len(view.update(scenes.contended().run(1000 * MS), 0)) == 2
    assert view.update(scenes.contended().run(1000 * MS), 0) == []
    assert "error lock-order-inversion" in screen(view)
    assert "logger" not in screen(view)


def test_many_threads_leave_room_for_the_rest_on_a_small_screen():
    view = TopScreen()
    view.update(scenes.crowd(60, 5000).run, 3)
    text = screen(view, 24)
    assert len(text.splitlines()) <= 24
    assert all(part in text for part in ("more threads", "Who made whom wait", "3 events were lost"))


def test_a_long_name_does_not_hide_what_a_thread_waits_for():
    view = TopScreen()
    view.update(scenes.contended("Thread-1 (process_request_thread)" * 3).run(1000 * MS), 0)
    rows = screen(view).partition("Where threads wait\n")[2].partition("\n\n")[0].splitlines()
    assert any("Thread-1" in row for row in rows)
    assert all(re.search(r"\bfor \w", row) for row in rows), rows


def test_names_stay_text():
    view = TopScreen()
    view.update(scenes.contended(scenes.ODD_NAME[10:]).run(1000 * MS), 0)
    assert "[red]\\x1b[2J" in screen(view)
    assert "\x1b" not in screen(view)


class Tmux:
    def __init__(self, socket):
        self.command = ["tmux", "-f", "/dev/null", "-S", str(socket)]

    def __call__(self, *words):
        return subprocess.check_output([*self.command, *words], text=True)

    def until(self, pattern):
        deadline = time.monotonic() + 30
        while not re.search(pattern, text := self("capture-pane", "-p", "-S", "-200"), re.S):
            assert time.monotonic() < deadline, text
            time.sleep(0.1)
        return text


@pytest.fixture
def tmux(tmp_path_factory, hog):
    """Runs top, and prints the terminal's settings before and after it."""
    if not shutil.which("tmux"):
        pytest.skip("needs tmux")
    tmux = Tmux(tmp_path_factory.mktemp("tmux") / "socket")
    top = shlex.join([sys.executable, "-u", "-I", "-c", TOP, str(hog.pid)])
    script = (
        f"trap : INT; echo mode $(stty -g | cksum); {top}; echo status $? mode $(stty -g | cksum); read x"
    )
    tmux("new-session", "-d", "-x", "110", "-y", "36", "sh", "-c", script)
    yield tmux
    tmux("kill-server")


def assert_restored(tmux):
    before, after = re.findall(r"mode (\d+)", tmux.until(r"status 0 mode \d+"))
    assert before == after
    assert tmux("display", "-p", "#{alternate_on} #{cursor_flag}").split() == ["0", "1"]


@pytest.mark.live
def test_top_shows_the_hog_and_obeys_its_keys(tmux, hog):
    text = tmux.until(r"warning gil-hog.*takes/s\n +ticker.*Who made whom wait.*crunch")
    assert "hog kept ticker from the GIL" in text
    tmux("resize-window", "-x", "80", "-y", "24")
    tmux.until(r"(?m)^gilscope top[^\n]*\n.*gil-hog[^\n]*…\n.*takes/s")
    tmux("send-keys", "Down", "Up", "Enter")
    tmux.until(
        r"in tick .*for the GIL +Enter closes it.*tick +views_hog.py.*Meanwhile hog ran.*crunch +views"
    )
    tmux("send-keys", "Enter", "s")
    tmux.until(r"\[GIL hold\].*takes/s\n +hog")
    tmux("send-keys", "p")
    tmux.until("PAUSED")
    tmux("send-keys", "q")
    assert_restored(tmux)
    assert "gil-hog" in tmux.until("status")
    assert hog.poll() is None


@pytest.mark.live
@pytest.mark.parametrize(
    "ending", ["ctrl-c", pytest.param("sigterm", marks=pytest.mark.full), "target exits"]
)
def test_the_terminal_is_restored_however_top_ends(tmux, hog, ending):
    tmux.until("ticker")
    if ending == "ctrl-c":
        tmux("send-keys", "C-c")
    elif ending == "sigterm":
        os.kill(int(re.search(r"top is (\d+)", tmux("capture-pane", "-p", "-a")).group(1)), signal.SIGTERM)
    else:
        hog.stdin.close()
    assert_restored(tmux)


@pytest.mark.live
def test_top_prints_plain_lines_into_a_pipe(hog):
    with subprocess.Popen(
        [sys.executable, "-I", "-c", TOP, str(hog.pid)], stdout=subprocess.PIPE, text=True
    ) as top:
        seen = ""
        while seen.count("gilscope top") < 3 and (line := top.stdout.readline()):
            seen += line
        hog.stdin.close()
        seen += top.stdout.read()
    assert top.returncode == 0
    assert "\x1b" not in seen
    assert "hog kept ticker from the GIL" in seen
    assert len(set(ids := re.findall(r"gil-hog-\w{8}", seen))) == len(ids) > 0
