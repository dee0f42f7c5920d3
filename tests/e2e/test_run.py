"""`run` stands between the user and the command without being noticed."""

import os
import shutil
import signal
import time
from pathlib import Path

import pytest
from harness.fakes import FAKE_DISK, FAKE_ENV, FAKE_JOB, record, simulate, start_job
from harness.processes import descendants, wait_until
from harness.product import AGENT, CLI, Capture, assert_warns

RELAYED = [signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2]


def test_each_signal_reaches_the_command(product):
    def default_signals():
        for number in RELAYED:
            signal.signal(number, signal.SIG_DFL)

    traps = "".join(f"trap 'echo got {int(number)}' {int(number)}; " for number in RELAYED)
    script = traps + "echo ready; until read -r -t 0.05; do :; done; exit 42"
    run = product.spawn([CLI, "run", "--", "bash", "-c", script], preexec_fn=default_signals)
    run.wait_for(lambda: "ready" in run.stdout, "the traps")
    for number in RELAYED:
        run.signal(number)
        run.wait_for(lambda: f"got {int(number)}\n" in run.stdout, number.name)
    run.send("end")
    assert run.wait() == 42
    assert "nothing was recorded" in run.stderr


def test_a_command_that_dies_of_a_signal_leaves_its_code_and_its_capture(product):
    path = product.new_path("capture")
    run = product.spawn([CLI, "run", "-o", path, "--", FAKE_JOB], FAKE_ENV)
    run.do("eager 5")
    run.wait_for(lambda: sum(r["kernels"] for r in (product.poll("report", path) or {}).get("ranks", [])), "records")
    run.signal(signal.SIGTERM)
    run.wait_for(lambda: run.exit_code is not None, "the end")
    assert run.exit_code == 128 + signal.SIGTERM
    assert Capture(product, path).report()["ranks"][0]["kernels"] == 5


@pytest.mark.parametrize("command, exit_code", [("./missing", 127), ("/", 126)])
def test_a_command_that_cannot_start_fails_as_in_a_shell(product, command, exit_code):
    run = product.cli("run", "--", command)
    assert run.exit_code == exit_code and "cannot run" in run.stderr


def private_daemon(run):
    (pid,) = [pid for pid in descendants(run.pid) if b"internal-run" in command_line(pid)]
    return pid


def command_line(pid):
    """Empty once the process has ended."""
    try:
        return Path(f"/proc/{pid}/cmdline").read_bytes()
    except OSError:
        return b""


def test_the_daemon_leaves_signals_to_the_command(product):
    path = product.new_path("capture")
    run = product.spawn([CLI, "run", "-o", path, "--", FAKE_JOB], FAKE_ENV)
    run.do("eager 2")
    for number in RELAYED:
        os.kill(private_daemon(run), number)
    run.do("eager 3")
    assert "ended early" not in run.succeed().stderr
    assert Capture(product, path).report()["ranks"][0]["kernels"] == 5


def test_the_daemon_dies_with_the_cli(product):
    run = product.spawn([CLI, "run", "--", FAKE_JOB], {**FAKE_ENV, "TMPDIR": product.scratch})
    run.do("eager 1")
    daemon = private_daemon(run)
    os.kill(daemon, signal.SIGSTOP)  # So that it cannot end by itself.
    run.signal(signal.SIGKILL)
    wait_until(lambda: not command_line(daemon), "the daemon's end")


def test_the_command_outlives_the_daemon(product):
    run = product.spawn([CLI, "run", "--", FAKE_JOB], FAKE_ENV)
    run.do("eager 1")
    os.kill(private_daemon(run), signal.SIGKILL)
    run.send("eager 1", "_exit 9")
    assert run.wait() == 9 and "ended early" in run.stderr


def test_the_command_runs_if_the_daemon_cannot_start(product):
    folder = product.new_path("bin")
    folder.mkdir()
    (folder / "ndtraced").symlink_to("/bin/false")
    run = product.spawn([shutil.copy(CLI, folder), "run", "--", "sh", "-c", "exit 7"], {"NDTRACE_AGENT": AGENT})
    assert run.wait() == 7 and "without being recorded" in run.stderr


@pytest.mark.plain_build
@pytest.mark.parametrize("mib", [50, 90, 150, 300, 700])
def test_a_limit_on_memory_never_costs_the_exit_code(product, mib):
    script = f"ulimit -S -v unlimited; {FAKE_JOB} 'eager 2000'; exit 7"
    limited = ["prlimit", f"--as={mib << 20}:unlimited", CLI, "run", "--", "bash", "-c", script]
    run = product.spawn(limited, FAKE_ENV)
    assert run.wait(timeout_s=120) == 7 and run.stdout == "done \n"


