"""The recipes of docs/launchers.md, with the real launchers and fake CUDA libraries."""

import pytest
from harness.machine import TOOLS, rank_script, trace_running_job
from harness.product import AGENT

INSTALLED_AGENT = "/usr/lib/ndtrace/libagent.so"

SLURM_CONF = """ClusterName=test
SlurmctldHost=node1(127.0.0.1)
SlurmUser=slurm
StateSaveLocation=/var/lib/slurm/slurmctld
SlurmdSpoolDir=/var/lib/slurm/slurmd
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SlurmdParameters=config_overrides
NodeName=node1 NodeAddr=127.0.0.1 CPUs=4
PartitionName=all Nodes=node1 Default=YES State=UP
TaskProlog=/usr/share/ndtrace/slurm/task-prolog.sh
"""


@pytest.fixture
def node(boot):
    """The .deb's daemon runs under its own user."""
    machine = boot("cluster")
    machine.install_deb()
    machine.sh("useradd --user-group ada; install -d -o ndtrace /run/ndtrace /var/lib/ndtrace")
    machine.user = "ndtrace"
    machine.daemon("--config", "/etc/ndtrace/ndtraced.conf")
    machine.user = "ada"
    return machine


def test_slurm_with_the_task_prolog(node):
    node.user = None
    node.sh('printf %s "$1" >/etc/slurm/slurm.conf; install -d -o munge /run/munge', SLURM_CONF)
    node.sh("echo CgroupPlugin=cgroup/v1 >/etc/slurm/cgroup.conf; mount -t tmpfs unused /sys/fs/cgroup")
    node.sh("setpriv --reuid=munge --regid=munge --init-groups munged")
    node.spawn(["slurmctld", "-D"])
    slurmd = node.spawn(["slurmd", "-D"])
    slurmd.wait_for(lambda: "idle" in node.sh("sinfo --noheader --format=%t || true"), "the node to be idle")

    node.user = "ada"
    script = rank_script(node, rank="$SLURM_PROCID", size=4)
    batch = node.spawn(["sbatch", "--parsable", "--wait", "--ntasks=4", f"--wrap=srun {script}"])
    job = batch.wait_for(lambda: node.sh("squeue --noheader --format=%A").strip(), "the job")
    name, report = trace_running_job(node, batch, "--job", job, ranks=4)
    assert name == job == batch.stdout.strip()
    assert {rank["rank_source"] for rank in report["ranks"]} == {"launcher"}


def test_open_mpi(node):
    # Unless told to, it does not use loopback on a machine with two addresses.
    node.env["OMPI_MCA_oob_tcp_if_include"] = "lo"
    command = ["mpirun.openmpi", "--oversubscribe", "-np", 2, "-x", f"CUDA_INJECTION64_PATH={INSTALLED_AGENT}"]
    name, _ = trace_running_job(node, node.spawn([*command, rank_script(node, rank="$OMPI_COMM_WORLD_RANK")]))
    assert name.isdigit()


def test_mpich(node):
    variables = ["-genv", "CUDA_INJECTION64_PATH", INSTALLED_AGENT, "-genv", "NDTRACE_JOB", "train"]
    mpirun = node.spawn(["mpirun.mpich", "-np", 2, *variables, rank_script(node, rank="$PMI_RANK")])
    assert trace_running_job(node, mpirun)[0] == "train"


@pytest.mark.parametrize(
    "flags, name",
    [
        ("--master-addr=127.0.0.1 --master-port=29400", "127.0.0.1:29400"),
        ("--master-addr=127.0.0.1 --rdzv-id=llama", "llama"),
    ],
    ids=["unnamed", "named"],
)
def test_torchrun(boot, flags, name):
    machine = boot()
    machine.daemon()
    command = [TOOLS / "torch/bin/torchrun", "--nproc-per-node=2", *flags.split(), "--no-python", rank_script(machine)]
    assert trace_running_job(machine, machine.inject(command))[0] == name


@pytest.mark.parametrize("with_file", [True, False], ids=["with_deepspeed_env", "without"])
def test_deepspeed_on_many_nodes(boot, with_file):
    """Its runner and pdsh are real. ssh is a script that, like a login, begins with a new environment."""
    machine = boot()
    machine.daemon()
    packages = TOOLS / "deepspeed/lib/python3.12/site-packages"
    login = f"LD_LIBRARY_PATH={machine.env['LD_LIBRARY_PATH']} NDTRACE_RUNTIME_DIR={machine.env['NDTRACE_RUNTIME_DIR']}"
    (machine.folder / "ssh").write_text(
        "#!/bin/bash\nwhile [[ $1 != node? ]]; do shift; done\n"
        f'exec env -i PATH=/usr/bin:/bin HOME="$PWD" DS_ACCELERATOR=cuda {login} sh -c "${{*:2}}"\n'
    )
    (machine.folder / "ssh").chmod(0o755)
    (machine.folder / "hjson.py").touch()  # DeepSpeed imports it, but only a training configuration needs it.
    (machine.folder / "hostfile").write_text("node1 slots=1\nnode2 slots=1\n")
    if with_file:
        (machine.folder / ".deepspeed_env").write_text(f"CUDA_INJECTION64_PATH={AGENT}\n")
    else:
        (machine.folder / "finish").touch()
    script = rank_script(machine, before='echo "rank $RANK has [$CUDA_INJECTION64_PATH]"')
    runner = [TOOLS / "torch/bin/python", "-m", "deepspeed.launcher.runner", "--hostfile=hostfile"]
    env = {
        "PYTHONPATH": f"{packages}:{machine.folder}",
        "PATH": f"{machine.folder}:/usr/bin:/bin",
        "DS_ACCELERATOR": "cuda",
    }
    deepspeed = machine.inject(
        [*runner, "--master_addr=127.0.0.1", "--no_python", "--no_local_rank", script], {**env, "HOME": machine.folder}
    )
    if with_file:
        assert trace_running_job(machine, deepspeed)[0] == "127.0.0.1:29500"
    else:
        assert "rank 1 has []" in deepspeed.succeed().stdout


RAY_JOB = """
import subprocess, sys, ray
agent, script, folder = sys.argv[1:]
ray.init(num_cpus=2, include_dashboard=False, _node_ip_address="127.0.0.1", object_store_memory=100 << 20,
         _temp_dir=folder, runtime_env={"env_vars": {"CUDA_INJECTION64_PATH": agent}})
print("job", ray.get_runtime_context().get_job_id())

@ray.remote
class Worker:
    def train(self, rank):
        subprocess.run([script, str(rank)], check=True)

workers = [Worker.remote() for _ in range(2)]
ray.get([worker.train.remote(rank) for rank, worker in enumerate(workers)])
"""


def test_ray(boot):
    """Plain actors have no RANK, so the ranks come from the communicator."""
    machine = boot()
    machine.daemon()
    command = [TOOLS / "ray/bin/python", "-c", RAY_JOB, AGENT, rank_script(machine, rank="$1"), machine.scratch / "ray"]
    driver = machine.spawn(command, {"RAY_USAGE_STATS_ENABLED": 0})
    name, report = trace_running_job(machine, driver)
    assert f"job {name}\n" in driver.stdout
    assert "launcher" not in {rank["rank_source"] for rank in report["ranks"]}
