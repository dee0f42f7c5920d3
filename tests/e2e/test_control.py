"""Finding jobs, and starting, stopping and fetching their recordings."""

import os
import shutil
import signal

import pytest
from harness.fakes import FAKE_ENV, FAKE_JOB, FAKES, start_job
from harness.processes import wait_until
from harness.product import AGENT, CLI, DAEMON, Capture, assert_complete

NOBODY = 65534
ADMINS = 4242


def states(product, *flags):
    return [rank["state"] for rank in product.ranks(*flags)]


def kernels(capture):
    return [rank["kernels"] for rank in capture.report()["ranks"]]


def test_each_recording_holds_only_its_own_window(product):
    product.daemon()
    job = start_job(product, ranks=2)
    for count, level in [(10, "kernels"), (2000, "full"), (30, "kernels")]:
        for process in job:
            process.do("eager 7")
        product.start(2, "--level", level)
        assert states(product) == ["recording"] * 2
        for rank, process in enumerate(job):
            process.do(f"eager {count + rank}")
        capture = product.stop()
        report = capture.report()
        assert_complete(report, ranks=2)
        assert kernels(capture) == [count, count + 1]
        assert (report["ranks"][0]["records"]["api_call"]["stored"] > 0) == (level == "full")
        assert states(product) == ["stopped"] * 2
        assert "stopped" not in product.cli("status").stdout


def test_a_busy_job_loses_nothing_at_the_edges_of_a_window(product):
    product.daemon()
    (job,) = start_job(product)
    job.do("comm 1 0 2", "background nccl 1 5 AllReduce:8", "background eager 3")
    for _ in range(5):
        product.start(1)
        job.do("eager 1")
        assert_complete(product.stop().report(), ranks=1, absent=[1])


def test_cupti_is_left_to_other_profilers_outside_recordings(product):
    product.daemon()
    (job,) = start_job(product)
    assert job.do("comm 1 0 2; repeat 4 nccl 1 5 AllReduce:8; cupti") == "absent"
    assert job.do(f"load {FAKES}/libcupti.so.13; eager 1; cupti") == "untouched"
    (rank,) = wait_until(lambda: [rank for rank in product.ranks() if rank["operations"] == 4], "the ledger")
    assert (rank["state"], rank["pid"], rank["rank"]) == ("watching", job.pid, 0)
    product.start(1)
    assert job.do("eager 1; cupti") == "in-use"
    assert product.ranks()[0]["gpu"] == "GPU-00112233-4455-6677-8899-aabbccddeeff"
    product.stop()
    assert job.do("cupti") == "idle"


def test_the_jobs_own_cupti_is_the_one_used(product):
    own = shutil.copy(FAKES / "libcupti.so.13", product.folder / "libcupti-bundled.so")
    product.daemon()
    (job,) = start_job(product)
    job.do(f"load {own}")
    product.start(1)
    job.do("eager 5")
    with open(f"/proc/{job.pid}/maps") as maps:
        assert {line.split()[-1] for line in maps if "libcupti" in line} == {str(own)}
    assert kernels(product.stop()) == [5]


def test_jobs_are_kept_apart(product):
    product.daemon()
    first, second = start_job(product, 2, "first"), start_job(product, 1, "second")
    assert {job["job"]: job["ranks"] for job in product.json("jobs")["jobs"]} == {"first": [0, 1], "second": [0]}
    ambiguous = product.cli("start")
    assert ambiguous.exit_code != 0 and "--job" in ambiguous.stderr
    product.start(2, "--job", "first")
    product.start(1, "--job", "second")
    for count, process in enumerate(first + second, start=1):
        process.do(f"eager {count}")
    assert kernels(product.stop("--job", "first")) == [1, 2]
    assert states(product, "--job", "second") == ["recording"]
    assert kernels(product.stop("--job", "second")) == [3]


def test_start_fails_when_no_rank_records(product):
    product.daemon()
    assert product.cli("start").exit_code == 1
    (job,) = start_job(product, env={"FAKE_CUPTI_FAIL": "cuptiActivityRegisterCallbacks"})
    start = product.cli("start")
    assert start.exit_code == 1 and "cuptiActivityRegisterCallbacks" in start.stdout + start.stderr
    assert "cuptiActivityRegisterCallbacks" in product.ranks()[0]["problem"]
    assert job.do("eager 5; cupti") == "idle"
    job.succeed()