@pytest.mark.plain_build
def test_a_report_that_runs_out_of_memory_says_so(product):
    capture = simulate(product, dp=4, steps=20)
    messages = set()
    for kib in range(1024, 1 << 20, 256):
        report = product.spawn(["prlimit", f"--data={kib << 10}", CLI, "report", capture.path])
        if report.wait() == 0:
            break
        # With the least memory, the program cannot even be loaded.
        if messages or report.exit_code == 1:
            assert report.exit_code == 1, report.describe()
            messages.add(report.stderr)
    assert any("out of memory" in message for message in messages)


@pytest.mark.parametrize("from_start", [True, False])
def test_a_full_disk_is_not_called_saved(product, from_start):
    full, path = product.new_path("full"), product.new_path("capture")
    if from_start:
        full.touch()
    env = {**FAKE_ENV, **FAKE_DISK, "FAKE_DISK_FULL": full, "RANK": 1, "WORLD_SIZE": 2}
    run = product.spawn([CLI, "run", "-o", path, "--", FAKE_JOB], env)
    run.do("eager 1")
    full.touch()
    run.send("eager 5", "exit 7")
    assert run.wait() == 7
    assert "is incomplete" in run.stderr and "No space left" in run.stderr and "saved" not in run.stderr


def test_a_frozen_disk_only_delays_the_exit_code(product):
    frozen = product.new_path("frozen")
    frozen.touch()
    run = product.spawn(
        [CLI, "run", "--", FAKE_JOB, "eager 5", "exit 7"], {**FAKE_ENV, **FAKE_DISK, "FAKE_DISK_FROZEN": frozen}
    )
    assert run.wait(timeout_s=120) == 7 and "its disk may be stuck" in run.stderr


def test_a_missing_daemon_is_named_before_the_command_starts(product):
    folder = product.new_path("bin")
    folder.mkdir()
    run = product.spawn([shutil.copy(CLI, folder), "run", "--", "echo", "started"], {"NDTRACE_AGENT": AGENT})
    assert run.wait() == 1 and str(folder / "ndtraced") in run.stderr and run.stdout == ""


def test_the_report_goes_to_stderr(product):
    capture, run = product.run([FAKE_JOB, "eager 5"], "--json", env=FAKE_ENV)
    assert run.stdout == "done \n"
    assert '"kernels"' in run.stderr and str(capture.path) in run.stderr


def test_a_part_that_was_copied_counts_once(product):
    capture = record(product, "eager 5")
    (part,) = capture.path.glob("part-*")
    shutil.copytree(part, capture.path / "copy")
    (shutil.copytree(part, capture.path / "part-0") / "manifest").unlink()
    report = capture.report()
    assert [rank["kernels"] for rank in report["ranks"]] == [5]
    assert_warns(report, "copy of another part")


def test_a_new_thread_in_each_step_leaves_the_steps_whole(product):
    steps = 4500
    step = "kernel gemm 20 7; autograd kernel gemm_backward 40 7; kernel multi_tensor_apply_adam 5 7"
    path = product.new_path("capture")
    run = product.spawn([CLI, "run", "-o", path, "--", FAKE_JOB], FAKE_ENV)
    for _ in range(steps // 500):
        run.do("; ".join([step] * 500))
        time.sleep(0.25)  # Each thread holds one of CUPTI's buffers until the next flush.
    run.succeed()
    report = Capture(product, path).report()
    assert len(report["steps"]["list"]) >= steps - 2 and report["findings"] == []
    (phases,) = Capture(product, path).slices("phase").values()
    assert sum(each["name"].startswith("backward") for each in phases) >= steps - 2


def test_captures_come_with_digests(product):
    assert len(list(record(product, "eager 5").path.rglob("*.digest"))) == 1
    product.daemon()
    job = start_job(product, ranks=2)
    product.start(2)
    for process in job:
        process.do("eager 5")
    product.stop()
    path = product.new_path("capture")
    assert [rank["kernels"] for rank in product.json("fetch", "--ranks", "1", "-o", path)["ranks"]] == [5, 5]
    assert (len(list(path.rglob("*.digest"))), len(list(path.rglob("*.seg")))) == (2, 1)


@pytest.mark.plain_build
def test_the_cli_makes_digests_that_are_too_large_for_the_daemon(product):
    product.daemon("--digest-memory-mib", "1")
    (job,) = start_job(product)
    product.start(1)
    job.do("eager 20000")
    path = product.new_path("capture")
    assert "1 MiB" in product.cli("stop", "-o", path).succeed().stderr
    assert len(list(path.rglob("*.digest"))) == 1
    assert Capture(product, path).report()["ranks"][0]["kernels"] == 20000
