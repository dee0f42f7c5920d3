import shutil
import subprocess

import pytest


@pytest.fixture(scope="session", autouse=True)
def gpu():
    if not shutil.which("nvidia-smi") or subprocess.run(["nvidia-smi", "-L"], capture_output=True).returncode != 0:
        pytest.skip("no GPU")
