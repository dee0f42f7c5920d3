"""What a command costs, for the benchmarks."""

import os
import statistics
import subprocess
import time
from typing import NamedTuple


class Cost(NamedTuple):
    wall_s: float
    cpu_s: float
    peak_mib: float

    def __str__(self):
        return f"{self.wall_s:.2f} | {self.cpu_s:.2f} | {self.peak_mib:,.0f}"


COLUMNS = "wall, s | CPU, s | peak memory, MiB"


def cost_of(command, output=os.devnull):
    with open(output, "wb") as file:
        began = time.monotonic()
        process = subprocess.Popen(command, stdout=file)
        _, status, usage = os.wait4(process.pid, 0)
        wall_s = time.monotonic() - began
    process.returncode = os.waitstatus_to_exitcode(status)
    assert process.returncode == 0, command
    return Cost(wall_s, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024)


def median_cost(costs):
    return Cost(*map(statistics.median, zip(*costs)))
