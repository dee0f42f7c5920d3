"""`stacks` and `hang` show where real CPythons stand, with nobody recording."""

import json

import pytest
from harness.fakes import start_job
from harness.processes import wait_until
from harness.product import BUILD, ROOT
from harness.python import SCRIPT, VERSIONS, line_of, python, start_python_job

pytestmark = pytest.mark.plain_build


def frames(thread):
    """Innermost first. Before 3.11 a function's name lacks its class."""
    return [(frame["function"].split(".")[-1], frame["line"]) for frame in thread["stack"] or []]


def at(*names):
    return [(name, line_of(name)) for name in names]


def wait_for_thread(product, job, innermost):
    def found():
        threads = product.json("stacks")["threads"]
        return next((t for t in threads if frames(t)[: len(innermost)] == innermost and t["state"] == "sleeping"), None)

    return job.wait_for(found, f"a thread in {innermost}")


@pytest.mark.parametrize("version", [*VERSIONS, "system"])
def test_every_kind_of_frame_is_read(product, version):
    product.daemon()
    (job,) = start_python_job(product, version)
    job.do("fork_worker()", "spawn_worker()")
    job.do("in_thread(recurse, 20)", "in_thread(recurse, 900)", "in_thread(consume)", "in_thread(读取_données)")

    assert wait_for_thread(product, job, at("sleep", *["recurse"] * 21) + [("run", ANY_LINE)])["role"] == "python"
    deep = wait_for_thread(product, job, at("sleep", *["recurse"] * 254))
    assert deep["stack"][255:] == [{"function": "(outer frames left out)", "file": "", "line": None}]
    assert wait_for_thread(product, job, at("sleep", "batches", "consume"))["stack"][0]["file"] == str(SCRIPT)
    odd = wait_for_thread(product, job, [*at("sleep"), ("𠮷", 4), ("é", 3), ("<module>", 5)])
    assert (odd["stack"][1]["file"], odd["stack"][4]["function"]) == ("/data/caf\\xe9 \\x1b[2J.py", "读取_données")
    assert wait_for_thread(product, job, at("__getitem__"))["role"] == "child_python"
    assert wait_for_thread(product, job, [("spawned", 2)])["role"] == "child_python"

    job.send("hold_gil()")
    main = wait_for_thread(product, job, at("hold_gil"))
    assert (main["role"], main["holds_gil"]) == ("main", True) and "sleep" in main["blocked_in"]
    text = product.cli("stacks").succeed().stdout
    assert f"hold_gil ({SCRIPT}:{line_of('hold_gil')})" in text and "holding the GIL" in text and "\x1b" not in text


class AnyLine:
    def __eq__(self, other):
        return other > 0


ANY_LINE = AnyLine()


def test_the_odd_rank_comes_first_and_hang_shows_it_beside_its_victims(product):
    product.daemon("--stall-after", "2s")
    job = start_python_job(product, ranks=4)
    for rank, process in enumerate(job):
        process.do(f"gpu('comm 1 {rank} 4; nccl 1 5 AllReduce:8')")
        if rank == 2:
            process.send("fork_worker() or consume()")
        else:
            process.send("gpu('nccl 1 -1 AllReduce:8') or sleep()")
    hang = job[0].wait_for(lambda: (hang := product.json("hang"))["findings"] and hang, "a finding")
    (root,) = hang["findings"][0]["roots"]
    assert (root["rank"], frames(root)[:3]) == (2, at("sleep", "batches", "consume"))
    assert [frames(thread)[0] for thread in root["threads"]] == at("sleep", "__getitem__")
    assert [(thread["ranks"], frames(thread)[1][0]) for thread in hang["other_threads"]] == [([0, 1, 3], "<module>")]
    text = product.cli("hang").succeed().stdout
    assert text.index("Rank 2, main thread") < text.index("in a child process") < text.index("Ranks 0-1,3, main")

    mains = [thread["ranks"] for thread in product.json("stacks")["threads"] if thread["role"] == "main"]
    assert mains == [[2], [0, 1, 3]]
    assert {tuple(thread["ranks"]) for thread in product.json("stacks", "--ranks", "1,3")["threads"]} == {(1, 3)}
    refused = product.cli("stacks", "--ranks", "9")
    assert refused.wait() == 1 and "no rank 9" in refused.stderr

    # The evidence of the stall outlasts the job.
    job[0].wait_for(lambda: list(product.state.glob("ledgers/*/snapshot")), "the evidence")
    for process in job:
        process.kill()
    saved = job_ended(product)
    assert frames(saved["findings"][0]["roots"][0])[:3] == at("sleep", "batches", "consume")


def job_ended(product):
    wait_until(lambda: product.json("stacks")["saved"], "the saved evidence")
    return product.json("hang")


def test_a_job_without_python_has_its_threads_states(product):
    product.daemon()
    job = start_job(product, ranks=2)

    def main_threads():
        stacks = product.json("stacks")
        assert stacks["problems"] == []
        return [(t["ranks"], t["state"], t["stack"]) for t in stacks["threads"] if "pipe" in (t["blocked_in"] or "")]

    job[0].wait_for(lambda: main_threads() == [([0, 1], "sleeping", None)], "both to wait for their input")


@pytest.mark.parametrize(
    "version, env, words",
    [("3.12", {"NDTRACE_NO_STACKS": 1}, "NDTRACE_NO_STACKS"), ("3.9", {}, "a Python before 3.10")],
)
def test_stacks_that_are_not_read_are_said_to_be_missing(product, version, env, words):
    product.daemon()
    (job,) = start_python_job(product, version, env=env)
    stacks = product.json("stacks")
    assert stacks["threads"] and not any(thread["stack"] for thread in stacks["threads"])
    assert words in stacks["problems"][0]["problem"]
    product.start(1)
    job.do("gpu('comm 1 0 2') or step()")
    assert product.stop().report()["ranks"][0]["records"]["stack"]["stored"] == 0


@pytest.mark.parametrize("version", VERSIONS)
def test_threads_and_code_may_come_and_go_under_the_reader(product, version):
    command = [python(version), ROOT / "tests/bench/stack_churn.py", BUILD / "tests/bin/libstack_churn.so", 3000]
    counts = json.loads(product.spawn(command).succeed().stdout)
    assert counts["samples"] == 3000 and counts["stacks"] > 3000 and counts["threads_made"] > 0
