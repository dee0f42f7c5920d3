"""The RPM's files on an old system: a root that holds them, glibc 2.28, the fakes and nothing else."""

import os
import re
import shutil

import pytest
from harness.fakes import FAKE_JOB, FAKES, start_job
from harness.product import AGENT, BUILD, CLI, DAEMON, DEPS, Product, assert_complete

pytestmark = [pytest.mark.plain_build, pytest.mark.skipif(os.geteuid() != 0, reason="changing the root needs root")]

INSTALLED = {CLI: "/usr/bin/ndtrace-cli", DAEMON: "/usr/bin/ndtraced", AGENT: "/usr/lib/ndtrace/libagent.so"}
ENTER = """root=$1 folder=$2
for shared in /dev /proc "$2" "$3" "$4"; do
  mkdir -p "$root$shared"
  mount --rbind "$shared" "$root$shared"
done
shift 4
exec unshare --root="$root" --wd="$folder" "$@"
"""


class OldSystem(Product):
    def __init__(self, product, root):
        super().__init__(product.folder)
        self.processes, self._numbers = product.processes, product._numbers
        self._wrapper = ["unshare", "--mount", "sh", "-ec", ENTER, "sh", root, self.folder, self.scratch, BUILD]

    def spawn(self, command, env=None, **options):
        env = {name: INSTALLED.get(value, value) for name, value in (env or {}).items()}
        return super().spawn([*self._wrapper, *(INSTALLED.get(word, word) for word in command)], env, **options)


@pytest.fixture
def rpm(product):
    # The lightest compression saves most of the time.
    settings = ["-G", "RPM", "-B", product.scratch, "-D", "CPACK_RPM_SPEC_MORE_DEFINE=%define _binary_payload w0.gzdio"]
    product.spawn(["cpack", "--config", BUILD / "CPackConfig.cmake", *settings]).succeed(timeout_s=600)
    (path,) = product.scratch.glob("ndtrace-*.rpm")
    return path


@pytest.fixture
def root(product, rpm):
    root = product.scratch / "root"
    shutil.copytree(DEPS / "glibc-2.28/lib64", root / "lib64", symlinks=True)
    (root / "lib").symlink_to("lib64")
    (root / "tmp").mkdir()
    product.spawn(["rpm", "--root", root, "--install", "--nodeps", "--noscripts", rpm]).succeed(timeout_s=600)
    # The fakes stand for a job, which brings a C++ library.
    for name in ("libstdc++.so.6", "libgcc_s.so.1"):
        (root / "lib64" / name).symlink_to(f"/usr/lib/ndtrace/duckdb/{name}")
    return root


@pytest.fixture
def old(product, root):
    system = OldSystem(product, root)
    yield system
    system.close()


def assert_is_well_made(product, rpm, root):
    def query(*flags):
        return product.spawn(["rpm", "--root", root, "--query", "ndtrace", *flags]).succeed().stdout.splitlines()

    assert "digests OK" in product.spawn(["rpm", "--root", root, "--checksig", rpm]).succeed().stdout
    assert query("--configfiles") == ["/etc/ndtrace/ndtraced.conf"]
    assert "glibc >= 2.28" in query("--requires")
    # Its private C++ library must not be offered to other packages, and the system's folders are not its own.
    assert all(re.match(r"(config\()?ndtrace", line) for line in query("--provides"))
    files = query("--list")
    assert all("ndtrace" in path for path in files)
    assert {"/usr/lib/systemd/system/ndtraced.service", "/usr/share/zsh/site-functions/_ndtrace"} <= set(files)


# One test, since making the package takes most of its time.
def test_the_rpm_works_under_glibc_2_28(product, rpm, root, old):
    assert_is_well_made(product, rpm, root)
    assert "version 2.28" in old.spawn(["/lib64/libc.so.6"]).succeed().stdout
    assert "PASSED  ] 4" in old.spawn([BUILD / "tests/bin/base_test", "--gtest_filter=Glibc*"]).succeed().stdout

    example = "/usr/share/ndtrace/example/capture"
    assert_complete(old.json("report", example), ranks=8)
    assert old.json("sql", example, "SELECT count(*) AS n FROM ranks")["rows"] == [{"n": 8}]
    old.cli("export", example, "--format", "parquet", "-o", "tables").succeed()
    assert old.json("sql", "tables", "SELECT count(DISTINCT rank) AS n FROM kernels")["rows"] == [{"n": 8}]
    # DuckDB reports this by an exception.
    assert "nowhere" in old.cli("sql", example, "FROM nowhere").stderr

    capture, _ = old.run([FAKE_JOB, "eager 7"], env={"LD_LIBRARY_PATH": FAKES})
    assert capture.report()["ranks"][0]["kernels"] == 7

    old.daemon()
    job = start_job(old, ranks=2)
    old.start(2)
    for rank, process in enumerate(job):
        process.do(f"comm 1 {rank} 2", "eager 9", "nccl 1 5 AllReduce:4096", "sync")
    capture = old.stop()
    assert_complete(capture.report(), ranks=2)
    assert [len(kernels) for kernels in capture.slices("kernel").values()] == [9, 9]
