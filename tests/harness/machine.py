"""Other machines, for tests/deploy: namespaces that have only loopback, some with a Debian root of their own."""

from harness.fakes import FAKE_JOB, FAKES
from harness.processes import descendants
from harness.product import CLI, DAEMON, DEPS, Product, assert_complete

TOOLS = DEPS / "deploy"

BOOT = """
if [ -n "$1" ]; then
  mkdir upper work root
  mount -t overlay -o "lowerdir=$1,upperdir=upper,workdir=work" overlay root
  mkdir -p "root/$2" root/packages root/opt/fakes
  mount --bind "$2" "root/$2"
  mount --bind -o ro "$3" root/packages
  mount --bind -o ro "$4" root/opt/fakes
  mount --rbind /dev root/dev
  mount -t tmpfs shm root/dev/shm
  mount -t proc proc root/proc
  mount -t sysfs -o ro sysfs root/sys
  echo "127.0.0.1 localhost node1" >root/etc/hosts
  hostname node1
  root=root
fi
ip link set lo up
# With 127.0.0.1 alone, glibc resolves no IPv4 address for Slurm.
ip address add 10.77.0.1/32 dev lo
# bash reaps orphans, as the first process of a namespace must.
exec chroot "${root:-/}" bash -c 'echo ready; cat; true'
"""


class Machine(Product):
    """With `root`, it sees nothing of this machine but the test's folder, /packages and /opt/fakes."""

    def __init__(self, product, root=None, packages=""):
        super().__init__(product.folder)
        self.processes, self._numbers = product.processes, product._numbers
        self.user = None
        self._wrapper, self._paths = [], {}
        kinds = ["--mount", "--net", "--uts", "--ipc", "--pid"]
        boot = ["sh", "-ec", BOOT, "sh", TOOLS / root if root else "", self.folder, packages, FAKES]
        holder = self.spawn(["unshare", *kinds, "--fork", "--kill-child", "--mount-proc", *boot], cwd=self.scratch)
        holder.wait_for(lambda: holder.stdout, "the namespaces")
        self._wrapper = ["nsenter", f"--target={descendants(holder.pid)[0]}", *kinds, "--root"]
        self._wrapper += ["env", f"--chdir={self.folder}"]
        self.env["LD_LIBRARY_PATH"] = FAKES
        if root:
            self.folder.chmod(0o777)
            self.env = {"PATH": "/usr/sbin:/usr/bin:/sbin:/bin", "LD_LIBRARY_PATH": "/opt/fakes", "HOME": self.folder}
            self._paths = {FAKE_JOB: "/opt/fakes/fake_job"}

    def use(self, prefix):
        """From now on, the programs are those installed there."""
        self._paths.update({CLI: f"{prefix}/bin/ndtrace-cli", DAEMON: f"{prefix}/bin/ndtraced"})

    def spawn(self, command, env=None, **options):
        become = ["setpriv", f"--reuid={self.user}", f"--regid={self.user}", "--init-groups"] if self.user else []
        return super().spawn([*self._wrapper, *become, *(self._paths.get(w, w) for w in command)], env, **options)

    def sh(self, script, *arguments):
        return self.spawn(["sh", "-ec", script, "sh", *arguments]).succeed().stdout

    def install_deb(self):
        self.sh("dpkg --install /packages/ndtrace_*.deb")
        self.use("/usr")


def rank_script(machine, before="", rank="$RANK", size=2):
    """Writes a program that is one rank of a job. It launches kernels until the file `finish` appears."""
    path = machine.new_path("rank", ".sh")
    job = "${LD_LIBRARY_PATH%%:*}/fake_job"
    work = f"until [ -e '{machine.folder}/finish' ]; do echo 'eager 1; nccl 1 5 AllReduce:4096'; sleep 0.1; done"
    path.write_text(f'#!/bin/sh\n{before}\n{{ echo "comm 1 {rank} {size}"; {work}; }} | "{job}" >/dev/null\n')
    path.chmod(0o755)
    return path


def trace_running_job(machine, launcher, *flags, ranks=2):
    """Records the job of rank_script's that the launcher has started, ends it, and gives its name and the report."""
    machine.wait_for_ranks(launcher, ranks, *flags)
    machine.start(ranks, *flags)

    def operations():
        return [rank["operations"] for rank in machine.ranks(*flags)]

    before = operations()
    launcher.wait_for(lambda: all(now > then + 5 for now, then in zip(operations(), before)), "operations")
    name = machine.json("status", *flags)["job"]
    report = machine.stop(*flags).report()
    assert [rank["rank"] for rank in report["ranks"] if rank["kernels"] > 0] == list(range(ranks))
    assert (report["quality"]["lost_records"], report["quality"]["missing_ranks"]) == (0, [])
    (machine.folder / "finish").touch()
    launcher.succeed()
    return name, report


def exercise_installation(machine, prefix):
    """What a newcomer does with one: the quickstart, then `run`, `report` and `export`, then the same by a daemon."""
    assert "pp=2,dp=2,tp=2" in machine.spawn([f"{prefix}/share/ndtrace/quickstart.sh"]).succeed().stdout
    both = 'for r in 0 1; do RANK=$r WORLD_SIZE=2 "$0" "comm 1 $r 2; eager 9; nccl 1 5 AllReduce:4096" & done; wait'
    capture, _ = machine.run(["sh", "-c", both, FAKE_JOB])
    assert_complete(capture.report(), ranks=2)
    assert [len(kernels) for kernels in capture.slices("kernel").values()] == [9, 9]

    machine.env.update(NDTRACE_RUNTIME_DIR=machine.folder / "run", NDTRACE_STATE_DIR=machine.folder / "state")
    machine.daemon()
    env = {"CUDA_INJECTION64_PATH": f"{prefix}/lib/ndtrace/libagent.so", "NDTRACE_JOB": "train", "WORLD_SIZE": 2}
    assert machine.json("doctor", env=env)["ok"]
    launcher = machine.spawn(["sh", "-c", 'RANK=0 "$0" & RANK=1 "$0"; wait', rank_script(machine)], env)
    assert trace_running_job(machine, launcher)[0] == "train"
