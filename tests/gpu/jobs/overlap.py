"""Times an asynchronous all-reduce beside a matrix product, and each by itself. Rank 0 writes the medians as JSON.

Usage: torchrun --nproc-per-node=2 overlap.py FILE

Only rank 0 multiplies: the ranks share a GPU, and a second product would make the times depend on their luck.
"""

import json
import statistics
import sys
import time
from pathlib import Path

import ranks
import torch
import torch.distributed as dist

rank, device = ranks.join()
matrix = torch.ones(8192, 8192, device=device)
result = torch.empty_like(matrix)
gradients = torch.zeros(2 << 20, device=device)


def median_s(repeats, reduce, multiply):
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        work = dist.all_reduce(gradients, async_op=True) if reduce else None
        if multiply and rank == 0:
            torch.mm(matrix, matrix, out=result)
        if work:
            work.wait()
        ranks.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


medians = {
    "both_s": median_s(61, reduce=True, multiply=True),
    "all_reduce_s": median_s(5, reduce=True, multiply=False),
    "product_s": median_s(5, reduce=False, multiply=True),
}
if rank == 0:
    Path(sys.argv[1]).write_text(json.dumps(medians))
ranks.leave()
