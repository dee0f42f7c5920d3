"""Beside other profilers and old libraries, the agent records what can be had, and says what is missing."""

import re
import shutil

import pytest
from harness.fakes import FAKE_ENV, FAKE_JOB, FAKES, record, spooled_kernels, start_job
from harness.processes import wait_until
from harness.product import AGENT, BUILD, assert_complete, assert_warns, kernel_counts

MS = 1_000_000
PROFILER = f"load {FAKES}/libprofiler.so.1"
START, STOP = "call FakeProfilerStart", "call FakeProfilerStop"
REFUSED = "it sees no kernels until the process restarts"
CUT_OFF = "records stopped before the recording did"


def profiled_job(product, *before):
    product.daemon("--lead", "1ms")
    (job,) = start_job(product)
    job.do(PROFILER, *before)
    return job


def assert_exact_recording(product, job):
    product.start(1)
    job.do("kernel work 100000 7", "eager 9")
    report = product.stop().report()
    assert_complete(report, ranks=1)
    assert (report["ranks"][0]["kernels"], report["ranks"][0]["complete"]) == (10, True)
    assert report["ranks"][0]["compute_ns"] == pytest.approx(100 * MS, rel=0.01)
    return report


def test_a_profiler_before_and_after_a_recording(product):
    job = profiled_job(product)
    assert_exact_recording(product, job)
    for _ in range(2):
        assert job.do(START, "eager 7", STOP) == "7"
        assert_warns(assert_exact_recording(product, job), "another profiler holds CUPTI's callbacks")


def test_a_profiler_that_finds_the_slot_taken_changes_nothing_and_is_named(product):
    job = profiled_job(product)
    product.start(1)
    job.do("eager 5")
    assert product.ranks()[0]["problem"] == ""
    assert job.do(START, "kernel work 20000 7", "eager 6", STOP) == "0"
    wait_until(lambda: REFUSED in product.ranks()[0]["problem"], "`status` to say it")
    report = product.stop().report()
    assert_complete(report, ranks=1)
    assert (report["ranks"][0]["kernels"], report["ranks"][0]["complete"]) == (12, True)
    assert_warns(report, REFUSED)
    assert REFUSED in product.ranks()[0]["problem"]


def record_seven_kernels_once_begun(product, job):
    def has_kernels():
        job.do("eager 1")
        return any(spooled_kernels(product))

    wait_until(has_kernels, "the first kernel")
    job.do("repeat 7 kernel later 1 7")
    report = product.stop().report()
    assert_complete(report, ranks=1)
    assert kernel_counts(report["ranks"][0])["later"] == 7
    return report


def test_a_recording_begins_after_a_long_blocking_copy(product):
    product.daemon("--lead", "2s")
    (job,) = start_job(product)
    release = product.new_path("release")
    job.do("load libcupti.so.13")
    job.send(f"call FakeCuptiAwaitCallbacks; tolist {release}")
    (late,) = product.start(1)["limited"]
    assert "Tensor.tolist()" in late["problem"]
    wait_until(lambda: "put off" in product.ranks()[0]["problem"], "`status` to say it")
    release.touch()
    assert_warns(record_seven_kernels_once_begun(product, job), "put off")


@pytest.mark.parametrize("stopped_meanwhile", [False, True])
def test_a_recording_begins_when_cupti_took_long_to_set_up(product, stopped_meanwhile):
    product.daemon()
    release = product.new_path("release")
    (job,) = start_job(product, env={"FAKE_CUPTI_WAIT": release})
    (late,) = product.start(1)["limited"]
    assert "did not begin in time" in late["problem"]
    if stopped_meanwhile:
        stop = product.cli("stop", "-o", product.new_path("capture"))
        assert stop.exit_code == 1 and "holds no records" in stop.stderr and "stuck. The recording" in stop.stderr
        release.touch()
        product.start(1)
        job.do("repeat 7 kernel later 1 7")
        assert kernel_counts(product.stop().report()["ranks"][0]) == {"later": 7}
    else:
        release.touch()
        record_seven_kernels_once_begun(product, job)


