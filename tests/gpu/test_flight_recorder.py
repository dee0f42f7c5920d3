"""`hang` names the culprit from the dumps of real NCCL hangs."""

import sys

import pytest
from harness.gpu import JOBS, master_port


@pytest.mark.parametrize(
    "fault, cause", [("never-enters", "never_entered"), ("mismatch", "other_operation"), ("dies", "dead")]
)
def test_dumps_of_a_real_hang(product, tmp_path, fault, cause):
    # Ending a client of MPS that has kernels queued can harm the other clients.
    env = dict(WORLD_SIZE=4, MASTER_ADDR="127.0.0.1", MASTER_PORT=master_port(), CUDA_MPS_PIPE_DIRECTORY=None)
    command = [sys.executable, JOBS / "hang_and_dump.py", fault, tmp_path]
    for process in [product.spawn(command, {**env, "RANK": rank}) for rank in range(4)]:
        process.succeed()
    for pattern in ("trace_?", "trace_?.json"):
        summary = product.json("import", *tmp_path.glob(pattern), "-o", product.new_path("capture"))
        findings = product.json("hang", summary["capture"])["findings"]
        assert [(finding["cause"], finding["ranks"]) for finding in findings] == [(cause, [3])]
