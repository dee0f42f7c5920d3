"""A full disk, a flood and nonsense cost only those who caused them, and each loss is counted."""

import contextlib
import os
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import wire
from harness.cluster import require_namespaces
from harness.fakes import start_job
from harness.product import DAEMON, assert_complete, assert_warns

NOBODY = 65534
INGEST = "/ndtrace.pb.Ingest/Stream"


def daemon_on_small_disk(product, size, *flags):
    """Returns the daemon and its state folder as the test can reach it."""
    require_namespaces("--mount", tools=["unshare"])
    product.state.mkdir()
    script = f'mount -t tmpfs -o size={size} none {product.state} && exec "$@"'
    daemon = product.spawn(["unshare", "--mount", "sh", "-c", script, "sh", DAEMON, "--lead", "1ms", *flags])
    daemon.wait_for(lambda: product.poll("jobs"), "the daemon to answer")
    return daemon, f"/proc/{daemon.pid}/root{product.state}"


def fill(path):
    with contextlib.suppress(OSError), open(path, "wb", buffering=0) as file:
        while True:
            file.write(bytes(4096))


def wait_for_disk_trouble(product, job):
    def lost():
        job.do("eager 2000")
        return product.ranks()[0]["lost_records"] > 0

    job.wait_for(lost, "a loss")
    return 2000 * len(job.answers())


@pytest.mark.parametrize("relieved", [True, False], ids=["for_a_while", "to_the_end"])
def test_what_a_full_disk_loses_is_counted(product, relieved):
    _, state = daemon_on_small_disk(product, "4m")
    (job,) = start_job(product)
    product.start(1)
    fill(f"{state}/filler")
    launched = wait_for_disk_trouble(product, job)
    if relieved:
        os.unlink(f"{state}/filler")
    job.do("kernel last 5 7")
    report = product.stop().report()

    (rank,) = report["ranks"]
    activity = rank["records"]["activity"]
    assert activity["produced"] == activity["stored"] + activity["lost"] == launched + 1
    assert (activity["stored"], list(rank["losses"])) == (rank["kernels"], ["disk_full"])
    assert not relieved or "last" in [kernel["name"] for kernel in rank["top_kernels"]]
    job.succeed()


def test_a_recording_ends_before_the_disk_is_full(product):
    _, state = daemon_on_small_disk(product, "40m", "--min-free-mib", "20")
    (job,) = start_job(product)
    product.start(1)
    job.do("eager 100")
    with open(f"{state}/filler", "wb") as file:
        file.write(bytes(20 << 20))
    job.wait_for(lambda: product.ranks()[0]["state"] == "stopped", "the recording to end")
    report = product.stop().report()
    assert_complete(report, ranks=1)
    assert_warns(report, "--min-free-mib")
    refusal = product.cli("start")
    assert refusal.exit_code == 1 and "--min-free-mib" in refusal.stderr


@pytest.fixture
def stranger(product):
    """Connects to one of the daemon's sockets as another user."""
    if os.geteuid() != 0:
        pytest.skip("it takes root to be two users")
    product.scratch.chmod(0o755)

    def connect(name):
        os.seteuid(NOBODY)
        try:
            return wire.connect(product.scratch / "run" / name)
        finally:
            os.seteuid(0)

    return connect


def say(connection, method, messages):
    with contextlib.suppress(ConnectionError):
        call = wire.Call(connection, method)
        with contextlib.suppress(ConnectionError):
            for message in messages:
                call.send(message)
        return call.finish()


def test_another_users_nonsense_and_floods_leave_a_recording_whole(product, stranger):
    daemon = product.daemon()
    (job,) = start_job(product, name="victim")
    product.start(1)
    job.do("eager 100")

    seeded = random.Random(7)
    for name in ("agent/agent.sock", "control.sock") * 10:
        with stranger(name) as connection, contextlib.suppress(ConnectionError):
            connection.sendall(seeded.choice([b"", wire.PREFACE]) + seeded.randbytes(5000))
    for method in ("Jobs", "Status", "Start", "Stop", "Fetch", "Snapshot") * 3:
        say(stranger("control.sock"), f"/ndtrace.pb.Control/{method}", [seeded.randbytes(seeded.randrange(12))])
    assert "no batch" in say(stranger("agent/agent.sock"), INGEST, [b"\xff" * 100])

    (segment,) = product.state.glob("*/part-*/*.seg")
    claim = wire.hello(int(segment.name[:16], 16), b"victim")
    assert "another user" in say(stranger("agent/agent.sock"), INGEST, [claim])

    # Two bytes for each of many messages, which take up far more once they are parsed.
    swelling = wire.batch_with_meta(wire.field(4, b"") * 500_000)
    flooders = [stranger("agent/agent.sock") for _ in range(16)]
    silent = [stranger("control.sock") for _ in range(100)]
    with ThreadPoolExecutor(len(flooders)) as pool:
        floods = [
            pool.submit(say, connection, INGEST, [wire.hello(number, b"victim"), swelling, swelling])
            for number, connection in enumerate(flooders, 1)
        ]
        job.do("eager 100")
        report = product.stop().report()
    assert all(flood.result() is not None for flood in floods)
    for connection in silent:
        connection.close()

    assert_complete(report, ranks=1)
    assert report["ranks"][0]["kernels"] == 200
    assert {(each["job"], each["uid"]) for each in product.json("jobs")["jobs"]} == {("victim", 0), ("victim", NOBODY)}
    assert daemon.exit_code is None


@pytest.mark.parametrize("name", ["../../escaped", "/escaped", ".."])
def test_a_job_name_is_never_a_path(product, name):
    product.daemon("--lead", "1ms")
    (job,) = start_job(product, name=name)
    product.start(1)
    job.do("eager 1")
    inner = product.folder / "a" / "b"
    inner.mkdir(parents=True)
    saved = inner / product.json("stop", cwd=inner)["capture"]
    assert saved.resolve().parent == inner
    assert product.json("report", saved)["job"] == name
    assert not list(product.scratch.rglob("*escaped*"))
