"""Child processes whose output is kept and whose every wait is bounded."""

import contextlib
import os
import shlex
import signal
import subprocess
import time
from pathlib import Path

TIMEOUT_S = 90


def wait_until(condition, what, timeout_s=TIMEOUT_S):
    """Returns the first true value of condition()."""
    deadline = time.monotonic() + timeout_s
    pause_s = 0.002
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited {timeout_s} s for {what}"
        time.sleep(pause_s)
        pause_s = min(2 * pause_s, 0.05)
    return value


def descendants(pid):
    children = {}
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError, IndexError):
            parent = int(stat.read_bytes().rpartition(b")")[2].split()[1])
            children.setdefault(parent, []).append(int(stat.parent.name))
    found = [pid]
    for parent in found:
        found += children.get(parent, [])
    return found[1:]


class Process:
    """Output goes to files, so that a child never blocks on a pipe."""

    def __init__(self, command, log_stem, env, **popen_options):
        self.command = [str(word) for word in command]
        self._out, self._err = Path(f"{log_stem}.out"), Path(f"{log_stem}.err")
        self._commands_sent = 0
        with self._out.open("wb") as out, self._err.open("wb") as err:
            self._popen = subprocess.Popen(
                self.command, stdin=subprocess.PIPE, stdout=out, stderr=err, env=env, bufsize=0, **popen_options
            )
        self.pid = self._popen.pid

    @property
    def stdout(self):
        return self._out.read_text(errors="replace")

    @property
    def stdout_bytes(self):
        return self._out.read_bytes()

    @property
    def stderr(self):
        return self._err.read_text(errors="replace")

    @property
    def exit_code(self):
        """None while it runs; minus the signal's number if one ended it."""
        return self._popen.poll()

    def end_input(self):
        self._popen.stdin.close()

    def wait(self, timeout_s=TIMEOUT_S):
        """Ends the process's input and returns its exit code."""
        self.end_input()
        return self._popen.wait(timeout_s)

    def succeed(self, timeout_s=TIMEOUT_S):
        assert self.wait(timeout_s) == 0, self.describe()
        return self

    def wait_for(self, condition, what):
        """Like wait_until, but gives up as soon as the process has ended."""

        def check():
            running = self.exit_code is None
            value = condition()
            assert value or running, f"ended before {what}: {self.describe()}"
            return value

        return wait_until(check, what)

    def send(self, *lines):
        """Gives commands to a scripted job, which answers each with a line that begins with "done"."""
        self._popen.stdin.write("".join(f"{line}\n" for line in lines).encode(errors="surrogateescape"))
        self._commands_sent += len(lines)

    def answers(self):
        return [line[4:].strip() for line in self.stdout.splitlines() if line.startswith("done")]

    def has_answered(self):
        return len(self.answers()) >= self._commands_sent

    def do(self, *lines):
        """Sends commands, waits for all that were sent, and returns the last answer."""
        self.send(*lines)
        self.wait_for(self.has_answered, f"the answer to {lines}")
        return self.answers()[-1]

    def signal(self, number):
        self._popen.send_signal(number)

    def kill(self):
        """Kills its descendants too: launchers put workers in sessions of their own."""
        if self.exit_code is None:
            for pid in [self.pid, *descendants(self.pid)]:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
        self.wait()

    def describe(self):
        state = "still running" if self.exit_code is None else f"exit code {self.exit_code}"
        tails = [text[-2500:].rstrip() for text in (self.stdout, self.stderr) if text.strip()]
        return "\n".join([f"$ {shlex.join(self.command)}  # {state}", *tails])
