"""Who may ask a daemon through its peer port, and for what."""

import os
import shutil

import pytest
from harness.cluster import MAKE_CERTIFICATES
from harness.fakes import FAKES
from harness.product import AGENT, CLI, DAEMON

NOBODY = 65534


def test_a_peer_without_the_clusters_certificate_is_refused(cluster):
    guarded, other = cluster.make(2)
    guarded.launch()
    cluster.start_job(nodes=[guarded])
    foreign = other.folder / "foreign"
    other.spawn([MAKE_CERTIFICATES, foreign, "alone", "trusting"]).succeed()
    # This one accepts the guarded host's certificate, so the refusal can only be that host's.
    with (foreign / "trusting/ca.crt").open("a") as authorities:
        authorities.write((cluster.certificates / "ca.crt").read_text())
    for certificates in (None, foreign / "alone", foreign / "trusting"):
        daemon = other.launch(certificates=certificates)
        for asker in (other, guarded):
            answer = asker.json("jobs", "--all-hosts")
            assert {job["host"] for job in answer["jobs"]} <= {asker.name}
            assert ["certificates" in host["problem"] for host in answer["failed_hosts"]] == [True]
        assert other.cli("start", "--job", "job").exit_code == 1
        assert guarded.ranks()[0]["state"] == "watching"
        daemon.kill()
    other.launch()
    other.start(1, "--job", "job")


def test_a_tls_client_is_served_only_with_a_node_certificate(cluster):
    (node,) = cluster.start(1)
    own = cluster.certificates / node.name

    def handshake(*flags):
        command = ["openssl", "s_client", "-tls1_2", "-alpn", "h2", "-connect", node.address, "-CAfile", own / "ca.crt"]
        return node.spawn([*command, *flags]).wait()

    assert handshake() != 0
    assert handshake("-cert", own / "node.crt", "-key", own / "node.key") == 0


def test_plain_text_stays_on_loopback_without_the_flag(cluster):
    first, second = cluster.make(2, net=True)
    refused = first.spawn([DAEMON, "--peer-listen", first.address])
    assert refused.wait() == 2 and "--peer-plain-text" in refused.stderr
    second.launch("--peer-plain-text", certificates=None)
    cluster.start_job(nodes=[second])
    daemon = first.launch(certificates=None, peer_listen=None)
    assert "--peer-plain-text" in first.json("jobs", "--all-hosts")["failed_hosts"][0]["problem"]
    daemon.kill()
    first.launch("--peer-plain-text", certificates=None, peer_listen=None)
    assert len(first.ranks()) == 1


def test_there_is_no_port_and_no_peer_until_configured(cluster):
    first, second = cluster.make(2, net=True)
    first.launch(peers=None, peer_listen=None, certificates=None)
    second.launch()
    assert len(first.spawn(["cat", "/proc/net/tcp", "/proc/net/tcp6"]).succeed().stdout.splitlines()) == 2
    assert "do not allow" in first.json("jobs", "--hosts", second.address)["failed_hosts"][0]["problem"]
    assert "--peers" in first.cli("jobs", "--all-hosts").stderr


def test_a_faulty_configuration_is_named_at_the_start(cluster):
    first, second = cluster.make(2)
    first.launch()
    taken = second.spawn([DAEMON, "--peer-listen", first.address])
    assert taken.wait() == 1 and "cannot listen" in taken.stderr
    shutil.copy(cluster.certificates / "node0/node.key", cluster.certificates / "node1")
    for flag, value, cause in [
        ("--certificates", cluster.certificates / "node1", "not the unencrypted key"),
        ("--certificates", cluster.certificates, "node.crt"),
        ("--peer-listen", f"{second.ip}:80", "from 1024"),
        ("--peer-subnets", "127.0.0.0/33", "no subnet"),
        ("--peers", "./missing", "cannot read the host file"),
    ]:
        daemon = second.spawn([DAEMON, flag, value])
        assert daemon.wait() == 2 and cause in daemon.stderr


def test_the_options_can_come_from_a_file(cluster):
    first, second = cluster.make(2)
    second.launch()
    cluster.start_job(nodes=[second])
    config = first.folder / "ndtraced.conf"
    for peers in (f'"{cluster.subnet}.[1,2]"', f'["{first.ip}", "{second.ip}"]'):
        config.write_text(f'peers = {peers}\npeer-listen = "{first.address}"\n')
        daemon = first.launch("--config", config, peers=None, peer_listen=None)
        assert len(first.ranks()) == 1
        daemon.kill()


@pytest.mark.skipif(os.geteuid() != 0, reason="acting as a second user needs root")
def test_the_uid_is_passed_on_and_administrators_need_the_other_hosts_consent(cluster):
    near, far = cluster.start(2)
    # The checkout may be closed to other users.
    public = near.scratch / "public"
    shutil.copytree(FAKES, public, ignore=shutil.ignore_patterns("CMakeFiles"))
    for binary in (AGENT, CLI):
        shutil.copy(binary, public)
    for path in (near.scratch, far.scratch, public, *public.iterdir()):
        path.chmod(0o755)
    os.chown(public, NOBODY, NOBODY)
    as_nobody = {"user": NOBODY, "group": NOBODY, "extra_groups": [], "cwd": public}

    def nobody(*arguments):
        process = near.spawn([public / CLI.name, *arguments], **as_nobody)
        process.wait()
        return process

    cluster.start_job(name="roots", nodes=[far])
    env = {"CUDA_INJECTION64_PATH": public / AGENT.name, "LD_LIBRARY_PATH": public, "NDTRACE_JOB": "nobodys"}
    far.wait_for_ranks(far.spawn([public / "fake_job"], env, **as_nobody), 1, "--job", "nobodys")
    listing = nobody("jobs", "--all-hosts").succeed().stdout
    assert "nobodys" in listing and "roots" not in listing
    assert nobody("start", "--job", "roots", "--uid", "0").exit_code == 1
    recording = near.start(1, "--job", "roots")["recording"]
    for command in ("status", "stop", "fetch"):
        assert nobody(command, "--job", "roots", "--uid", "0").exit_code == 1
    assert nobody("fetch", "--recording", recording).exit_code == 1
    assert not list(public.glob("ndtrace-*/part-*")) and far.ranks("--job", "roots")[0]["state"] == "recording"
    nobody("start").succeed()

    assert [job["job"] for job in near.json("jobs", "--all-hosts")["jobs"]] == ["roots"]
    assert "--peer-admins" in near.cli("stop", "--job", "nobodys", "--uid", NOBODY).stderr
    far.ndtraced.kill()
    far.launch("--peer-admins")
    assert near.ranks("--job", "nobodys")
    assert "roots" not in nobody("jobs", "--all-hosts").succeed().stdout