@pytest.mark.parametrize(
    "before, during",
    [
        pytest.param([START, STOP], ["eager 5", START, "eager 7", STOP], id="takes_the_buffers"),
        pytest.param([START], ["eager 5", STOP], id="turns_records_off"),
        pytest.param([], ["eager 5", "call FakeProfilerBargeIn", STOP], id="ignores_the_slot"),
    ],
)
def test_a_profiler_during_a_recording_is_a_stated_loss(product, before, during):
    job = profiled_job(product, *before)
    product.start(1)
    job.do(*during, "graph 10 10")
    report = product.stop().report()
    assert_warns(report, CUT_OFF)
    assert report["quality"]["incomplete_ranks"] == [0]
    assert_exact_recording(product, job)


def test_what_came_before_a_profiler_changed_the_clock_keeps_its_times(product):
    job = profiled_job(product)
    product.start(1)
    job.do("kernel work 100000 7")
    wait_until(lambda: spooled_kernels(product) == [1], "the kernel to reach the daemon's disk")
    job.do("call FakeProfilerBargeIn", "eager 7", STOP)
    report = product.stop().report()
    assert_warns(report, CUT_OFF)
    assert report["ranks"][0]["compute_ns"] == pytest.approx(100 * MS, rel=0.01)
    assert report["ranks"][0]["losses"] == {"never_delivered": 7}


SCRIPT = [
    "comm 1 0 2 network; comm 2 1 2",
    "nccl 1 5 AllReduce:8; nccl 2 5 Send:8:0 Recv:8:0",
    "capture; nccl 1 5 AllGather:8; end-capture; replay 2",
    "destroy 2",
]
COLLECTIVES, PROXY_OPERATIONS, LAUNCHES = 1 << 1, 1 << 3, 1 << 11


def beside_site_plugin(product, env):
    """Checks that the plugin hears the same as it does alone, and returns the capture."""
    env = {**FAKE_ENV, "FAKE_PLUGIN_MASK": COLLECTIVES, **env}
    alone = product.spawn([FAKE_JOB, *SCRIPT], env)
    capture, traced = product.run([FAKE_JOB, *SCRIPT], env=env)
    assert "plugin: start" in alone.succeed().stdout
    assert traced.stdout == alone.stdout
    return capture


def functions(capture):
    return [[each["function"] for each in kernel["args"].get("operations", [])] for kernel in capture.slices("nccl")[0]]


ALL_FUNCTIONS = [["AllReduce"], ["Send", "Recv"], ["AllGather"], ["AllGather"]]


@pytest.mark.parametrize(
    "nccl, plugin, mask",
    [
        (22809, 5, COLLECTIVES),
        (22809, 5, PROXY_OPERATIONS | LAUNCHES),
        (22809, 4, PROXY_OPERATIONS),
        (22602, 3, COLLECTIVES),
    ],
)
def test_the_sites_plugin_hears_what_it_would_alone(product, nccl, plugin, mask):
    env = {"FAKE_NCCL_VERSION": nccl, "NCCL_PROFILER_PLUGIN": f"v{plugin}", "FAKE_PLUGIN_MASK": mask}
    assert functions(beside_site_plugin(product, env)) == ALL_FUNCTIONS


def test_a_plugin_under_the_default_name_is_found(product):
    shutil.copy(FAKES / "libnccl-profiler-v5.so", product.folder / "libnccl-profiler.so")
    assert functions(beside_site_plugin(product, {"LD_LIBRARY_PATH": f"{FAKES}:{product.folder}"})) == ALL_FUNCTIONS


def test_a_plugin_named_in_nccls_file_is_found_by_child_processes_too(product):
    (product.folder / ".nccl.conf").write_text("NCCL_DEBUG=WARN\nNCCL_PROFILER_PLUGIN=v5\n")
    env = {**FAKE_ENV, "HOME": product.folder, "FAKE_PLUGIN_MASK": COLLECTIVES}
    job = product.inject([FAKE_JOB, "exec comm 7 1 2"], env)
    assert "plugin: rank 1 of 2 in 7" in job.succeed().stdout