def test_start_names_the_ranks_that_did_not_begin(product):
    product.daemon()
    common = {**FAKE_ENV, "NDTRACE_JOB": "job", "WORLD_SIZE": 2}
    healthy = product.inject([FAKE_JOB], {**common, "RANK": 0})
    product.inject([FAKE_JOB], {**common, "RANK": 1, "FAKE_CUPTI_FAIL": "cuptiActivityEnable"})
    product.wait_for_ranks(healthy, 2)
    answer = product.json("start")
    assert (answer["answered"], [rank["rank"] for rank in answer["failed"]]) == (1, [1])
    assert "cuptiActivityEnable" in answer["failed"][0]["problem"]
    healthy.do("eager 5")
    quality = product.stop().report()["quality"]
    assert any("cuptiActivityEnable" in warning for warning in quality["warnings"])


@pytest.mark.parametrize(
    "daemon_flags, start_flags",
    [([], ["--duration", "1s"]), (["--default-duration", "1s"], [])],
    ids=["duration", "default_limit"],
)
def test_a_recording_ends_by_itself(product, daemon_flags, start_flags):
    product.daemon(*daemon_flags)
    (job,) = start_job(product)
    job.do("background eager 1")
    product.start(1, *start_flags)
    wait_until(lambda: states(product) == ["stopped"], "the recording to end")
    job.do("kernel too_late 1 8")
    path = product.json("fetch", "-o", product.new_path("capture"))["capture"]
    report = Capture(product, path).report()
    assert_complete(report, ranks=1)
    assert len(report["ranks"][0]["top_kernels"]) == 1


def test_a_recording_outlasts_its_processes(product):
    product.daemon()
    exits, dies = start_job(product, ranks=2)
    product.start(2)
    exits.do("eager 5")
    exits.succeed()
    dies.signal(signal.SIGKILL)
    wait_until(lambda: states(product) == ["exited", "dead"], "both to be gone")
    report = product.stop().report()
    assert report["ranks"][0]["kernels"] == 5
    assert report["quality"]["warnings"], "rank 1's end went unmentioned"


@pytest.mark.skipif(os.geteuid() != 0, reason="acting as a second user needs root")
def test_a_user_sees_and_controls_only_their_own_jobs(product):
    # The checkout may be closed to other users.
    public = product.scratch / "public"
    shutil.copytree(FAKES, public, ignore=shutil.ignore_patterns("CMakeFiles"))
    for binary in (AGENT, CLI):
        shutil.copy(binary, public)
    for path in (product.scratch, public, *public.iterdir()):
        path.chmod(0o755)
    as_nobody = {"user": NOBODY, "group": NOBODY, "extra_groups": [], "cwd": "/"}

    def nobody(*arguments, **identity):
        process = product.spawn([public / CLI.name, *arguments], **{**as_nobody, **identity})
        process.wait()
        return process

    product.daemon("--admin-group", str(ADMINS))
    start_job(product, name="roots")
    env = {"CUDA_INJECTION64_PATH": public / AGENT.name, "LD_LIBRARY_PATH": public, "NDTRACE_JOB": "nobodys"}
    product.wait_for_ranks(product.spawn([public / FAKE_JOB.name], env, **as_nobody), 1, "--job", "nobodys")
    assert {job["job"]: job["uid"] for job in product.json("jobs")["jobs"]} == {"roots": 0, "nobodys": NOBODY}

    listing = nobody("jobs").succeed().stdout
    assert "nobodys" in listing and "roots" not in listing
    assert nobody("start", "--job", "roots").exit_code == 1
    assert states(product, "--job", "roots") == ["watching"]
    product.start(1, "--job", "roots")
    for command in ("status", "stop"):
        assert nobody(command, "--job", "roots").exit_code == 1
    assert states(product, "--job", "roots") == ["recording"]
    nobody("start").succeed()
    assert states(product, "--job", "nobodys") == ["recording"]

    assert "roots" not in nobody("jobs", extra_groups=[ADMINS + 1]).succeed().stdout
    assert "roots" in nobody("jobs", group=ADMINS).succeed().stdout
    output = public / "output"
    output.mkdir()
    os.chown(output, NOBODY, NOBODY)
    nobody("stop", "--job", "roots", "-o", output, extra_groups=[ADMINS]).succeed()
    assert states(product, "--job", "roots") == ["stopped"]


def test_an_unknown_admin_group_is_wrong_usage(product):
    daemon = product.spawn([DAEMON, "--admin-group", "no such group"])
    assert daemon.wait() == 2 and "no such group" in daemon.stderr
