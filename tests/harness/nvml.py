"""The fake NVML of tests/fakes/nvml.cc, for the fake driver's GPUs."""

import uuid

from harness.fakes import FAKES


def gpu_uuid(device):
    """That of the fake driver's GPU with this ordinal."""
    return f"GPU-{uuid.UUID(bytes=bytes((0x11 * i + device) % 256 for i in range(16)))}"


class FakeNvml:
    """It numbers the GPUs the other way round than CUDA does. Give `env` to a daemon or to `run`."""

    def __init__(self, product, gpus=1):
        self.folder, self._gpus = product.new_path("nvml"), gpus
        self.folder.mkdir()
        self.env = {"LD_LIBRARY_PATH": f"{FAKES}:{FAKES}/nvml", "FAKE_NVML": self.folder, "FAKE_CUDA_DEVICES": gpus}
        for device in range(gpus):
            self.set(device, uuid=gpu_uuid(device))

    def index(self, device):
        return self._gpus - 1 - device

    def _append(self, name, text):
        with (self.folder / str(name)).open("a") as file:
            file.write(text)

    def set(self, device, **values):
        self._append(self.index(device), "".join(f"{name} {value}\n" for name, value in values.items()))

    def raise_xid(self, device, xid):
        self._append("xids", f"{self.index(device)} {xid}\n")

    def log(self):
        self._append("log", "")
        return (self.folder / "log").read_text().split()
