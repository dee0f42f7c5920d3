"""The overview that `report` prints by default."""

import contextlib
import os
import pty
import re
import shutil
import subprocess
import termios
from pathlib import Path

import pytest
from harness.fakes import simulate
from harness.product import CLI, ROOT

PAUSES = ROOT / "tests/captures/pytorch/pp2-fsdp2-pauses"
FOLDERS = [ROOT / "tests/captures/pytorch", *filter(None, [os.environ.get("NDTRACE_SAMPLE_CAPTURES")])]
REAL = sorted({part.parent for folder in FOLDERS for part in Path(folder).glob("*/part-*")})
COLOUR = re.compile(r"\x1b\[[\d;]*m")


def on_a_terminal(product, *arguments, columns=80, **variables):
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, columns))
    env = {name: str(value) for name, value in product.env.items() if name != "NO_COLOR"}
    with subprocess.Popen([CLI, *arguments], stdout=theirs, env={**env, "TERM": "xterm", **variables}) as process:
        os.close(theirs)
        text = b""
        with contextlib.suppress(OSError):  # Linux ends a terminal's output with EIO.
            while more := os.read(ours, 65536):
                text += more
    os.close(ours)
    assert process.returncode == 0
    return text.decode().replace("\r\n", "\n")


def rows_of(text, columns=80):
    return sum(max(1, -(-len(line) // columns)) for line in COLOUR.sub("", text).splitlines())


@pytest.mark.parametrize("capture", REAL, ids=lambda path: path.name)
def test_the_overview_of_a_real_job_fits_40_rows_and_has_each_finding(product, capture):
    text = on_a_terminal(product, "report", capture)
    assert rows_of(text) <= 40
    words = " ".join(COLOUR.sub("", text).split())
    report = product.json("report", capture)
    assert words.startswith(report["verdict"][0]) and "█" in words
    for finding in report["findings"]:
        assert finding["kind"] in words and f"Next: {finding['next']}" in words


def test_many_warnings_and_findings_are_counted_where_they_do_not_fit(product):
    options = {"pp": 4, "dp": 4, "tp": 2, "missing_ranks": "9", "clock_offset_ns": 10**9, "fault": "ragged_batches"}
    capture = simulate(product, **options)
    assert rows_of(on_a_terminal(product, "report", capture.path, columns=60), 60) <= 40
    full = product.cli("report", capture.path, "--full").succeed().stdout
    quality = capture.report()["quality"]
    assert quality["warnings"] and all(line in full for line in quality["warnings"] + quality["not_checked"])


def test_colour_is_only_for_a_terminal_that_wants_it(product):
    coloured = on_a_terminal(product, "report", PAUSES)
    assert COLOUR.search(coloured) and on_a_terminal(product, "report", PAUSES, NO_COLOR="") == coloured
    for variables in {"NO_COLOR": "1"}, {"TERM": "dumb"}:
        assert on_a_terminal(product, "report", PAUSES, **variables) == COLOUR.sub("", coloured)
    assert "\x1b" not in product.cli("report", PAUSES).succeed().stdout


@pytest.mark.parametrize("name", ["it's $(touch ran) `touch ran`", "two\nlines\x1b[2J", "-dash"])
def test_the_commands_at_the_end_can_be_pasted(product, name):
    shutil.copytree(PAUSES, product.folder / name)
    commands = product.cli("report", f"./{name}").succeed().stdout.partition("To go deeper\n")[2]
    assert len(commands.splitlines()) == 3
    product.spawn(["bash", "-ec", commands], {"PATH": f"{CLI.parent}:{os.environ['PATH']}"}).succeed()
    assert {"report.html", "timeline.pftrace", "ran"} & set(os.listdir(product.folder)) == {
        "report.html",
        "timeline.pftrace",
    }
