#!/usr/bin/env bash
# Installs what tests/deploy needs under $NDTRACE_DEPS/deploy, and skips what is there. Packages that bring a network
# service go into Debian roots of their own, and never onto this machine.
set -euo pipefail
cd "$(dirname "$0")/../.."
deps=${NDTRACE_DEPS:-$PWD/.deps}/deploy
mkdir -p "$deps"

deploy/install-deps.sh python3-pytest python3-yaml git openssl iproute2 mmdebstrap cpio qemu-system-x86 pdsh podman \
  buildah crun

# debian_root NAME RELEASE [MMDEBSTRAP_OPTION...]
debian_root() {
  [[ ! -d $deps/$1 ]] || return 0
  echo "Making the Debian root '$1'"
  rm -rf "$deps/$1.new"
  unshare --mount mmdebstrap --quiet --variant=minbase "${@:3}" "$2" "$deps/$1.new"
  mv "$deps/$1.new" "$deps/$1"
}
debian_root clean bookworm
debian_root rpm trixie --include=rpm,systemd
debian_root systemd bookworm --include=systemd-sysv,openssl
debian_root cluster bookworm --include=munge,slurmctld,slurmd,slurm-client,openmpi-bin,mpich

if [[ ! -f $deps/vmlinuz ]]; then
  kernel=$(apt-cache depends linux-image-cloud-amd64 | awk '$1 == "Depends:" { print $2; exit }')
  (
    cd "$deps"
    apt-get -qq -o APT::Sandbox::User=root download "$kernel"
    dpkg-deb --fsys-tarfile linux-image-*.deb | tar -xO --wildcards './boot/vmlinuz-*' >vmlinuz.new
    rm linux-image-*.deb
    mv vmlinuz.new vmlinuz
  )
fi

# conda NAME MICROMAMBA_ARGUMENT...
conda() {
  [[ ! -f $deps/$1/complete ]] || return 0
  echo "Installing ${*:2}"
  rm -rf "${deps:?}/$1"
  micromamba create -y --no-pyc -p "$deps/$1" -c conda-forge "${@:2}" >/dev/null
  touch "$deps/$1/complete"
}
conda kubernetes kubernetes-server=1.34 kubernetes-client=1.34 etcd
conda ray python=3.12 ray-core=2.54
conda torch python=3.12 'pytorch=2.3=cpu_generic*' 'numpy<2' 'setuptools<80' tqdm psutil pydantic py-cpuinfo pynvml
# Only its runner is used. Given by its address, a package comes without the CUDA libraries that it asks for.
conda deepspeed "$(micromamba search --json -c conda-forge 'deepspeed=0.14.0=*py312*' | jq -r '.result.pkgs[0].url')"
conda spark python=3.11 pyspark=3.5 openjdk=17 python-duckdb
