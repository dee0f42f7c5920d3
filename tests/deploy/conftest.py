import subprocess

import pytest
from harness.machine import Machine
from harness.product import BUILD


@pytest.fixture(scope="session")
def packages(tmp_path_factory):
    """A folder with the .deb, the RPM and the tarball."""
    folder = tmp_path_factory.mktemp("packages")
    subprocess.run(["cpack", "--config", BUILD / "CPackConfig.cmake", "-B", folder], check=True)
    folder.chmod(0o755)
    return folder


@pytest.fixture
def boot(product, request):
    """Makes a Machine, with the Debian root of that name from install.sh, or else with this machine's files."""
    machines = []

    def make(root=None):
        machines.append(Machine(product, root, request.getfixturevalue("packages") if root else ""))
        return machines[-1]

    yield make
    for machine in machines:
        machine.close()
