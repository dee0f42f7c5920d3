"""What the daemon tells systemd, and what systemd makes of the unit. tests/deploy boots the two together."""

import contextlib
import ctypes
import os
import re
import shutil
import signal
import socket
from pathlib import Path

import pytest
from harness.product import DAEMON, ROOT

UNIT = ROOT / "deploy/package/ndtraced.service"
PTRACE_DETACH, PTRACE_SEIZE, PTRACE_INTERRUPT, WAIT_FOR_THREADS = 17, 0x4206, 0x4207, 0x40000000


def name_of(thread):
    with contextlib.suppress(OSError):
        return (thread / "comm").read_text()


class Supervisor:
    """Stands in for systemd's end of NOTIFY_SOCKET."""

    def __init__(self, product, *flags, abstract=False, **env):
        path = str(product.scratch / "notify")
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._socket.bind("\0" * abstract + path)
        self._socket.setblocking(False)
        self._heard = []
        self.daemon = product.spawn([DAEMON, *flags], {"NOTIFY_SOCKET": "@" * abstract + path, **env})

    def heard(self):
        with contextlib.suppress(BlockingIOError):
            while True:
                self._heard.append(self._socket.recv(4096).decode())
        return self._heard

    def expect(self, words, times=1):
        """Waits for that many further messages in a row with these words."""
        before = len(self.heard())

        def ready():
            latest = self.heard()[before:][-times:]
            return len(latest) == times and all(words in message for message in latest)

        self.daemon.wait_for(ready, words)


@pytest.mark.parametrize("abstract", [False, True], ids=["path", "abstract"])
def test_ready_means_that_the_sockets_answer(product, abstract):
    systemd = Supervisor(product, abstract=abstract, WATCHDOG_USEC=1000, WATCHDOG_PID=1)
    systemd.daemon.wait_for(systemd.heard, "a message")
    assert product.json("jobs")["jobs"] == []
    systemd.daemon.signal(signal.SIGTERM)
    systemd.daemon.succeed()
    assert [message.split("\n")[0] for message in systemd.heard()] == ["READY=1", "STOPPING=1"]
    assert (product.scratch / "run/agent").is_dir()


def test_a_daemon_that_cannot_start_is_never_ready(product):
    product.daemon()
    systemd = Supervisor(product)
    assert (systemd.daemon.wait(), systemd.heard()) == (1, [])


def test_a_missing_supervisor_does_no_harm(product):
    daemon = product.daemon(env={"NOTIFY_SOCKET": "/no/socket", "WATCHDOG_USEC": "x"})
    daemon.wait_for(lambda: "/no/socket" in daemon.stderr, "its complaint")
    assert product.json("jobs")["jobs"] == []


@pytest.mark.parametrize("name", ["control.sock", "agent/agent.sock"])
def test_the_watchdog_starves_while_a_socket_is_gone(product, name):
    systemd = Supervisor(product, WATCHDOG_USEC=600_000)
    systemd.expect("WATCHDOG=1", 2)
    path = product.scratch / "run" / name
    path.rename(product.scratch / "aside")
    systemd.expect(name, 3)
    assert "WATCHDOG" not in systemd.heard()[-1]
    (product.scratch / "aside").rename(path)
    systemd.expect("WATCHDOG=1")


def test_the_watchdog_starves_while_one_thread_is_stuck(product):
    systemd = Supervisor(product, WATCHDOG_USEC=600_000)
    systemd.expect("WATCHDOG=1")
    threads = Path(f"/proc/{systemd.daemon.pid}/task").iterdir()
    (ticker,) = (int(thread.name) for thread in threads if name_of(thread) == "ndtrace-tick\n")
    # It stops that thread alone, as a dead file system would.
    ptrace = ctypes.CDLL(None).ptrace
    if ptrace(PTRACE_SEIZE, ticker, None, None) != 0:
        pytest.skip("ptrace is not allowed here")
    try:
        ptrace(PTRACE_INTERRUPT, ticker, None, None)
        os.waitpid(ticker, WAIT_FOR_THREADS)
        systemd.expect("untended", 3)
        assert "WATCHDOG" not in systemd.heard()[-1]
    finally:
        ptrace(PTRACE_DETACH, ticker, None, None)
    systemd.expect("WATCHDOG=1")


def test_systemd_accepts_the_unit_and_finds_it_hardened(product):
    root = product.folder / "root"
    (root / "usr/bin").mkdir(parents=True)
    shutil.copy(DAEMON, root / "usr/bin")
    shutil.copytree("/lib/systemd/system", root / "usr/lib/systemd/system", symlinks=True)
    unit = shutil.copy(UNIT, root / "usr/lib/systemd/system")
    verify = product.spawn(["systemd-analyze", "verify", "--man=no", f"--root={root}", unit]).succeed()
    assert "ndtraced" not in verify.stdout + verify.stderr
    security = product.spawn(["systemd-analyze", "security", "--offline=true", UNIT]).succeed()
    assert float(re.search(r"exposure level for ndtraced.service: ([\d.]+)", security.stdout)[1]) <= 2.5
