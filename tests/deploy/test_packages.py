"""Each way to install, away from the checkout."""

import os

from harness.fakes import FAKES
from harness.machine import TOOLS, exercise_installation
from harness.product import ROOT


def test_the_deb_in_a_clean_root(boot):
    machine = boot("clean")
    machine.install_deb()
    machine.sh(
        """cd /usr/share
        ls man/man1/ndtrace-cli.1.gz man/man8/ndtraced.8.gz bash-completion/completions/ndtraced doc/ndtrace/copyright
        test -L /etc/systemd/system/multi-user.target.wants/ndtraced.service"""
    )
    machine.user = "ndtrace"
    exercise_installation(machine, "/usr")

    machine.user = None
    machine.sh("echo 'lead = \"1s\"' >>/etc/ndtrace/ndtraced.conf")
    machine.install_deb()
    assert machine.sh("tail -1 /etc/ndtrace/ndtraced.conf") == 'lead = "1s"\n'
    left = machine.sh("dpkg --purge ndtrace >&2; find /etc /usr /var/lib -name '*ndtrace*' -o -name 'libagent*'")
    assert left == ""


def test_the_rpm_with_its_scripts(boot):
    """The root is Debian's, whose rpm knows of no glibc."""
    machine = boot("rpm")
    enabled = "/etc/systemd/system/multi-user.target.wants/ndtraced.service"
    machine.sh('rpm --install --nodeps /packages/ndtrace-*.rpm; rpm --verify --nodeps ndtrace; test -L "$1"', enabled)
    machine.use("/usr")
    machine.user = "ndtrace"
    exercise_installation(machine, "/usr")

    machine.user = None
    machine.sh("echo 'lead = \"1s\"' >>/etc/ndtrace/ndtraced.conf")
    machine.sh('rpm --reinstall --nodeps /packages/ndtrace-*.rpm; test -L "$1"', enabled)
    assert machine.sh("tail -1 /etc/ndtrace/ndtraced.conf") == 'lead = "1s"\n'
    left = machine.sh("rpm --erase ndtrace >&2; find /etc /usr -name '*ndtrace*' -o -name 'libagent*'")
    assert left.split() == ["/etc/ndtrace", "/etc/ndtrace/ndtraced.conf.rpmsave"]


def test_the_tarball_unpacked_by_a_user(boot):
    machine = boot("clean")
    machine.user = "daemon"
    prefix = machine.folder / "my tools"
    machine.sh('mkdir "$1"; tar -xf /packages/ndtrace-*.tar.gz -C "$1" --strip-components=1', prefix)
    machine.use(prefix)
    exercise_installation(machine, prefix)


def test_a_build_from_a_git_url(product, boot):
    source, prefix = product.scratch / "source", product.scratch / "installed"
    script = """git clone "file://$1" "$2" && cd "$2"
        deploy/install-deps.sh
        cmake -S . -B build -G Ninja
        cmake --build build --parallel "$(nproc)"
        cmake --install build --prefix "$3"
        rm -rf "$2" """
    env = {"NDTRACE_DEPS": TOOLS.parent}
    product.spawn(["sh", "-ec", script, "sh", ROOT, source, prefix], env).succeed(timeout_s=3600)
    machine = boot()
    machine.use(prefix)
    exercise_installation(machine, prefix)


def test_the_unit_under_systemd(product, packages):
    """Boots a virtual machine without a network, whose root is in memory, and has it run under_systemd.sh."""
    script = """mkdir -p more/opt more/etc/systemd/system
        cp -a "$2" more/opt/fakes
        cp "$3"/ndtrace_*.deb "$4" more/opt
        unit=more/etc/systemd/system/test.service
        printf '[Unit]\\nWants=multi-user.target\\nAfter=multi-user.target\\n' >$unit
        printf 'SuccessAction=poweroff-force\\nFailureAction=poweroff-force\\n' >>$unit
        printf '[Service]\\nExecStart=/opt/under_systemd.sh\\nStandardOutput=tty\\n' >>$unit
        for tree in "$1" more; do (cd "$tree" && find . | cpio --quiet -o -H newc); done >initrd"""
    guest = os.path.join(os.path.dirname(__file__), "under_systemd.sh")
    product.spawn(["sh", "-ec", script, "sh", TOOLS / "systemd", FAKES, packages, guest], cwd=product.scratch).succeed()
    kernel = "console=ttyS0 quiet panic=-1 rdinit=/sbin/init systemd.unit=test.service systemd.mask=getty.target"
    qemu = ["qemu-system-x86_64", "-m", "4G", "-nic", "none", "-nographic", "-no-reboot", "-append", kernel]
    console = product.spawn([*qemu, "-kernel", TOOLS / "vmlinuz", "-initrd", product.scratch / "initrd"])
    assert "Every step passed" in console.succeed(timeout_s=900).stdout
