"""A recording has samples of the launching threads, and the call sites of operations and kernels."""

import pytest
from harness.python import SCRIPT, VERSIONS, line_of, start_python_job

pytestmark = pytest.mark.plain_build


def rows(product, capture, query):
    return [tuple(row.values()) for row in product.json("sql", capture.path, query)["rows"]]


def place(name):
    return f"{name} ({SCRIPT}:{line_of(name)})"


def record_steps(product, version, *flags, step="step()", env=None):
    product.daemon()
    (job,) = start_python_job(product, version, env=env)
    job.do("gpu('comm 1 0 2')")
    product.start(1, *flags)
    job.do(f"[(gpu('push step'), {step}, gpu('pop')) for _ in range(3)] and 0")
    capture = product.stop()
    assert capture.report()["quality"]["lost_records"] == 0
    return capture


@pytest.mark.parametrize("version", VERSIONS)
def test_the_gpus_waits_and_each_call_have_their_lines(product, version):
    # With an NCCL whose calls are wrapped, in a library that Python loads after CUDA's set-up.
    capture = record_steps(product, version, "--level", "full", env={"FAKE_NCCL_VERSION": 22105})
    waits = "SELECT call_site, sum(gpu_waited_ns)::BIGINT AS waited FROM stacks GROUP BY 1 ORDER BY 2 DESC"
    (where, waited_ns), *others = rows(product, capture, waits)
    assert where == place("load") and waited_ns > 4 * sum(ns for _, ns in others)

    callers = "SELECT string_split(stack, chr(10))[:2], count(*) FROM {} GROUP BY 1 ORDER BY 2 DESC"
    assert rows(product, capture, callers.format("operations").replace("[:2]", "[2]")) == [
        (place("reduce_gradients"), 3)
    ]
    kernels = rows(product, capture, callers.format("kernels").replace("[:2]", "[2]"))
    assert kernels == [(place("forward"), 18), (place("reduce_gradients"), 3)]


def test_only_the_full_level_has_the_call_sites_of_kernels(product):
    capture = record_steps(product, "3.12")
    assert rows(product, capture, "SELECT count(call_site) FROM kernels") == [(0,)]
    assert rows(product, capture, "SELECT DISTINCT call_site FROM operations") == [(place("gpu"),)]
    assert rows(product, capture, "SELECT name, count(*), count(gpu_busy_ns) FROM ranges GROUP BY 1") == [
        ("step", 3, 3)
    ]

    (kernel, *_) = capture.slices("nccl")[0]
    assert kernel["args"]["call_site"] == place("gpu")
    sleeps = [each for each in capture.slices("python")[0] if each["name"] == place("load")]
    assert sum(each["dur"] for each in sleeps) > 300_000


@pytest.mark.parametrize("version", VERSIONS)
def test_garbage_collection_is_told_from_other_work(product, version):
    capture = record_steps(product, version, step="step(collect), step()")
    query = "SELECT stack LIKE '%collect (%', count(*) FROM stacks WHERE garbage_collection GROUP BY 1 ORDER BY 2 DESC"
    assert rows(product, capture, query)[0][0] is True
    asleep = (
        f"SELECT count(*) FILTER (garbage_collection), count(*) > 10 FROM stacks WHERE call_site = '{place('load')}'"
    )
    assert rows(product, capture, asleep) == [(0, True)]
