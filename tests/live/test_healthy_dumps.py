"""A dump of a healthy job never gives an error, whenever it is taken. It is quick, and needs no root."""

import http.client
import json
import os
import random
import socket
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import pytest

from tests.live import harness
from tests.live.harness import CASES, GILSCOPE, TIMEOUT_S, WORKLOADS, dump, running
from tests.live.hung_jobs import HANGS, SETTLE_S, STALL, started, summaries
from tests.live.test_privileges import CALLER
from tests.live.users import as_user, finished
from tests.machine import SLOWDOWN
from tests.pythons import build, python_for

pytestmark = [pytest.mark.live, pytest.mark.timeout(300)]

DUMPS = 5
HANG_KINDS = "deadlock", "fork-lost-threads", "process-died", "exit-blocked", "stall"
SERVERS = {
    "gunicorn": "gunicorn --workers=2 --bind=fd://{} web_app:wsgi",
    "gunicorn-threads": "gunicorn --workers=2 --threads=3 --bind=fd://{} web_app:wsgi",
    "gunicorn-gevent": "gunicorn --workers=2 --worker-class=gevent --bind=fd://{} web_app:wsgi",
    "uvicorn": "uvicorn --lifespan=off --log-level=error --fd={} web_app:asgi",
    "uvicorn-workers": "uvicorn --lifespan=off --log-level=error --workers=2 --fd={} web_app:asgi",
}


def check_dumps(process, *flags):
    for _ in range(DUMPS):
        time.sleep(random.uniform(0, 0.5))
        report = dump(process.pid, *flags)
        assert summaries(report, "error") == []
        assert [summary for summary in summaries(report) if summary.startswith(HANG_KINDS)] == []
        assert report["verdict"]["state"] in ("healthy", "limited"), report["verdict"]
    assert process.poll() is None


def get(address):
    with closing(http.client.HTTPConnection(*address, timeout=TIMEOUT_S)) as connection:
        connection.request("GET", "/")
        response = connection.getresponse()
        assert (response.status, bool(response.read())) == (200, True)


@contextmanager
def under_load(address):
    stop = threading.Event()

    def client():
        while not stop.is_set():
            get(address)

    with ThreadPoolExecutor(4) as pool:
        clients = [pool.submit(client) for _ in range(4)]
        try:
            yield
        finally:
            stop.set()
    for each in clients:
        each.result()


def check_server(process, address):
    """Dumps it under load, and then once it has been idle for longer than --stall, with a silent client."""
    get(address)
    with under_load(address):
        check_dumps(process)
    with socket.create_connection(address):
        time.sleep(SETTLE_S)
        check_dumps(process, *STALL)


@pytest.mark.full
@pytest.mark.parametrize("name", SERVERS)
def test_a_server_idle_and_under_load(tmp_path, name):
    pytest.importorskip(SERVERS[name].split()[0])
    env = {**os.environ, "HOME": str(tmp_path), "PYTHONPATH": str(HANGS)}
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = sys.executable, "-m", *SERVERS[name].format(listener.fileno()).split()
        with running(*command, cwd=tmp_path, env=env, pass_fds=[listener.fileno()]) as server:
            check_server(server, listener.getsockname())


@pytest.mark.full
def test_the_web_workload_idle_and_under_load():
    with running(python_for("debian"), WORKLOADS / "web.py") as server:
        check_server(server, ("127.0.0.1", int(server.stdout.readline())))


def workload(line, python="debian"):
    return pytest.param(line, python, marks=[pytest.mark.full, *build(python).marks], id=f"{line}-{python}")


@pytest.mark.parametrize(
    ("line", "python"),
    [
        workload("echo.py 1000"),
        workload("echo.py 1000", "conda-3.14t"),
        workload("forked_workers.py 4 600"),
        workload("parked_threads.py 50"),
        workload("server_churn.py"),
        workload("train.py 1000", "torch-2.13"),
    ],
)
def test_a_workload(line, python):
    program, *arguments = line.split()
    with running(python_for(python), WORKLOADS / program, *arguments) as process:
        check_dumps(process)


def test_a_user_can_dump_a_hang_between_their_own_processes():
    """Without CAP_SYS_PTRACE. Both sides may read any file, since the checkout may be private."""
    user = as_user(CALLER, ["dac_read_search"])
    with started(*user, python_for("debian"), CASES / "mp_join_before_get.py") as process:
        time.sleep(1 * SLOWDOWN)
        done = finished(*user, GILSCOPE, "dump", "--json", "-p", process.pid)
    if "ptrace_scope" in done.stderr:
        pytest.skip("Yama lets nobody but root read a process that is not its own child")
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert [each["kind"] for each in report["findings"]] == ["deadlock"], report["verdict"]
    assert "pipe" in report["verdict"]["summary"]


@pytest.mark.wheels
@pytest.mark.alone
def test_a_dump_of_pytorch_takes_under_one_and_a_half_seconds():
    def seconds():
        began = time.monotonic()
        assert "train.py" in harness.run("dump", "-p", process.pid).stdout
        return time.monotonic() - began

    with running(python_for("torch-2.13"), WORKLOADS / "train.py", 1000) as process:
        harness.wait_until(lambda: "feed" in json.dumps(dump(process.pid)))
        took = sorted(seconds() for _ in range(3))
    assert took[1] < 1.5 * SLOWDOWN, took
