"""The image under Podman, and the manifests before a real API server. No kubelet runs."""

import json
import re

import yaml
from harness.fakes import FAKES
from harness.machine import TOOLS, rank_script, trace_running_job
from harness.product import DEPS, ROOT

KUBERNETES = ROOT / "deploy/kubernetes"


def pod_of(file):
    (spec,) = (
        each["spec"]
        for each in yaml.safe_load_all((KUBERNETES / file).read_text())
        if "template" in each.get("spec", {})
    )
    return spec["template"]["spec"]


def as_flags(container, folders, fields):
    """What a kubelet would make of a container's variables and mounts, as flags of `podman run`."""
    env = {
        each["name"]: each.get("value") or fields[each["valueFrom"]["fieldRef"]["fieldPath"]]
        for each in container.get("env", [])
    }
    flags = [f"--env={name}={value}" for name, value in env.items()]
    for mount in container["volumeMounts"]:
        folders[mount["name"]].mkdir(parents=True, exist_ok=True)
        flags.append(f"--volume={folders[mount['name']]}:{mount['mountPath']}{':ro' * mount.get('readOnly', False)}")
    return flags, [re.sub(r"\$\((\w+)\)", lambda found: env[found[1]], word) for word in container.get("args", [])]


def test_the_image_as_daemon_and_as_job(boot, packages):
    machine = boot()
    machine.sh("mount -t cgroup2 -o ro cgroup2 /sys/fs/cgroup")  # crun refuses a mix of both versions.
    scratch = machine.scratch
    podman = ["podman", f"--root={scratch}/images", f"--runroot={scratch}/podman", f"--tmpdir={scratch}/podman-tmp"]
    podman += ["--storage-driver=vfs", "--events-backend=none", "--cgroup-manager=cgroupfs", "--runtime=crun"]
    machine.sh('root=$1; shift; tar -C "$root" -c . | "$@" import - localhost/base', TOOLS / "clean", *podman)
    build = ["build", "--isolation=chroot", "--pull-never", "--build-arg=BASE=localhost/base", "-t", "ndtrace:0.1.0"]
    machine.spawn([*podman, *build, "-f", KUBERNETES / "Dockerfile", packages]).succeed()
    run = [*podman, "run", "--rm", "--pull=never", "--cgroups=disabled", "--network=none", "--ulimit=host"]

    machine.sh('"$1" certificates node', ROOT / "deploy/make-certificates.sh")
    folders = {name: scratch / name for name in ("state", "captures", "shm", "sysfs", "ndtrace-agent")}
    folders |= {"runtime": scratch / "run", "ndtrace-socket": scratch / "run/agent"}
    folders |= {"certificates": machine.folder / "certificates/node"}
    fields = {"spec.nodeName": "gpu17", "status.podIP": "127.0.0.1"}
    fields["metadata.labels['batch.kubernetes.io/job-name']"] = "train"

    # The job comes first, as it may on a new node.
    job = pod_of("example-job.yaml")
    (copier,), (trainer,) = job["initContainers"], job["containers"]
    program, *words = copier["command"]
    machine.spawn(
        [*run, *as_flags(copier, folders, fields)[0], f"--entrypoint={program}", copier["image"], *words]
    ).succeed()
    script = rank_script(machine)
    ranks = []
    for rank in range(2):
        flags, _ = as_flags(trainer, folders, {**fields, "metadata.name": f"train-{rank}"})
        flags += [f"--volume={machine.folder}:{machine.folder}", f"--volume={FAKES}:/opt/fakes"]
        flags += [f"--env=RANK={rank}", "--env=WORLD_SIZE=2", "--env=LD_LIBRARY_PATH=/opt/fakes"]
        ranks.append(machine.spawn([*run, *flags, "localhost/base", script]))

    (container,) = pod_of("ndtraced.yaml")["containers"]
    flags, arguments = as_flags(container, folders, fields)
    confined = ["--cap-drop=all", "--read-only", "--security-opt=no-new-privileges"]
    machine.spawn([*run, *flags, *confined, container["image"], *arguments])
    name, report = trace_running_job(machine, ranks[0])
    assert name == "train"
    assert [(rank["host"], rank["pod"]) for rank in report["ranks"]] == [("gpu17", "train-0"), ("gpu17", "train-1")]


def test_an_api_server_accepts_the_manifests(boot):
    machine = boot()
    tools, folder = TOOLS / "kubernetes/bin", machine.scratch
    machine.sh('cd "$1"; openssl genrsa -out accounts.key; echo secret,admin,0,system:masters >tokens.csv', folder)
    machine.spawn([tools / "etcd", f"--data-dir={folder}/etcd"])
    flags = f"""--etcd-servers=http://127.0.0.1:2379 --cert-dir={folder} --token-auth-file={folder}/tokens.csv
        --bind-address=127.0.0.1 --advertise-address=127.0.0.1 --endpoint-reconciler-type=none
        --service-cluster-ip-range=10.77.0.0/24 --service-account-issuer=test
        --service-account-key-file={folder}/accounts.key --service-account-signing-key-file={folder}/accounts.key"""
    server = machine.spawn([tools / "kube-apiserver", *flags.split()])
    kubectl = [tools / "kubectl", "--server=https://127.0.0.1:6443", "--token=secret", "--insecure-skip-tls-verify"]
    kubectl += [f"--cache-dir={folder}/cache", "--warnings-as-errors"]
    server.wait_for(lambda: machine.sh('sleep 1; "$@" 2>&1 || true', *kubectl, "get", "--raw=/readyz") == "ok", "it")
    for file in ("ndtraced.yaml", "example-job.yaml"):
        machine.spawn([*kubectl, "apply", "--validate=strict", "-f", KUBERNETES / file]).succeed()
    service = json.loads(machine.spawn([*kubectl, "get", "-n", "ndtrace", "service/peers", "-ojson"]).succeed().stdout)
    assert {(port["port"], port["protocol"]) for port in service["spec"]["ports"]} >= {(7437, "TCP"), (7437, "UDP")}

    helm = [DEPS / "helm/bin/helm", "--kube-apiserver=https://127.0.0.1:6443", "--kube-token=secret"]
    helm += ["--kube-insecure-skip-tls-verify", "--namespace=tools"]
    for step in (["install", "--create-namespace"], ["upgrade", "--set=image=site/ndtrace:2"]):
        machine.spawn([*helm, *step, "ndtrace", KUBERNETES / "chart"], {"HOME": folder, "KUBECONFIG": None}).succeed()
    image = "-ojsonpath={.spec.template.spec.containers[0].image}"
    assert machine.spawn([*kubectl, "get", "-n", "tools", "ds/ndtraced", image]).succeed().stdout == "site/ndtrace:2"