def test_the_agent_may_be_named_as_the_plugin(product):
    (product.folder / "alias.so").symlink_to(AGENT)
    capture = record(product, *SCRIPT, env={"NCCL_PROFILER_PLUGIN": product.folder / "alias.so"})
    assert functions(capture) == ALL_FUNCTIONS


def test_a_plugin_too_old_to_share_with_keeps_its_events(product):
    report = beside_site_plugin(product, {"NCCL_PROFILER_PLUGIN": "v3"}).report()
    assert report["ranks"][0]["unattributed_kernels"] == 4
    assert_warns(report, "older than interface v4")


@pytest.mark.parametrize("env", [{"FAKE_NCCL_VERSION": 21701}, {"NCCL_PROFILER_PLUGIN": "none"}], ids=["old", "off"])
def test_an_nccl_without_plugins_is_named(product, env):
    assert_warns(record(product, *SCRIPT, env=env).report(), "NCCL 2.23 or newer")


def test_equal_hashes_of_nccl_2_23_are_named(product):
    env = {"FAKE_NCCL_VERSION": 22304, "NDTRACE_NCCL_SOURCE": "plugin"}
    report = record(product, *["comm 1 0 2; nccl 1 5 AllReduce:8"] * 2, env=env).report()
    assert_warns(report, "two communicators one hash")


@pytest.mark.parametrize(
    "env, cause",
    [({"NDTRACE_CUPTI": "/no/libcupti.so"}, "NDTRACE_CUPTI cannot be opened"), ({"FAKE_CUPTI_VERSION": 17}, "too old")],
    ids=["missing", "old"],
)
def test_without_cupti_the_ledger_is_recorded(product, env, cause):
    product.daemon("--lead", "1ms")
    (job,) = start_job(product, env=env)
    for count in (3, 4):
        (limited,) = product.start(1)["limited"]
        assert cause in limited["problem"]
        job.do(f"comm {count} 0 2; push step; eager 5; repeat {count} nccl {count} 5 AllReduce:8; pop")
        report = product.stop().report()
        (rank,) = report["ranks"]
        # An operation has a row for its call, and one for its plan.
        assert (rank["records"]["operation"]["stored"], rank["records"]["range"]["stored"]) == (2 * count, 2)
        assert (rank["kernels"], rank["complete"]) == (0, False)
        assert_warns(report, cause)
    capture = record(product, *SCRIPT, env=env)
    assert_warns(capture.report(), cause)
    assert re.search(r"^ *0 .*( +unknown){5}", product.cli("report", capture.path, "--full").stdout, re.MULTILINE)


@pytest.mark.skipif(not (BUILD / "tests/cupti12/libagent.so").exists(), reason="tests/run.sh installs CUPTI 12")
@pytest.mark.parametrize("built_for_12, runs_on_12", [(True, True), (True, False), (False, True)])
def test_either_headers_serve_either_cupti(product, built_for_12, runs_on_12):
    env = {
        "NDTRACE_AGENT": BUILD / "tests/cupti12/libagent.so" if built_for_12 else AGENT,
        "NDTRACE_CUPTI": BUILD / "tests/cupti12/libcupti.so.12" if runs_on_12 else FAKES / "libcupti.so.13",
    }
    capture = record(product, *SCRIPT, "kernel work 5000 7; copy 2; memset 3", flags=["--level", "full"], env=env)
    report = capture.report()
    assert_complete(report, ranks=1, absent=[1])
    (rank,) = report["ranks"]
    assert (rank["kernels"], rank["copies"], rank["memsets"]) == (5, 2, 3)
    assert rank["compute_ns"] == pytest.approx(5 * MS, rel=0.01)
    assert functions(capture) == ALL_FUNCTIONS
